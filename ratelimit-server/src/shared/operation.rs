//! What the script is told to do to one counter.
//!
//! Its one argument is four MessagePack values: the time after which it must do nothing; whether the store is full; the
//! distinct operations, each as [`Operation::numbers`]; and the work, as pairs of an index into the keys and one into
//! the operations, from 1. A negative key ends a check.

use weir_engine::limit::Limit;
use weir_engine::rate::{Period, Rate};
use weir_engine::step::{Action, Charge};
use weir_engine::time::Micros;

use super::part::Part;

/// The most requests that a part keeps room for. Near its end, a limit goes only to requests that get through.
const RESERVED_REQUESTS: u64 = 1000;
const UNBOUNDED: u64 = Micros::HORIZON.0;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Verb {
    Take = 1,
    /// Age and report, but take nothing, as if there were no room.
    Look,
    Settle,
    Refund,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Operation {
    limit: Limit,
    verb: Verb,
    /// Zero for every enforced rule: they stand or fall together.
    shadow_rule: usize,
    units: u64,
    /// What the counter may hold afterwards. For a leaky bucket, the longest wait.
    room: u64,
    spent_until: Micros,
    lease_tag: u32,
    /// The script skips it if its key does not exist, as it does when Redis is full.
    pub is_over_budget: bool,
}

/// Takes on one counter are one operation. Every other charge is its own.
pub(super) fn is_same(a: &Charge, b: &Charge) -> bool {
    a.counter == b.counter && a.action == Action::Take && b.action == Action::Take
}

impl Operation {
    /// `same` is a run of the part's charges for which [`is_same`] holds.
    pub fn new(part: &Part, same: &[Charge]) -> Self {
        let (charge, limit) = (&same[0], same[0].limit);
        let only_age = Self {
            limit,
            verb: Verb::Take,
            shadow_rule: if charge.shadow { charge.rule + 1 } else { 0 },
            units: 0,
            room: UNBOUNDED,
            spent_until: Micros::HORIZON,
            lease_tag: if limit.takes_slots() { part.lease_tag } else { 0 },
            is_over_budget: part.over_budget.contains(&charge.policy_id),
        };
        let units = charge.units;
        match charge.action {
            Action::Take => only_age.taking(part, same),
            Action::Settle if units > 0 && !limit.takes_slots() => Self { verb: Verb::Settle, units, ..only_age },
            Action::Refund if units > 0 => Self { verb: Verb::Refund, units, ..only_age },
            Action::Undo => {
                let latest = Micros::HORIZON - Micros(limit.takes_slots().into());
                let spent_until = charge.outcome.spent_until.unwrap_or_default().min(latest);
                Self { verb: Verb::Refund, units, spent_until, ..only_age }
            }
            _ => only_age,
        }
    }

    /// Each charge must fit with those before it. Their capacities differ if descriptors bring their own limits.
    fn taking(self, part: &Part, same: &[Charge]) -> Self {
        let (mut units, mut spare) = (0_u64, Some(u64::MAX));
        for charge in same {
            let capacity = u64::from(charge.limit.capacity());
            spare = spare.min(capacity.checked_sub(units.saturating_add(charge.least_units())));
            units = units.saturating_add(charge.units);
        }
        let reserve = u64::from(self.limit.capacity()).div_ceil(2).min(units.saturating_mul(RESERVED_REQUESTS));
        let room = match self.limit {
            // A turn in a queue cannot always be given back.
            Limit::LeakyBucket { .. } if part.keeps_reserve && units > 0 => None,
            Limit::LeakyBucket { max_wait, .. } => spare.map(|_| max_wait.min(part.patience).0),
            _ if part.keeps_reserve => spare.and_then(|spare| spare.checked_sub(reserve)).map(|spare| spare + units),
            _ => spare.map(|spare| spare + units),
        };
        match room.filter(|_| part.spending.allows(&same[0])) {
            Some(room) => Self { units, room, ..self },
            None => Self { verb: Verb::Look, units: units.min(u32::MAX.into()), ..self },
        }
    }

    /// Whether the script sends a summary of the counter's slots for this.
    pub fn is_summarised(&self) -> bool {
        self.limit.takes_slots() && self.spent_until == Micros::HORIZON
    }

    /// Whether a store that is full does this to a key that it does not have.
    pub fn needs_no_memory(&self) -> bool {
        self.verb == Verb::Refund
    }

    /// Kind, verb, rule, units, room, size, period, `spent_until`, tag, and whether it is over budget.
    pub fn numbers(&self) -> [i64; 10] {
        let number = |value: u64| value.min(UNBOUNDED).cast_signed();
        let length = |rate: Rate| number(rate.period.length().0);
        let (kind, size, period) = match self.limit {
            Limit::TokenBucket { rate, .. } => (1, rate.count.get().into(), length(rate)),
            Limit::FixedWindow { rate: Rate { period: Period::Months(months), .. } } => {
                (2, 1, -i64::from(months.get()))
            }
            Limit::FixedWindow { rate } => (2, 1, length(rate)),
            // With a slice as long as the period, new amounts merge into the newest entry.
            Limit::SlidingWindow { rate } if self.is_over_budget && self.verb != Verb::Refund => {
                (3, length(rate), length(rate))
            }
            Limit::SlidingWindow { rate } => (3, number(self.limit.slice().0), length(rate)),
            Limit::LeakyBucket { rate, .. } => (4, rate.count.get().into(), length(rate)),
            Limit::Concurrency { max, lease_timeout } => (5, max.get().into(), number(lease_timeout.0)),
        };
        let [rule, units, room, until] =
            [self.shadow_rule as u64, self.units, self.room, self.spent_until.0].map(number);
        [
            kind,
            self.verb as i64,
            rule,
            units,
            room,
            size,
            period,
            until,
            self.lease_tag.into(),
            self.is_over_budget.into(),
        ]
    }
}
