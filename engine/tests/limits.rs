//! Bounds on every algorithm, on a fake clock, from one a day to a million a second.
//!
//! Each property is stated over the trace of admitted requests alone, in whole numbers, and shares no arithmetic with
//! the engine. Bounds come in pairs: never more than the limit, and never a refusal while there is room.
#![cfg(test)]

use std::collections::HashMap;
use std::num::NonZeroU32;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use weir_engine::counter::Counter;
use weir_engine::decision::{Decision, Refusal, Verdict};
use weir_engine::digest::CounterId;
use weir_engine::fairness::NamespaceId;
use weir_engine::lease::Lease;
use weir_engine::limit::{Limit, MAX_WAIT, Moment, SLIDING_SLICES};
use weir_engine::rate::{Period, Rate};
use weir_engine::snapshot::FailureMode;
use weir_engine::step::{self, Action, Charge, Outcome};
use weir_engine::time::Micros;

/// Early in 2027, and on no boundary.
const START: u64 = 1_799_000_000_123_457;

/// One key's counters, and the clock.
#[derive(Clone)]
struct Caller {
    limits: Vec<Limit>,
    counters: HashMap<CounterId, Counter>,
    now: u64,
    leases: Vec<Lease>,
    calls: u32,
}

impl Caller {
    fn new(limits: &[Limit]) -> Self {
        Self { limits: limits.into(), counters: HashMap::new(), now: START, leases: Vec::new(), calls: 0 }
    }

    fn run(&mut self, action: Action, cost: u64) -> (Verdict, Vec<Charge>) {
        let charge = |(index, &limit): (usize, &Limit)| Charge {
            counter: CounterId(index as u128),
            limit_id: 0,
            namespace_id: NamespaceId::default(),
            policy_id: 0,
            is_estimate: false,
            limit,
            action,
            units: limit.units(cost),
            shadow: false,
            failure_mode: FailureMode::Local,
            rule: index,
            descriptor: 0,
            outcome: Outcome::default(),
        };
        let mut charges: Vec<_> = self.limits.iter().enumerate().map(charge).collect();
        self.calls += 1;
        let moment = Moment { now: Micros(self.now), utc_offset: 0, patience: Micros::MAX, lease_tag: self.calls };
        step::run(&mut self.counters, &mut charges, moment);
        self.leases.extend(Lease::of(&charges, self.calls));
        (Decision::of(&charges).verdict, charges)
    }

    fn take(&mut self, cost: u64) -> Verdict {
        self.run(Action::Take, cost).0
    }

    fn passes(&mut self, cost: u64) -> bool {
        matches!(self.take(cost), Verdict::Allow { .. })
    }
}

/// A request: the pause before it and its cost, each as a kind and a share in thousandths, to be scaled to a limit.
#[derive(Clone, Copy, Debug)]
struct Arrival((u8, u64), (u8, u64));

impl Arrival {
    fn pause(self, limit: Limit) -> u64 {
        let period = limit.period().map_or(Micros::SECOND, Period::length).0;
        let interval = period / u64::from(limit.rate().map_or(1, |rate| rate.count.get()));
        match self.0 {
            (0..=2, _) => 0,
            (3, share) => (interval + share % 3).saturating_sub(1),
            (4 | 5, share) => interval * share / 500,
            (6, share) => period * share / 10_000,
            (_, share) => period * share / 800,
        }
    }

    fn cost(self, limit: Limit) -> u64 {
        let capacity = u64::from(limit.capacity());
        match self.1 {
            (0 | 1, _) => 1,
            (2, share) => 1 + capacity * share / 8000,
            (_, share) => 1 + capacity * share / 1000,
        }
    }
}

fn arrivals() -> impl Strategy<Value = Vec<Arrival>> {
    let arrival = ((0..8_u8, 0..1000_u64), (0..4_u8, 0..1000_u64)).prop_map(|(pause, cost)| Arrival(pause, cost));
    prop::collection::vec(arrival, 1..120)
}

fn counts() -> impl Strategy<Value = NonZeroU32> {
    prop_oneof![1..10_u32, 1..1000_u32, 1..=1_000_000_u32].prop_map(|count| count.try_into().unwrap())
}

fn rate(count: u32, period: Micros) -> Rate {
    Rate { count: count.try_into().unwrap(), period: Period::of(period).unwrap() }
}

fn rates() -> impl Strategy<Value = Rate> {
    let periods = prop::sample::select(vec![1, 7, 10, 60, 300, 3600, 86_400, 129_600]);
    prop_oneof![
        1 => Just(rate(1, Micros::DAY)),
        1 => Just(rate(1_000_000, Micros::SECOND)),
        8 => (counts(), periods).prop_map(|(count, seconds)| rate(count.get(), Micros::from_secs(seconds))),
    ]
}

/// With a burst that a policy may have.
fn buckets() -> impl Strategy<Value = (Rate, NonZeroU32)> {
    (rates(), counts()).prop_filter("too slow", |&(rate, burst)| Limit::TokenBucket { rate, burst }.refills_in_time())
}

fn limits() -> impl Strategy<Value = Limit> {
    (0..5, buckets(), 1..=MAX_WAIT.0).prop_map(|(kind, (rate, size), time)| match kind {
        0 => Limit::TokenBucket { rate, burst: size },
        1 => Limit::FixedWindow { rate },
        2 => Limit::SlidingWindow { rate },
        3 => Limit::LeakyBucket { rate, max_wait: Micros(time) },
        _ => Limit::Concurrency { max: (size.get() % 5 + 1).try_into().unwrap(), lease_timeout: Micros(time) },
    })
}

/// An admitted request.
#[derive(Clone, Copy, Debug)]
struct Passed {
    at: u64,
    cost: u64,
}

/// Plays the arrivals. For each, `judge` gets what passed before it, the request, and whether it passed.
fn play(limit: Limit, arrivals: &[Arrival], judge: impl Fn(&[Passed], Passed, bool)) {
    let (mut caller, mut passed) = (Caller::new(&[limit]), Vec::new());
    for arrival in arrivals {
        caller.now += arrival.pause(limit);
        let request = Passed { at: caller.now, cost: arrival.cost(limit) };
        let admitted = caller.passes(request.cost);
        judge(&passed, request, admitted);
        passed.extend(admitted.then_some(request));
    }
}

fn spent(passed: &[Passed], counts: impl Fn(u64) -> bool) -> u64 {
    passed.iter().filter(|request| counts(request.at)).map(|request| request.cost).sum()
}

fn parts(rate: Rate) -> (u64, u64) {
    (rate.count.get().into(), rate.period.length().0)
}

fn times(a: u64, b: u64) -> u128 {
    u128::from(a) * u128::from(b)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_token_bucket_admits_exactly_what_keeps_every_stretch_within_burst_plus_rate_times_time(
        (rate, burst) in buckets(), arrivals in arrivals(),
    ) {
        let (count, period) = parts(rate);
        play(Limit::TokenBucket { rate, burst }, &arrivals, |passed, request, passes| {
            let mut total = 0;
            let fits = [request].iter().chain(passed.iter().rev()).all(|first| {
                total += first.cost;
                times(total, period) <= times(burst.get().into(), period) + times(count, request.at - first.at)
            });
            assert_eq!(passes, fits);
        });
    }

    #[test]
    fn a_fixed_window_admits_exactly_its_count_in_each_window(rate in rates(), arrivals in arrivals()) {
        let (count, period) = parts(rate);
        play(Limit::FixedWindow { rate }, &arrivals, |passed, request, passes| {
            assert_eq!(passes, spent(passed, |at| at / period == request.at / period) + request.cost <= count);
        });
    }

    #[test]
    fn a_sliding_window_never_admits_over_its_count_and_forgets_at_most_one_slice_late(
        rate in rates(), arrivals in arrivals(),
    ) {
        let (count, period) = parts(rate);
        play(Limit::SlidingWindow { rate }, &arrivals, |passed, request, passes| {
            let memory = if passes { period } else { period + period / SLIDING_SLICES };
            assert_eq!(passes, spent(passed, |at| request.at - at < memory) + request.cost <= count);
        });
    }

    #[test]
    fn a_leaky_bucket_lets_each_request_go_as_soon_as_the_pace_allows_and_no_sooner(
        rate in rates(), max_wait in 0..=MAX_WAIT.0, arrivals in arrivals(),
    ) {
        let ((count, period), limit) = (parts(rate), Limit::LeakyBucket { rate, max_wait: Micros(max_wait) });
        let (mut caller, mut passed) = (Caller::new(&[limit]), Vec::<Passed>::new());
        for arrival in arrivals {
            caller.now += arrival.pause(limit);
            // Since each earlier arrival, there must have been time for it and for all that followed it.
            let mut total = 0;
            let turns = passed.iter().rev().map(|first| {
                total += first.cost;
                first.at + u64::try_from(times(total, period).div_ceil(count.into())).unwrap()
            });
            let wait = turns.max().unwrap_or(0).saturating_sub(caller.now);
            let cost = arrival.cost(limit);
            if wait <= max_wait {
                prop_assert_eq!(caller.take(cost), Verdict::Allow { wait: Micros(wait) });
                passed.push(Passed { at: caller.now, cost });
            } else {
                prop_assert!(!caller.passes(cost));
            }
        }
    }

    #[test]
    fn concurrency_admits_exactly_while_fewer_than_max_leases_are_neither_reported_nor_expired(
        max in 1..6_u32, timeout in 1..2_000_000_u64, arrivals in arrivals(),
    ) {
        let limit = Limit::Concurrency { max: max.try_into().unwrap(), lease_timeout: Micros(timeout) };
        let (mut caller, mut expiries) = (Caller::new(&[limit]), Vec::new());
        for arrival in arrivals {
            caller.now += arrival.pause(limit) / 4;
            // Some reports come twice, and some after their lease has expired.
            if let Arrival(_, (0, pick)) = arrival && !expiries.is_empty() {
                let index = expiries.len() - 1 - usize::try_from(pick).unwrap() % expiries.len().min(4);
                caller.leases[index].release(&mut caller.counters);
                expiries[index] = 0;
            }
            let in_flight = expiries.iter().filter(|&&expiry| expiry > caller.now).count();
            let passes = caller.passes(arrival.cost(limit));
            prop_assert_eq!(passes, in_flight < max as usize);
            expiries.extend(passes.then_some(caller.now + timeout));
        }
    }

    #[test]
    fn a_refused_request_spends_nothing_from_any_limit(
        limits in prop::collection::vec(limits(), 2..5), arrivals in arrivals(),
    ) {
        // The second caller sends only what the first got through, and must be told the same.
        let (mut all, mut admitted_only) = (Caller::new(&limits), Caller::new(&limits));
        let outcomes = |charges: Vec<Charge>| charges.iter().map(|charge| charge.outcome).collect::<Vec<_>>();
        for (arrival, &scale) in arrivals.iter().zip(limits.iter().cycle()) {
            all.now += arrival.pause(scale);
            admitted_only.now = all.now;
            if let (Verdict::Allow { .. }, charges) = all.run(Action::Take, arrival.cost(scale)) {
                prop_assert_eq!(outcomes(charges), outcomes(admitted_only.run(Action::Take, arrival.cost(scale)).1));
            }
        }
    }

    #[test]
    fn retry_after_is_the_first_moment_at_which_every_limit_has_room(
        limits in prop::collection::vec(limits(), 1..4), arrivals in arrivals(),
    ) {
        let mut caller = Caller::new(&limits);
        for (arrival, &scale) in arrivals.iter().zip(limits.iter().cycle()) {
            caller.now += arrival.pause(scale);
            if let Verdict::Refuse(Refusal::OverLimit { retry_after }) = caller.take(arrival.cost(scale)) {
                let after = |wait: u64| Caller { now: caller.now + wait, ..caller.clone() }.passes(arrival.cost(scale));
                let in_header = Micros::from_secs(retry_after.ceil_secs()).0;
                prop_assert_eq!([retry_after.0 - 1, retry_after.0, in_header].map(after), [false, true, true]);
            }
        }
    }

    #[test]
    fn remaining_can_be_spent_at_once_and_after_reset_the_limit_is_as_new(limit in limits(), arrivals in arrivals()) {
        let mut caller = Caller::new(&[limit]);
        for arrival in arrivals {
            caller.now += arrival.pause(limit);
            let standing = caller.run(Action::Take, arrival.cost(limit)).1[0].outcome.standing;
            let remaining = u64::from(standing.remaining);
            prop_assert!(remaining == 0 || caller.clone().passes(remaining));
            if limit.units(2) == 2 && !matches!(limit, Limit::LeakyBucket { .. }) || remaining == 0 {
                prop_assert!(!caller.clone().passes(remaining + 1));
            }
            let now = caller.now + standing.reset.0;
            let first = |caller: Caller| Caller { now, ..caller }.run(Action::Take, 1).1[0].outcome;
            prop_assert_eq!(first(caller.clone()), first(Caller::new(&[limit])));
        }
    }

    #[test]
    fn a_late_cost_is_owed_in_full((rate, burst) in buckets(), over in 1..1000_u64) {
        let ((count, period), mut caller) = (parts(rate), Caller::new(&[Limit::TokenBucket { rate, burst }]));
        caller.run(Action::Settle, u64::from(burst.get()) + over);
        let retry_after = Micros::saturating_from(times(over + 1, period).div_ceil(count.into()));
        prop_assert_eq!(caller.take(1), Verdict::Refuse(Refusal::OverLimit { retry_after }));
    }

    #[test]
    fn no_cost_or_refund_overflows_or_mints_room(limit in limits(), costs in prop::collection::vec(any::<u64>(), 1..9)) {
        let mut caller = Caller::new(&[limit]);
        for &cost in &costs {
            caller.run(Action::Settle, cost | 1 << 40);
            prop_assert_eq!(caller.passes(1), limit.rate().is_none() && caller.calls <= 2 * limit.capacity());
        }
        caller.run(Action::Refund, u64::MAX);
        prop_assert!(caller.run(Action::Take, 0).1[0].outcome.standing.remaining <= limit.capacity());
    }
}

#[test]
fn no_interval_is_rounded_at_a_rate_that_does_not_divide_a_microsecond() {
    for (count, per_micro) in [(300_000, 1), (700_001, 1), (2_500_000, 3)] {
        let limit = Limit::TokenBucket { rate: rate(count, Micros::SECOND), burst: 4.try_into().unwrap() };
        let (mut caller, mut passed) = (Caller::new(&[limit]), 0);
        for _ in 0..=100_000 {
            passed += (0..per_micro).filter(|_| caller.passes(1)).count();
            caller.now += 1;
        }
        assert!((count as usize / 10..=count as usize / 10 + 4).contains(&passed), "{count}: {passed}");
    }
}

#[test]
fn a_sliding_window_has_no_burst_at_the_turn_of_the_minute() {
    let passed = |limit| {
        let mut caller = Caller::new(&[limit]);
        [59, 61].map(|second| {
            caller.now = START.next_multiple_of(Micros::MINUTE.0) + Micros::from_secs(second).0;
            (0..100).filter(|_| caller.passes(1)).count()
        })
    };
    assert_eq!(passed(Limit::SlidingWindow { rate: rate(100, Micros::MINUTE) }), [100, 0]);
    assert_eq!(passed(Limit::FixedWindow { rate: rate(100, Micros::MINUTE) }), [100, 100]);
}

#[test]
fn a_burst_limit_and_a_daily_limit_both_hold() {
    let burst = Limit::TokenBucket { rate: rate(10, Micros::SECOND), burst: 10.try_into().unwrap() };
    let mut caller = Caller::new(&[burst, Limit::FixedWindow { rate: rate(250, Micros::DAY) }]);
    let each_second = (0..30).map(|_| {
        caller.now += Micros::SECOND.0;
        (0..50).filter(|_| caller.passes(1)).count()
    });
    assert_eq!(each_second.collect::<Vec<_>>(), [vec![10; 25], vec![0; 5]].concat());
}
