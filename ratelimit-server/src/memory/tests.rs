use weir_engine::fairness::NamespaceId;
use weir_engine::rate::{Period, Rate};
use weir_engine::step::Outcome;
use weir_engine::time::Micros;

use super::*;

const START: Micros = Micros::DAY;

fn per_minute(count: u32) -> Rate {
    Rate { count: count.try_into().unwrap(), period: Period::of(Micros::MINUTE).unwrap() }
}

fn charge(key: u128, limit: Limit, failure_mode: FailureMode) -> Charge {
    Charge {
        counter: CounterId((key + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15_f39c_c060_5ced_c835)),
        limit_id: 7,
        limit,
        action: Action::Take,
        units: 1,
        is_estimate: false,
        shadow: false,
        failure_mode,
        namespace_id: NamespaceId::default(),
        policy_id: 0,
        rule: 0,
        descriptor: 0,
        outcome: Outcome::default(),
    }
}

/// A store whose rule at each index belongs to the namespace and the policy at that index.
struct Fixture {
    store: MemoryStore,
    accounts: Accounts,
}

impl Fixture {
    fn new(max_keys: usize) -> Self {
        Self::with_policies(max_keys, &[("a", "a")])
    }

    fn with_policies(max_keys: usize, names: &[(&str, &str)]) -> Self {
        let names: Vec<_> = names.iter().copied().map(Some).collect();
        Self {
            store: MemoryStore::new(max_keys.saturating_mul(KEY_BYTES)),
            accounts: Accounts::from_names(&names, None),
        }
    }

    fn count_keys(&self) -> usize {
        self.store.used_bytes() / KEY_BYTES
    }

    fn run_at(&self, charges: &mut [Charge], moment: Moment) -> Room {
        self.store.run(charges, &self.accounts, || moment)
    }
}

fn build_moment(now: Micros) -> Moment {
    Moment { now, utc_offset: 0, patience: Micros::ZERO, lease_tag: 0 }
}

fn passes(store: &Fixture, mut charges: Vec<Charge>, now: Micros) -> bool {
    store.run_at(&mut charges, build_moment(now));
    !charges.iter().any(Charge::refuses)
}

fn take(store: &Fixture, key: u128, failure_mode: FailureMode, now: Micros) -> bool {
    passes(store, vec![charge(key, Limit::SlidingWindow { rate: per_minute(1) }, failure_mode)], now)
}

fn sweep(store: &Fixture, now: Micros) {
    (0..SHARDS).for_each(|shard| store.store.sweep(shard, build_moment(now)));
}

#[test]
fn a_flood_of_new_keys_levels_off_and_frees_no_key_at_its_limit() {
    let store = Fixture::new(1000);
    assert!(take(&store, 0, FailureMode::Local, START));
    let admitted = (1..=1_000_000).filter(|&key| take(&store, key, FailureMode::Local, START)).count();
    assert_eq!(admitted, 999 + SHARDS);
    assert_eq!(store.count_keys(), 1000 + SHARDS);
    sweep(&store, START + Micros::SECOND);
    assert!(!take(&store, 0, FailureMode::Local, START + Micros::SECOND));
}

#[test]
fn a_full_store_follows_the_failure_mode_for_new_keys_only() {
    for (mode, expected) in
        [(FailureMode::Local, [true, false]), (FailureMode::Allow, [true, true]), (FailureMode::Deny, [false, false])]
    {
        let store = Fixture::new(1);
        assert_eq!([(); 2].map(|()| take(&store, 0, mode, START)), [true, false]);
        assert_eq!([(); 2].map(|()| take(&store, 1, mode, START)), expected, "{mode:?}");
    }
}

#[test]
fn what_a_key_spent_while_the_store_was_full_still_counts_once_there_is_room() {
    let store = Fixture::new(2);
    assert!(take(&store, 0, FailureMode::Local, START) && take(&store, 1, FailureMode::Local, START));
    assert!(take(&store, 2, FailureMode::Local, START + Micros::from_secs(50)));
    sweep(&store, START + Micros::from_secs(70));
    assert_eq!(store.count_keys(), 1);
    assert!(!take(&store, 2, FailureMode::Local, START + Micros::from_secs(70)));
}

#[test]
fn sweeping_gives_back_all_that_expired_counters_held() {
    let store = Fixture::new(usize::MAX);
    for (second, key) in (0..20).flat_map(|second| (0..5000).map(move |key| (second, key))) {
        let charge = charge(key, Limit::SlidingWindow { rate: per_minute(100) }, FailureMode::Local);
        assert!(passes(&store, vec![charge], START + Micros::from_secs(second)));
    }
    assert!(store.count_keys() > 3 * 5000, "a list of entries weighs more than one key");
    sweep(&store, START + Micros::HOUR);
    assert_eq!(store.count_keys(), 0);
    assert!(store.store.shards.iter().all(|shard| shard.lock().counters.capacity() < 4));
}

#[test]
fn threads_that_share_counters_admit_exactly_the_limit() {
    let store = Fixture::new(usize::MAX);
    let window = |key, count| charge(key, Limit::FixedWindow { rate: per_minute(count) }, FailureMode::Local);
    let admitted: usize = std::thread::scope(|scope| {
        let callers = [[0, 1], [1, 0], [0, 1], [1, 0]].map(|order| {
            let both = order.map(|key| window(key, 10_000)).to_vec();
            let store = &store;
            scope.spawn(move || (0..5000).filter(|_| passes(store, both.clone(), START)).count())
        });
        callers.into_iter().map(|caller| caller.join().unwrap()).sum()
    });
    assert_eq!(admitted, 10_000);
}

#[test]
fn after_the_store_was_full_each_new_key_starts_with_its_own_usage() {
    let limits = [
        Limit::FixedWindow { rate: Rate { period: Period::MONTH, ..per_minute(5) } },
        Limit::Concurrency { max: 5.try_into().unwrap(), lease_timeout: Micros::HOUR },
    ];
    for limit in limits {
        let store = Fixture::new(5000);
        let count_admitted = |key, times, now| {
            (0..times)
                .filter(|_| passes(&store, vec![Charge { limit_id: 8, ..charge(key, limit, FailureMode::Local) }], now))
                .count()
        };
        assert!((100_000..105_000).all(|key| take(&store, key, FailureMode::Local, START)));
        assert_eq!(count_admitted(0, 2, START), 2);
        assert!((1..3000).map(|key| count_admitted(key, 5, START)).sum::<usize>() < 5 * SHARDS);

        let later = START + Micros::from_secs(70);
        sweep(&store, later);
        assert!((10_000..10_100).all(|key| count_admitted(key, 9, later) == 5), "{limit}");
        assert_eq!(count_admitted(0, 9, later), if limit.takes_slots() { 5 } else { 3 });
    }
}

#[test]
fn existing_windows_and_permit_lists_stop_growing_at_the_capacity() {
    let limits = [
        Limit::SlidingWindow { rate: per_minute(20) },
        Limit::Concurrency { max: 1000.try_into().unwrap(), lease_timeout: Micros::HOUR },
    ];
    for limit in limits {
        let store = Fixture::new(20_000);
        let mut admitted = 0;
        for (second, key) in (0..30).flat_map(|second| (0..20_000).map(move |key| (2 * second, key))) {
            let is_admitted =
                passes(&store, vec![charge(key, limit, FailureMode::Local)], START + Micros::from_secs(second));
            admitted += usize::from(is_admitted && key == 0);
        }
        assert!(store.count_keys() <= 22_500, "{limit}: {}", store.count_keys());
        assert!(limit.takes_slots() || admitted == 20);
    }
}

#[test]
fn a_flood_of_keys_exhausts_only_the_budget_of_its_own_policy() {
    let store = Fixture::with_policies(100_000, &[("a", "flooded"), ("a", "sibling"), ("b", "other")]);
    let run_key = |rule: usize, key: u128| {
        let limit = Limit::FixedWindow { rate: per_minute(1) };
        let charge = Charge { rule, ..charge(key + ((rule as u128) << 40), limit, FailureMode::Deny) };
        store.run_at(&mut [charge], build_moment(START))
    };
    assert_eq!((0..200_000).filter(|&key| run_key(0, key) == Room::Enough).count(), 64_000);
    assert!((0..10_000).all(|key| run_key(1, key) == Room::Enough));
    assert!((0..20_000).all(|key| run_key(2, key) == Room::Enough));
}

#[test]
fn setting_the_clock_moves_fixed_windows_and_no_other_limit() {
    let store = Fixture::new(100);
    let day = Rate { period: Period::of(Micros::DAY).unwrap(), ..per_minute(1) };
    let limits = [Limit::FixedWindow { rate: day }, Limit::TokenBucket { rate: day, burst: day.count }];
    let run_with_offset = |hours: i64| {
        let moment = Moment { utc_offset: hours * 3_600_000_000, ..build_moment(START + Micros::from_secs(12 * 3600)) };
        (0..SHARDS).for_each(|shard| store.store.sweep(shard, moment));
        [0, 1].map(|index| {
            let mut charges = [charge(index as u128, limits[index], FailureMode::Local)];
            store.run_at(&mut charges, moment);
            (charges[0].refuses(), charges[0].outcome.standing.reset.ceil_secs() / 3600)
        })
    };
    assert_eq!(run_with_offset(0), [(false, 12), (false, 24)]);
    assert_eq!(run_with_offset(-2), [(true, 14), (true, 24)]);
    assert_eq!(run_with_offset(30), [(false, 6), (true, 24)]);
}
