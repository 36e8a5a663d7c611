//! Rejects the policies that could make one request exceed the work limit of a check.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use weir_engine::rulebook::{Door, MatchCost};
use weir_engine::snapshot::{Policy, Scope};

use super::{Rejection, Ruling};

/// Checks a policy by itself, so that a large one is rejected without blaming the others on its target.
pub(super) fn validate_policy(policy: Arc<Policy>) -> Result<Arc<Policy>, Rejection> {
    // The rules of a RateLimitPolicy apply to all of its targets alike.
    let distinct_targets = if policy.rules.iter().all(|rule| rule.on.is_none()) { 1 } else { usize::MAX };
    let rejection =
        Door::all_of(&policy).take(distinct_targets).find_map(|entry_point| find_excess(&entry_point, [&*policy]));
    rejection.map_or(Ok(policy), Err)
}

/// Checks each target and domain that several policies share. Where they exceed the bound together, the newest edits
/// are rejected and keep their `previous` versions.
pub(super) fn reject_excess(rulings: &mut [Ruling], previous: &[Option<&Arc<Policy>>]) {
    let mut by_entry_point = BTreeMap::<_, Vec<usize>>::new();
    for (index, ruling) in rulings.iter().enumerate() {
        let versions = ruling.in_force.iter().chain(previous[index]);
        for entry_point in versions.flat_map(|policy| Door::all_of(policy)).collect::<HashSet<_>>() {
            by_entry_point.entry(entry_point).or_default().push(index);
        }
    }
    for (entry_point, indices) in by_entry_point.iter().filter(|(_, indices)| indices.len() > 1) {
        let is_edited = |index: usize| match (&rulings[index].in_force, previous[index]) {
            (Some(new), Some(old)) => new.rules != old.rules || new.attachment != old.attachment,
            (new, _) => new.is_some(),
        };
        let (edited, unchanged): (Vec<usize>, Vec<usize>) = indices.iter().partition(|&&index| is_edited(index));
        let find_excess_with_edits = |count: usize| {
            let applied =
                unchanged.iter().chain(&edited[..count]).filter_map(|&index| rulings[index].in_force.as_ref());
            let reverted = edited[count..].iter().filter_map(|&index| previous[index]);
            find_excess(entry_point, applied.chain(reverted).map(AsRef::as_ref))
        };
        let Some(rejection) = edited.first().and_then(|_| find_excess_with_edits(edited.len())) else { continue };
        let counts: Vec<_> = (1..edited.len()).collect();
        let accepted_count = counts.partition_point(|&count| find_excess_with_edits(count).is_none());
        for &index in &edited[accepted_count..] {
            // An edit that moves a policy away from this target cannot be the cause.
            if rulings[index].in_force.iter().any(|policy| Door::all_of(policy).any(|other| other == *entry_point)) {
                rulings[index] = Ruling { rejection: Some(rejection.clone()), in_force: previous[index].cloned() };
            }
        }
    }
}

fn find_excess<'a>(entry_point: &Door, policies: impl IntoIterator<Item = &'a Policy>) -> Option<Rejection> {
    let mut rules = Vec::new();
    for policy in policies {
        let Some(index) = Door::all_of(policy).position(|other| other == *entry_point) else { continue };
        let global = policy.rules.iter().filter(|rule| rule.scope == Scope::Global);
        rules.extend(global.filter(|rule| rule.on.as_ref().is_none_or(|on| on.contains(&index))));
    }
    let excess = MatchCost::from_rules(&rules).find_excess()?;
    let (Door::Target(name) | Door::Domain(name)) = entry_point;
    Some(Rejection::new_too_large(format!(
        "on {name}, {excess}; use fewer rules, or give them different paths, values, prefixes or networks to match"
    )))
}
