//! Patches a breaker's outlier detection and connection pool into the clusters of its targets' callers.
//!
//! Istio takes only one DestinationRule for a host, so one of Weir's would be ignored or would hide the user's. A patch
//! leaves all else in place. Where the user's rule has the same setting, that one stands.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use weir_engine::snapshot::Snapshot;

use super::envoy_filter::EnvoyFilter;
use super::gap::{Gap, Reason};
use super::locate::Atlas;
use super::objects::{DestinationRule, Object};
use super::patches::{self, Targets};
use super::registry::intersection;
use super::{Placement, Settings};
use crate::enforcement::Destination;
use crate::tuning::Tuning;

/// Also returns what became of each policy's settings, by its key.
pub fn envoy_filters(
    snapshot: &Snapshot,
    targets: &Targets,
    atlas: &Atlas,
    settings: &Arc<Settings>,
) -> (Vec<EnvoyFilter>, BTreeMap<String, Placement>) {
    let (mut written, mut placements) = (Vec::new(), BTreeMap::<_, Placement>::new());
    // By host and setting: the ports that a policy has, and its name. The oldest comes first.
    let mut taken: HashMap<_, Vec<(Option<u16>, String)>> = HashMap::new();
    for (policy, tuning) in snapshot.policies.iter().flat_map(|it| Tuning::all_of(it).map(move |tuning| (it, tuning))) {
        let (name, placement) = (policy.origin.full_name(), placements.entry(policy.origin.key()).or_default());
        let mut by_workload: BTreeMap<_, BTreeSet<_>> = BTreeMap::new();
        for location in policy.target_ids().map(|id| &targets[&id].location) {
            for to in &location.only_to {
                let owners = taken.entry((&to.host, tuning.name())).or_default();
                let rival =
                    owners.iter().find(|(port, owner)| *owner != name && port.zip(to.port).is_none_or(|(a, b)| a == b));
                let rival = rival.map(|(_, owner)| format!("CircuitBreakerPolicy {owner}"));
                if let Some(owner) = rival.or_else(|| users_rule(to, tuning, atlas)) {
                    placement.gaps.insert(conflict(tuning, to, &owner));
                    continue;
                }
                owners.push((to.port, name.clone()));
                for (workload, _) in &location.spots {
                    by_workload.entry(workload).or_default().insert(to.clone());
                }
            }
        }
        // An object for each setting, so that an Istio which refuses one still takes the rest.
        for (workload, destinations) in by_workload {
            let blank = patches::empty(workload, settings);
            let name = patches::name(&policy.origin.name, &format!("{} {name} {}", blank.name, tuning.name()));
            placement.filters.insert((blank.namespace.clone(), name.clone()));
            written.push(EnvoyFilter {
                name,
                clusters: destinations.into_iter().map(|to| (to, tuning)).collect(),
                ..blank
            });
        }
    }
    (written, placements)
}

fn conflict(tuning: Tuning, to: &Destination, owner: &str) -> Gap {
    Reason::Conflicted.because(format!("{} is not applied to {}, because {owner} sets its own", tuning.name(), to.host))
}

fn users_rule(to: &Destination, tuning: Tuning, atlas: &Atlas) -> Option<String> {
    let sets_it = |Object { meta, spec, .. }: &&Object<DestinationRule>| {
        let has_it = spec.policies().any(|policy| match tuning {
            Tuning::Outliers(_) => policy.outlier_detection.is_some(),
            Tuning::Pool(_) => policy.sets_thresholds(),
        });
        has_it && intersection(&atlas.registry.full_name(&spec.host, &meta.namespace), &to.host).is_some()
    };
    let meta = &atlas.inventory.destination_rules.iter().find(sets_it)?.meta;
    Some(format!("DestinationRule {}/{}", meta.namespace, meta.name))
}
