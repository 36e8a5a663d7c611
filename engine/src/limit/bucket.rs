//! Token and leaky buckets: a debt that drains at a steady rate.
//!
//! One token is `period` units of debt, and `count` units drain each microsecond. All of it is whole numbers, so no
//! interval is rounded at any rate. The counter's one entry holds when the debt is gone (`until`), the count that it
//! drains at (`amount`), and the units by which `until` was rounded up (`tag`).

use super::Fit;
use crate::counter::{Counter, Entry};
use crate::rate::Rate;
use crate::time::Micros;

pub(super) struct Bucket {
    count: u32,
    token: u128,
    now: Micros,
}

impl Bucket {
    pub fn new(rate: Rate, now: Micros) -> Self {
        Self { count: rate.count.get(), token: rate.period.length().0.into(), now }
    }

    /// A raised rate applies to what is already owed. A lowered one applies from the next spend: at once, it could
    /// lock a caller out for years over what was allowed a moment ago.
    pub fn follow_raise(&self, counter: &mut Counter) {
        if counter.last().is_some_and(|entry| entry.amount < self.count) {
            self.set_debt(counter, self.debt(counter));
        }
    }

    pub fn fit_tokens(&self, counter: &Counter, tokens: u64, burst: u32) -> Fit {
        let excess = (self.debt(counter) + self.worth(tokens)).saturating_sub(self.worth(burst.into()));
        match counter.last() {
            Some(entry) if excess > 0 => {
                Fit::Later { retry_after: Micros::saturating_from(excess.div_ceil(entry.amount.into())) }
            }
            _ => Fit::AT_ONCE,
        }
    }

    pub fn spend_tokens(&self, counter: &mut Counter, tokens: u64) {
        self.set_debt(counter, self.debt(counter) + self.worth(tokens));
    }

    /// Gives back no more than drains by `until`: the rest has come back by itself.
    pub fn refund(&self, counter: &mut Counter, tokens: u64, until: Micros) {
        let Some(entry) = counter.last() else { return };
        // At the count that the debt drains at now, so that a refund never makes a wait longer.
        let bucket = Self { count: entry.amount, ..*self };
        let returned = self.worth(tokens).min(bucket.drained_in(until - self.now));
        bucket.set_debt(counter, self.debt(counter).saturating_sub(returned));
    }

    /// Tokens owed, counting a part of one as one.
    pub fn used(&self, counter: &Counter) -> u64 {
        u64::try_from(self.debt(counter).div_ceil(self.token)).unwrap_or(u64::MAX)
    }

    /// A caller passes when all who came before have drained.
    pub fn fit_queue(&self, counter: &Counter, max_wait: Micros) -> Fit {
        let wait = counter.expires() - self.now;
        if wait <= max_wait { Fit::Now { wait } } else { Fit::Later { retry_after: wait - max_wait } }
    }

    pub fn join_queue(&self, counter: &mut Counter, tokens: u64) {
        self.set_debt(counter, self.queue(counter) + self.worth(tokens));
    }

    pub fn free_places(&self, counter: &Counter, max_wait: Micros) -> u64 {
        let room = self.drained_in(max_wait).checked_sub(self.queue(counter));
        room.map_or(0, |room| u64::try_from(room / self.token + 1).unwrap_or(u64::MAX))
    }

    /// The queue as debt at today's count. Callers who queued before the rate was lowered keep their times.
    fn queue(&self, counter: &Counter) -> u128 {
        match counter.last() {
            Some(entry) if entry.amount != self.count => self.drained_in(entry.until() - self.now),
            _ => self.debt(counter),
        }
    }

    fn worth(&self, tokens: u64) -> u128 {
        u128::from(tokens) * self.token
    }

    fn drained_in(&self, time: Micros) -> u128 {
        u128::from(time.0) * u128::from(self.count)
    }

    fn debt(&self, counter: &Counter) -> u128 {
        counter.last().map_or(0, |entry| {
            (u128::from((entry.until() - self.now).0) * u128::from(entry.amount)).saturating_sub(entry.tag.into())
        })
    }

    fn set_debt(&self, counter: &mut Counter, debt: u128) {
        *counter = Counter::default();
        if debt > 0 {
            let time = Micros::saturating_from(debt.div_ceil(self.count.into()));
            counter.insert(if self.now + time < Micros::HORIZON {
                Entry::new(self.now + time, self.count, u32::try_from(self.drained_in(time) - debt).unwrap_or(0))
            } else {
                Entry::new(Micros::HORIZON, self.count, 0)
            });
        }
    }
}
