//! Compiles and admits the policies of some namespaces, and encodes their shards. Pure, and run off the main thread.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::value::RawValue;
use weir_engine::snapshot::{Origin, Policy, Snapshot};
use weir_policy::admit::{Budgets, Candidate, OtherNamespaces, Ruling, admit};
use weir_policy::compile::Bodies;

use crate::snapshot_store::Shard;

/// More than a status message can hold.
const MAX_PROBLEMS: usize = 32;

pub(crate) enum PolicyInput {
    Compiled(Candidate),
    Uncompiled(Origin, Option<Arc<RawValue>>),
}

pub(crate) struct PlanInput {
    pub namespaces: Vec<String>,
    /// Oldest first.
    pub policies: Vec<PolicyInput>,
    pub bodies: Bodies,
    /// The active versions of these namespaces' policies.
    pub previous: Snapshot,
    pub budgets: Budgets,
    pub others: OtherNamespaces,
}

/// The active policies of one namespace.
#[derive(Default)]
pub(crate) struct NamespacePlan {
    pub policies: Vec<Arc<Policy>>,
    pub used_bytes: usize,
    /// `None` if there are no policies, and for those that were read from the stored snapshot.
    pub shard: Option<Shard>,
}

pub(crate) struct Plan {
    pub rulings: Vec<(Candidate, Ruling)>,
    pub namespaces: BTreeMap<String, NamespacePlan>,
}

pub(crate) fn create_plan(input: PlanInput) -> Plan {
    let compile_policy = |policy| match policy {
        PolicyInput::Compiled(candidate) => candidate,
        PolicyInput::Uncompiled(origin, spec) => {
            let spec = spec.and_then(|spec| serde_json::from_str(spec.get()).ok()).unwrap_or_default();
            let mut candidate = Candidate::compile(origin, spec, &input.bodies);
            if let Err(rejection) = &mut candidate.compiled {
                rejection.problems.truncate(MAX_PROBLEMS);
                rejection.problems.shrink_to_fit();
            }
            candidate
        }
    };
    let candidates: Vec<_> = input.policies.into_iter().map(compile_policy).collect();
    let (snapshot, rulings) = admit(&candidates, &input.previous, input.budgets, &input.others);
    let mut namespaces = group_by_namespace(snapshot.policies);
    for plan in namespaces.values_mut() {
        plan.shard = Some(Shard::encode(&Snapshot { policies: plan.policies.clone(), ..Snapshot::default() }));
    }
    for namespace in input.namespaces {
        namespaces.entry(namespace).or_default();
    }
    Plan { rulings: candidates.into_iter().zip(rulings).collect(), namespaces }
}

/// It compiles the regexes of stored policies to measure them.
pub(crate) fn group_by_namespace(policies: Vec<Arc<Policy>>) -> BTreeMap<String, NamespacePlan> {
    let mut namespaces = BTreeMap::<_, NamespacePlan>::new();
    for policy in policies {
        let plan = namespaces.entry(policy.origin.namespace.clone()).or_default();
        plan.used_bytes += policy.estimate_memory_bytes();
        plan.policies.push(policy);
    }
    namespaces
}
