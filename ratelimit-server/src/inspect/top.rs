//! The busiest and the most refused keys of the last few seconds.
//!
//! Spelling out a key takes longer than deciding on it, so under load only a random sample of checks is looked at.

use std::cell::RefCell;
use std::collections::VecDeque;

use parking_lot::Mutex;
use weir_engine::check::Check;
use weir_engine::key::KeyId;
use weir_engine::leaders::Leaders;
use weir_engine::rulebook::Rulebook;
use weir_engine::serving::TopKey;
use weir_engine::step::{Action, Charge, Fault};
use weir_engine::time::Micros;

use crate::proto::RateLimitRequest;

/// About how many checks a second each thread looks at, and how many refused ones besides.
const SAMPLES: u32 = 1000;
/// A check counts as one more for each this many work units, so that expensive ones are sampled less often.
const WORK_UNITS_PER_CHECK: usize = 10_000;
const SLICE: Micros = Micros::from_secs(2);
const WINDOW: Micros = Micros::from_secs(10);

/// A rule's id, and a key's.
type Slice = Leaders<(u64, KeyId), TopKey>;

#[derive(Default)]
pub(crate) struct Top {
    /// Each with its start, the latest last.
    slices: Mutex<VecDeque<(Micros, Slice)>>,
}

#[derive(Default)]
struct Sampler {
    second: u64,
    calls: u32,
    calls_before: u32,
    /// The next pick is so many calls after the last, and stands for them all.
    gap: u32,
    waited: u32,
}

thread_local! {
    /// For checks that no rule refuses, and for the rest.
    static SAMPLERS: RefCell<[Sampler; 2]> = RefCell::default();
}

impl Sampler {
    /// How many calls this one stands for, which is none if it is not picked.
    fn pick(&mut self, work_units: usize, now: Micros) -> u32 {
        let second = now.0 / Micros::SECOND.0;
        if second != self.second {
            let calls_before = if second == self.second + 1 { self.calls } else { 0 };
            *self = Self { second, calls_before, ..Self::default() };
        }
        self.calls =
            self.calls.saturating_add(u32::try_from(1 + work_units / WORK_UNITS_PER_CHECK).unwrap_or(u32::MAX));
        self.waited += 1;
        if self.waited < self.gap {
            return 0;
        }
        // Even gaps could fall in step with a pattern in the traffic.
        self.gap = rand::random_range(1..=1 + 2 * (self.calls.max(self.calls_before) / SAMPLES));
        std::mem::take(&mut self.waited)
    }
}

impl Top {
    /// `charges` are the call's, decided.
    pub fn see(&self, book: &Rulebook, call: &RateLimitRequest, charges: &[Charge], work_units: usize, now: Micros) {
        if charges.iter().all(|charge| charge.action == Action::Refuse(Fault::WorkLimitExceeded)) {
            return;
        }
        let is_refused = charges.iter().any(Charge::refuses);
        let weight = SAMPLERS.with_borrow_mut(|samplers| samplers[usize::from(is_refused)].pick(work_units, now));
        if weight > 0 {
            self.count(book, call, charges, weight, now);
        }
    }

    #[cold]
    fn count(&self, book: &Rulebook, call: &RateLimitRequest, charges: &[Charge], weight: u32, now: Micros) {
        let mut check = Check::new(book, &call.domain).naming_keys();
        _ = call.add_to(&mut check);
        let mut slices = self.slices.lock();
        slices.retain(|&(start, _)| now - start < WINDOW);
        if slices.back().is_none_or(|&(start, _)| now - start >= SLICE) {
            slices.push_back((now, Slice::default()));
        }
        let Some((_, slice)) = slices.back_mut() else { return };
        for named in check.named.iter().flatten() {
            let of_rule = charges.iter().filter(|it| (it.rule, it.descriptor) == (named.rule, named.descriptor));
            // A request may have several keys. In a store that is full, their charges have other counters.
            let own = of_rule.clone().filter(|it| named.counters.contains(&it.counter)).map(Charge::refuses).max();
            let Some(is_refused) = own.or_else(|| of_rule.map(Charge::refuses).max()) else { continue };
            let active = &book.rules()[named.rule];
            let (id, origin) = (named.key.id(active.policy_id), &active.policy.origin);
            slice.add((active.id, id), weight.into(), is_refused, || TopKey {
                namespace: origin.namespace.clone(),
                policy: origin.name.clone(),
                rule: active.rule.name.clone(),
                id,
                key: named.key.label(&active.rule),
                requests: 0.0,
                refused: 0.0,
            });
        }
    }

    /// The busiest first.
    #[expect(clippy::cast_precision_loss, reason = "these are estimates")]
    pub fn keys(&self, now: Micros) -> Vec<TopKey> {
        let (mut rows, mut start) = (Vec::new(), now);
        // A slice at a time, since checks wait for the lock.
        for index in 0..WINDOW.0 / SLICE.0 {
            let slices = self.slices.lock();
            let slice = slices.get(index.try_into().unwrap_or_default()).filter(|(start, _)| now - *start < WINDOW);
            let Some((since, slice)) = slice else { continue };
            start = start.min(*since);
            rows.extend(slice.iter().map(|(_, leader)| leader.clone()));
        }
        let seconds = (now - start).max(WINDOW - SLICE).0 as f64 / 1e6;
        TopKey::merged(rows.into_iter().map(|it| TopKey {
            requests: it.requests as f64 / seconds,
            refused: it.refused as f64 / seconds,
            ..it.label
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn light_traffic_is_counted_whole_and_the_samples_of_a_flood_add_up_to_it() {
        let mut sampler = Sampler::default();
        assert!((0..900).all(|call| sampler.pick(0, Micros(call)) == 1));
        let picks: Vec<_> = (1_000_000..3_000_000).step_by(4).map(|now| sampler.pick(0, Micros(now))).collect();
        assert!((499_000..=500_000).contains(&picks.iter().sum::<u32>()));
        assert!(picks.iter().filter(|&&weight| weight > 0).count() < 9000);
    }
}
