//! Incremental responses for `/serving`, which the operator polls several times a second.

use std::collections::BTreeMap;

use foldhash::HashMap;
use weir_engine::serving::Served;

/// A change of `last_called` by less than this is not reported. Status moves it at most once a minute.
const LAST_CALLED_STEP_SECONDS: u64 = 10;

#[derive(Default)]
pub(crate) struct StatusLog {
    /// Each policy's status, and the sequence number at which it last changed.
    entries: HashMap<String, (Served, u64)>,
    pub sequence: u64,
    /// An increment cannot express a removal, so a client whose sequence number is lower gets all policies.
    last_removal: u64,
}

impl StatusLog {
    /// Records `current`. Returns the policies that have changed after `since`, and whether any were omitted.
    pub fn update<'a>(
        &mut self,
        current: impl ExactSizeIterator<Item = (&'a String, Served)>,
        is_current: impl Fn(&str) -> bool,
        since: u64,
    ) -> (BTreeMap<String, Served>, bool) {
        self.sequence += 1;
        let policy_count = current.len();
        for (key, served) in current {
            if self.entries.get(key).is_none_or(|(recorded, _)| has_changed(recorded, &served)) {
                self.entries.insert(key.clone(), (served, self.sequence));
            }
        }
        if self.entries.len() > policy_count {
            self.entries.retain(|key, _| is_current(key));
            self.last_removal = self.sequence;
        }
        let is_incremental = since > 0 && (self.last_removal..self.sequence).contains(&since);
        let changed = self.entries.iter().filter(|(_, (_, changed_at))| !is_incremental || *changed_at > since);
        (changed.map(|(key, (served, _))| (key.clone(), served.clone())).collect(), is_incremental)
    }
}

fn has_changed(recorded: &Served, current: &Served) -> bool {
    let Served { revision, unsupported, last_called, breaker, level } = recorded;
    last_called.unwrap_or_default().abs_diff(current.last_called.unwrap_or_default()) >= LAST_CALLED_STEP_SECONDS
        || (revision, unsupported, breaker, level)
            != (&current.revision, &current.unsupported, &current.breaker, &current.level)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn response_has_only_changes_until_a_policy_is_removed() {
        let mut log = StatusLog::default();
        let mut poll = |revisions: &[(&str, &str)], since| {
            let build_status = |revision: &str| Served { revision: revision.into(), ..Served::default() };
            let current: BTreeMap<_, _> =
                revisions.iter().map(|&(key, it)| (key.to_owned(), build_status(it))).collect();
            let statuses = current.iter().map(|(key, served)| (key, served.clone()));
            let (changed, is_incremental) = log.update(statuses, |key| current.contains_key(key), since);
            (changed.into_keys().collect::<String>(), is_incremental)
        };
        assert_eq!(poll(&[("a", "1"), ("b", "1")], 0), ("ab".into(), false));
        assert_eq!(poll(&[("a", "1"), ("b", "2")], 1), ("b".into(), true));
        assert_eq!(poll(&[("a", "1"), ("b", "2")], 1), ("b".into(), true));
        assert_eq!(poll(&[("a", "1"), ("b", "2")], 3), (String::new(), true));
        assert_eq!(poll(&[("a", "1"), ("c", "1")], 4), ("ac".into(), false));
    }
}
