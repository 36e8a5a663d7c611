//! Settles a whole set of policies: which form of each goes into the snapshot.

mod match_cost;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use weir_engine::fairness::{compute_budget, format_bytes};
use weir_engine::snapshot::{Origin, Policy, PolicyKind, Snapshot};

use crate::compile::Bodies;
use crate::problem::{Field, Problem};

/// A policy as it stands now, compiled or not.
#[derive(Clone, Debug)]
pub struct Candidate {
    pub origin: Origin,
    pub compiled: Result<Arc<Policy>, Rejection>,
}

impl Candidate {
    pub fn compile(origin: Origin, spec: serde_json::Value, bodies: &Bodies) -> Self {
        let compiled = crate::compile::compile(origin.clone(), spec, bodies);
        let compiled = compiled.map(Arc::new).map_err(|problems| Rejection { reason: Reason::Invalid, problems });
        Self { origin, compiled: compiled.and_then(match_cost::validate_policy) }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rejection {
    pub reason: Reason,
    pub problems: Vec<Problem>,
}

impl Rejection {
    pub fn new_too_large(cause: String) -> Self {
        Self { reason: Reason::TooLarge, problems: vec![Field::named("spec").problem(cause)] }
    }
}

/// Spelled as the reason of the `Accepted` condition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    Invalid,
    Conflicted,
    TooLarge,
}

/// What became of one candidate.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ruling {
    pub rejection: Option<Rejection>,
    /// The form that is in the snapshot. With a rejection, it is the last good one.
    pub in_force: Option<Arc<Policy>>,
}

/// Limits on [`Policy::estimate_memory_bytes`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Budgets {
    pub namespace_bytes: usize,
    pub total_bytes: usize,
}

impl Budgets {
    /// For policy files, which have one owner.
    pub const FILES: Self = Self { namespace_bytes: 256 << 20, total_bytes: 1 << 30 };

    /// The budget of one of `namespace_count` namespaces. It shrinks as the others approach `total_bytes`.
    pub fn compute_namespace_budget(self, used_by_others: usize, namespace_count: usize) -> usize {
        // A namespace that is alone must leave capacity for the next one.
        compute_budget(self.total_bytes, used_by_others, namespace_count.max(2)).min(self.namespace_bytes)
    }
}

/// The state of the namespaces that have no candidate in a call of [`admit`].
#[derive(Clone, Debug, Default)]
pub struct OtherNamespaces {
    pub count: usize,
    pub used_bytes: usize,
    /// The owning namespace of each domain.
    pub domains: Arc<HashMap<String, String>>,
}

/// Rules on each candidate, in order. `candidates` come oldest first, and `previous` holds the last good forms.
pub fn admit(
    candidates: &[Candidate],
    previous: &Snapshot,
    budgets: Budgets,
    others: &OtherNamespaces,
) -> (Snapshot, Vec<Ruling>) {
    let mut previous = previous.clone();
    loop {
        let rulings = rule_once(candidates, &previous, budgets, others);
        let snapshot = Snapshot {
            policies: rulings.iter().filter_map(|ruling| ruling.in_force.clone()).collect(),
            ..Snapshot::default()
        };
        // A domain or budget that was released in this iteration is available in the next.
        let conflict = rulings.iter().flat_map(|ruling| &ruling.rejection).any(|r| r.reason != Reason::Invalid);
        if !conflict || snapshot.policies == previous.policies {
            return (snapshot, rulings);
        }
        previous = snapshot;
    }
}

/// An object that was deleted and made again is another policy, and has no last good form.
fn identity(origin: &Origin) -> (PolicyKind, &str, &str, &str) {
    (origin.kind, &origin.namespace, &origin.name, &origin.uid)
}

/// For each candidate, its form in `snapshot`.
fn forms_in<'a>(snapshot: &'a Snapshot, candidates: &[Candidate]) -> Vec<Option<&'a Arc<Policy>>> {
    let known: HashMap<_, _> = snapshot.policies.iter().map(|policy| (identity(&policy.origin), policy)).collect();
    candidates.iter().map(|candidate| known.get(&identity(&candidate.origin)).copied()).collect()
}

/// The memory that the active policies use.
struct MemoryUsage<'a> {
    budgets: Budgets,
    by_namespace: BTreeMap<&'a str, usize>,
    total_bytes: usize,
    other_namespace_count: usize,
}

impl<'a> MemoryUsage<'a> {
    /// Replaces `previous` with `policy`. An edit that does not grow always fits, also in a namespace over its budget.
    fn try_replace(&mut self, previous: Option<&Policy>, policy: &'a Policy) -> Result<(), Rejection> {
        let namespace = policy.origin.namespace.as_str();
        let previous_bytes = previous.map_or(0, Policy::estimate_memory_bytes);
        let policy_bytes = policy.estimate_memory_bytes();
        let used = *self.by_namespace.entry(namespace).or_default();
        let namespace_count = self.other_namespace_count + self.by_namespace.len();
        let budget = self.budgets.compute_namespace_budget(self.total_bytes - used, namespace_count);
        let required = used - previous_bytes + policy_bytes;
        if required > budget.max(used) {
            return Err(Rejection::new_too_large(format!(
                "the policies of namespace {namespace} use {} and would use {} with this one, and its budget is {}",
                format_bytes(used),
                format_bytes(required),
                format_bytes(budget),
            )));
        }
        // The edit may still be reverted, so the memory that it frees is available only in the next pass.
        self.by_namespace.insert(namespace, required.max(used));
        self.total_bytes += required.saturating_sub(used);
        Ok(())
    }
}

fn rule_once(candidates: &[Candidate], previous: &Snapshot, budgets: Budgets, others: &OtherNamespaces) -> Vec<Ruling> {
    let last_good = forms_in(previous, candidates);
    // Owners come from the snapshot, not from age: an old policy must not take a domain by being edited.
    let mut owners: HashMap<&str, &str> =
        last_good.iter().flatten().filter_map(|policy| Some((policy.domain()?, &*policy.origin.namespace))).collect();
    // So does the memory that each policy has.
    let mut usage = MemoryUsage {
        budgets,
        by_namespace: BTreeMap::new(),
        total_bytes: others.used_bytes,
        other_namespace_count: others.count,
    };
    for policy in last_good.iter().flatten() {
        let bytes = policy.estimate_memory_bytes();
        *usage.by_namespace.entry(&policy.origin.namespace).or_default() += bytes;
        usage.total_bytes += bytes;
    }
    let rulings = candidates.iter().zip(&last_good).map(|(candidate, &last_good)| {
        let admitted = candidate.compiled.as_ref().map_err(Clone::clone).and_then(|policy| {
            let namespace = policy.origin.namespace.as_str();
            if let Some(domain) = policy.domain()
                && let Some(owner) = owners.get(domain).copied().or(others.domains.get(domain).map(String::as_str))
                && owner != namespace
            {
                let cause = format!("domain {domain:?} belongs to namespace {owner}, which claimed it first");
                let problems = vec![Field::named("spec").key("domain").problem(cause)];
                return Err(Rejection { reason: Reason::Conflicted, problems });
            }
            usage.try_replace(last_good.map(AsRef::as_ref), policy)?;
            owners.extend(policy.domain().map(|domain| (domain, namespace)));
            Ok(policy)
        });
        Ruling { in_force: admitted.as_ref().ok().copied().or(last_good).cloned(), rejection: admitted.err() }
    });
    let mut rulings: Vec<_> = rulings.collect();
    match_cost::reject_excess(&mut rulings, &last_good);
    rulings
}
