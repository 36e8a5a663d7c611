//! Counts what has happened since the last time that something else did, when news of both comes out of order.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::time::Micros;

const MAX_ENTRIES: usize = 64;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Streak {
    broken: Micros,
    /// What came later, by when. News that takes a count back can come before it, and is negative.
    counts: BTreeMap<Micros, i64>,
}

impl Streak {
    pub fn add(&mut self, at: Micros, count: i64) {
        if at <= self.broken || count == 0 {
            return;
        }
        // With no room, it joins an earlier entry, and so is cleared no later than it would have been.
        let earlier = self.counts.range(..=at).next_back().filter(|_| self.counts.len() >= MAX_ENTRIES);
        let earlier = earlier.map(|(&at, _)| at);
        if self.counts.len() < MAX_ENTRIES || earlier.is_some() {
            *self.counts.entry(earlier.unwrap_or(at)).or_default() += count;
            self.counts.retain(|_, count| *count != 0);
        }
    }

    pub fn break_at(&mut self, time: Micros) {
        self.broken = self.broken.max(time);
        self.counts.retain(|&at, _| at > time);
    }

    pub fn length_at(&self, time: Micros) -> i64 {
        self.counts.range(..=time).map(|(_, count)| count).sum()
    }
}
