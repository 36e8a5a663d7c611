//! The last few minutes, a second at a time.

use std::collections::VecDeque;

use foldhash::HashMap;
use weir_engine::breaker::record::State;
use weir_engine::serving::Store;
use weir_engine::time::Micros;

use crate::Limiter;

const SECONDS: usize = 300;
/// A second keeps only its busiest rules.
const RULES: usize = 200;

/// Allowed, refused, and refused in shadow.
pub(super) type Counts = [u64; 3];

#[derive(Default)]
pub(super) struct Second {
    pub at: Micros,
    pub checks: Counts,
    /// By the rule's id.
    pub rules: HashMap<u64, Counts>,
    /// By the policy's id. These two leave out what is closed, or at level 0.
    pub breakers: HashMap<u64, State>,
    pub levels: HashMap<u64, u8>,
    pub is_store_failing: bool,
}

#[derive(Default)]
pub(super) struct History {
    pub seconds: VecDeque<Second>,
    checks: Counts,
    rules: HashMap<u64, Counts>,
}

fn growth(now: Counts, before: Counts) -> Counts {
    std::array::from_fn(|index| now[index].saturating_sub(before[index]))
}

impl History {
    pub fn record(&mut self, limiter: &Limiter) {
        let Some(loaded) = limiter.loaded() else { return };
        let checks = [limiter.metrics.allowed.get(), limiter.metrics.refused.get(), 0];
        let rules = loaded.book.rules().iter().zip(&loaded.tallies).map(|(active, it)| (active.id, it.counts()));
        let rules: HashMap<_, _> = rules.filter(|(_, counts)| *counts != Counts::default()).collect();
        let grown = rules.iter().map(|(id, &now)| (*id, growth(now, self.rules.get(id).copied().unwrap_or_default())));
        let mut grown: Vec<_> = grown.filter(|(_, counts)| *counts != Counts::default()).collect();
        grown.sort_unstable_by_key(|&(id, [allowed, refused, shadow])| {
            std::cmp::Reverse((refused + shadow, allowed, id))
        });
        let ids = loaded.snapshot.policies.iter().map(|policy| policy.origin.id());
        let states = ids.clone().filter_map(|id| Some((id, loaded.breakers.view(id)?.in_effect())));
        if self.seconds.len() == SECONDS {
            self.seconds.pop_front();
        }
        self.seconds.push_back(Second {
            at: limiter.clock.now(),
            checks: growth(checks, self.checks),
            rules: grown.into_iter().take(RULES).collect(),
            breakers: states.filter(|(_, state)| *state != State::Closed).collect(),
            levels: ids.map(|id| (id, loaded.levels.of(id))).filter(|(_, level)| *level > 0).collect(),
            is_store_failing: matches!(limiter.store(), Store::RedisFailing(_)),
        });
        (self.checks, self.rules) = (checks, rules);
    }

    pub fn span(&self) -> (Micros, Micros) {
        let [first, last] = [self.seconds.front(), self.seconds.back()].map(|it| it.map_or(Micros::ZERO, |it| it.at));
        (first, last + Micros::SECOND)
    }
}
