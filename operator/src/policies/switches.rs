//! Selects the switches that the operator keeps and stores. A limit refuses a new switch, and never ends a live one.

use std::collections::{BTreeMap, HashSet};

use k8s_openapi::jiff::Timestamp;
use weir_engine::snapshot::Policy;
use weir_engine::switch::{Change, Effect, Switch};
use weir_policy::switches::{self, MAX_SWITCHES, Switches, Written};

/// Switches for single keys. The others are at most three on each policy, and always fit.
const MAX_NAMESPACE_SWITCHES: usize = 20_000;
/// Of the ended switches and of those that do not fit, only this many of each policy are kept for its status.
const MAX_REPORTED: usize = 16;
/// Enough for the longest reason that status shows.
const MAX_TEXT_BYTES: usize = 4 * switches::MAX_REASON_CHARACTERS;

fn is_for_key(written: &Written) -> bool {
    matches!(written.effect, Effect::Key { .. })
}

/// An annotation may have 256 KiB, and the operator keeps every switch in memory.
fn truncate_texts(switch: &mut Result<Written, String>) {
    let truncate = |text: &mut String| *text = text[..text.floor_char_boundary(MAX_TEXT_BYTES)].into();
    match switch {
        Ok(Written { effect: Effect::Key { rule, .. }, .. }) if rule.len() > MAX_TEXT_BYTES => {
            *switch = Err(format!("its rule name is over {MAX_TEXT_BYTES} bytes"));
        }
        Ok(written) => [&mut written.reason, &mut written.by].into_iter().for_each(truncate),
        Err(cause) => truncate(cause),
    }
}

/// Orders the switches by their priority for the available capacity. An old reset has most likely been carried out, so it is last.
fn get_priority(written: &Written, is_live: bool) -> (u8, i64) {
    match written.effect {
        Effect::Key { change: Change::Reset, .. } => (3, -written.since.as_millisecond()),
        Effect::Key { .. } => (if is_live { 1 } else { 2 }, written.since.as_millisecond()),
        _ => (0, 0),
    }
}

/// Reads one policy's annotations. `live` are its stored switches, and `other_count` those of the namespace's other
/// policies.
pub(super) fn read_switches(
    annotations: &BTreeMap<String, String>,
    live: &[Switch],
    other_count: usize,
    now: Timestamp,
) -> Switches {
    let mut all = switches::read(annotations);
    if all.is_empty() {
        return all;
    }
    all.values_mut().for_each(truncate_texts);
    let live: HashSet<_> = live.iter().map(|switch| switches::name(&switch.effect)).collect();
    let (mut active, mut inactive): (Vec<_>, Vec<_>) =
        all.into_iter().partition(|(_, it)| it.as_ref().is_ok_and(|it| it.is_on(now)));
    active.sort_by_cached_key(|(name, written)| written.as_ref().map(|it| get_priority(it, live.contains(name))).ok());
    inactive.sort_by_key(|(_, written)| std::cmp::Reverse(written.as_ref().map_or(Timestamp::MAX, |it| it.until)));
    let mut kept: Switches = inactive.into_iter().take(MAX_REPORTED).collect();
    let mut refused = Vec::new();
    let mut key_count = 0;
    for (name, written) in active.into_iter().filter_map(|(name, written)| Some((name, written.ok()?))) {
        if is_for_key(&written) && key_count >= MAX_SWITCHES {
            refused.push((
                name,
                written,
                format!("the policy has {key_count} switches for keys, which is the maximum"),
            ));
        } else if is_for_key(&written) && other_count + key_count >= MAX_NAMESPACE_SWITCHES && !live.contains(&name) {
            let count = other_count + key_count;
            refused.push((
                name,
                written,
                format!("the namespace has {count} switches, and its budget is {MAX_NAMESPACE_SWITCHES}"),
            ));
        } else {
            key_count += usize::from(is_for_key(&written));
            kept.insert(name, Ok(written));
        }
    }
    refused.sort_by_key(|(_, written, _)| std::cmp::Reverse(written.since));
    let refused = refused.into_iter().take(MAX_REPORTED);
    kept.extend(refused.map(|(name, written, cause)| (name, Err(format!("{}: {cause}", written.head())))));
    kept
}

/// Returns what the servers need of the active switches, and by name why each of the others cannot be applied.
pub(super) fn compile_switches(
    switches: &Switches,
    policy: Option<&Policy>,
    now: Timestamp,
) -> (Vec<Switch>, BTreeMap<String, String>) {
    let mut active: Vec<_> = switches.values().flatten().filter(|written| written.is_on(now)).collect();
    active.sort_by_key(|written| get_priority(written, false));
    let mut compiled = Vec::new();
    let mut refused = BTreeMap::new();
    for written in active {
        match policy.map_or_else(|| Err("nothing of this policy is in force".into()), |policy| written.compile(policy))
        {
            Ok(switch) => compiled.push(switch),
            Err(cause) => _ = refused.insert(switches::name(&written.effect), cause),
        }
    }
    (compiled, refused)
}

#[cfg(test)]
mod tests {
    use weir_engine::time::Micros;

    use super::*;

    fn build_block(index: usize, since: i64) -> Written {
        let effect =
            Effect::Key { rule: "a".into(), id: format!("{index:016x}").parse().unwrap(), change: Change::Block };
        let since = Timestamp::from_second(since).unwrap();
        Written { effect, since, until: Timestamp::MAX, reason: String::new(), by: String::new() }
    }

    #[test]
    fn a_full_policy_or_namespace_refuses_a_new_block_and_keeps_every_live_one_and_a_pause() {
        for (live_count, other_count) in [(MAX_SWITCHES, 0), (5, MAX_NAMESPACE_SWITCHES)] {
            let live: Vec<_> = (0..live_count).map(|index| build_block(index, 100)).collect();
            let backdated = build_block(999, 1);
            let pause = Written { effect: Effect::Pause, ..build_block(0, 200) };
            let annotations = live.iter().chain([&backdated, &pause]).map(|written| {
                (
                    format!("{}{}", switches::PREFIX, switches::name(&written.effect)),
                    serde_json::to_string(written).unwrap(),
                )
            });
            let stored: Vec<_> = live
                .iter()
                .map(|it| Switch { effect: it.effect.clone(), since: Micros::ZERO, until: Micros::MAX })
                .collect();
            let kept = read_switches(&annotations.collect(), &stored, other_count, Timestamp::UNIX_EPOCH);
            assert_eq!(kept.values().flatten().count(), live_count + 1);
            assert!(kept[&switches::name(&backdated.effect)].is_err());
        }
    }
}
