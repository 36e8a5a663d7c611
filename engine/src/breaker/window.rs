//! The results of recent calls.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use super::outcome::Outcome;
use crate::time::Micros;

/// A result is forgotten at most this fraction of the window too soon, and never too late.
const SLICES: u64 = 20;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Window(VecDeque<(Micros, Tally)>);

/// All but `reported_errors` are estimates while reports are sampled.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "[u64; 4]", into = "[u64; 4]")]
pub struct Tally {
    pub calls: u64,
    pub errors: u64,
    pub slow: u64,
    pub reported_errors: u64,
}

impl From<[u64; 4]> for Tally {
    fn from([calls, errors, slow, reported_errors]: [u64; 4]) -> Self {
        Self { calls, errors, slow, reported_errors }
    }
}

impl From<Tally> for [u64; 4] {
    fn from(tally: Tally) -> Self {
        [tally.calls, tally.errors, tally.slow, tally.reported_errors]
    }
}

impl Tally {
    fn plus(self, other: Self) -> Self {
        let (own, other) = (<[u64; 4]>::from(self), <[u64; 4]>::from(other));
        std::array::from_fn(|index| own[index].saturating_add(other[index])).into()
    }
}

impl Window {
    pub fn add(&mut self, outcome: Outcome, weight: u16, length: Micros, now: Micros) {
        let [failed, slow, weight] = [outcome.failed.into(), outcome.is_slow.into(), u64::from(weight)];
        let more = Tally { calls: weight, errors: failed * weight, slow: slow * weight, reported_errors: failed };
        self.0.retain(|&(start, _)| start + length > now);
        match self.0.back_mut() {
            Some((start, tally)) if now < *start + Micros(length.0.div_ceil(SLICES)) => *tally = tally.plus(more),
            _ => self.0.push_back((now, more)),
        }
    }

    pub fn total(&self, length: Micros, now: Micros) -> Tally {
        let live = self.0.iter().filter(|&&(start, _)| start + length > now);
        live.fold(Tally::default(), |total, (_, tally)| total.plus(*tally))
    }
}
