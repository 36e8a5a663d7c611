//! Holds the script to the engine's step, on real servers and a fake clock.
//!
//! After each batch, every outcome must be the engine's, and so must every stored counter.

use std::collections::HashMap;
use std::num::NonZeroU32;

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{RngSeed, TestRunner};
use redis::{Commands, Connection};
use weir_engine::counter::Entry;
use weir_engine::fairness::NamespaceId;
use weir_engine::limit::{MAX_WAIT, Moment};
use weir_engine::rate::{Period, Rate};
use weir_engine::snapshot::FailureMode;
use weir_engine::step::{Charge, Outcome};
use weir_tests::store::{Node, PROGRAMS};

use super::*;

/// Late in February 2100, which is no leap year. Keys expire by the real clock, and so never during a test.
const START: Micros = Micros(4_107_455_999_123_457);
const LIMITS: usize = 5;
static KEYS: LazyLock<Keys> = LazyLock::new(|| Keys::new("weir"));

/// The store and the engine, side by side.
struct Twins {
    store: Connection,
    source: Source,
    engine: HashMap<CounterId, Counter>,
    now: Micros,
    /// Charges that were spent, with their lease's tag.
    spent: Vec<(Charge, u32)>,
    tags: u32,
}

impl Twins {
    fn new(url: &str) -> Self {
        let mut store = redis::Client::open(url).unwrap().get_connection().unwrap();
        redis::cmd("FLUSHALL").exec(&mut store).unwrap();
        let source = Source::new(&include_str!("../step.lua").replace("call('TIME')", "{ARGV[2], ARGV[3]}"), false);
        redis::cmd("SCRIPT").arg("LOAD").arg(&source.text).exec(&mut store).unwrap();
        Self { store, source, engine: HashMap::new(), now: START, spent: Vec::new(), tags: 0 }
    }

    /// What the script returns after its time.
    fn send(&mut self, batch: &Batch, not_after: Micros) -> Vec<u8> {
        let mut command = batch.command(("EVALSHA", &self.source.hash), false, not_after);
        command.arg(self.now.0 / Micros::SECOND.0).arg(self.now.0 % Micros::SECOND.0);
        let bytes: Vec<u8> = command.query(&mut self.store).unwrap();
        let (now, rest) = reply::time(&bytes).unwrap();
        assert_eq!(now, self.now);
        rest.into()
    }

    /// Each check comes with its patience, and with its lease's tag if it is an undo.
    fn run(&mut self, checks: Vec<(Vec<Charge>, Micros, Option<u32>)>) {
        let (mut parts, mut expected) = (Vec::new(), Vec::new());
        for (mut charges, patience, tag) in checks {
            self.tags += 1;
            // In no order, as they are when drawn at random.
            let lease_tag = tag.unwrap_or(self.tags.wrapping_mul(0x9e37_79b9));
            step::gather(&mut charges);
            parts.push(Part::new(&charges, &(0..charges.len()).collect::<Vec<_>>(), patience, lease_tag));
            step::run(&mut self.engine, &mut charges, Moment { now: self.now, utc_offset: 0, patience, lease_tag });
            self.spent.extend(charges.iter().filter(|it| it.is_spent()).map(|it| (it.clone(), lease_tag)));
            expected.push(charges);
        }
        let batch = Batch::new(&KEYS, parts.iter());
        let reply = self.send(&batch, self.now);
        batch.replay(parts.iter_mut(), (self.now, &reply), false).unwrap();

        for (part, charges) in parts.iter().zip(&expected) {
            for (ran, charge) in part.charges.iter().zip(charges).filter(|(_, it)| it.action != Action::Undo) {
                assert_eq!(ran.outcome, charge.outcome, "{charge:?}");
            }
        }
        for charge in expected.iter().flatten() {
            assert_eq!(self.stored(charge), self.engine[&charge.counter], "{charge:?}");
        }
    }

    /// Also checks that the key lasts as long as it counts.
    fn stored(&mut self, charge: &Charge) -> Counter {
        let mut name = String::new();
        KEYS.push_name(charge, &mut name);
        let counter = if charge.limit.takes_slots() {
            let members: Vec<Vec<u8>> = self.store.zrange(&name, 1, -1).unwrap();
            let entry = |member: &Vec<u8>| {
                let until = f64::from_be_bytes(*member.first_chunk().unwrap()).to_string().parse().unwrap();
                Entry::new(Micros(until), 1, u32::from_be_bytes(*member[8..].first_chunk().unwrap()))
            };
            members.iter().map(entry).collect()
        } else {
            let value: Option<Vec<u8>> = self.store.get(&name).unwrap();
            value.map_or_default(|value| reply::counter(&value, charge.limit).unwrap())
        };
        let expiry: i64 = redis::cmd("PEXPIRETIME").arg(&name).query(&mut self.store).unwrap();
        assert!(expiry != -1 && (charge.limit.takes_slots() || (expiry == -2) == counter.is_empty()));
        assert!(counter.is_empty() || Micros::from_millis(expiry.try_into().unwrap()) >= counter.expires());
        counter
    }
}

/// A limit's kind and period, which an edit leaves alone, and the numbers that it changes.
#[derive(Clone, Copy, Debug)]
struct Written(u8, Period, Numbers);

#[derive(Clone, Copy, Debug)]
struct Numbers(NonZeroU32, NonZeroU32, Micros);

impl Written {
    fn limit(self) -> Limit {
        let Self(kind, period, Numbers(count, size, time)) = self;
        let rate = Rate { count, period };
        match kind {
            0 | 1 => [size, count]
                .map(|burst| Limit::TokenBucket { rate, burst })
                .into_iter()
                .find(|limit| limit.refills_in_time())
                .unwrap(),
            2 => Limit::FixedWindow { rate },
            3 => Limit::SlidingWindow { rate },
            4 => Limit::LeakyBucket { rate, max_wait: time },
            _ => Limit::Concurrency { max: (size.get() % 4 + 1).try_into().unwrap(), lease_timeout: time + Micros(1) },
        }
    }
}

/// Which limit and key, what to do, and a kind of cost with a share in thousandths.
#[derive(Clone, Copy, Debug)]
struct Use(usize, u8, Action, u8, u64);

impl Use {
    fn charge(self, limits: &[Written], descriptor: usize) -> Charge {
        let Self(index, key, action, kind, share) = self;
        let limit = limits[index].limit();
        let capacity = u64::from(limit.capacity());
        let cost = match kind {
            0..=9 => 1,
            10..=14 => capacity * share / 4000,
            15 | 16 => (capacity + share % 3).saturating_sub(1),
            17 => 0,
            18 => 1 << (share % 64),
            _ => u64::MAX,
        };
        let has_turns = matches!(limit, Limit::LeakyBucket { .. } | Limit::Concurrency { .. });
        Charge {
            counter: CounterId(((index as u128) << 8) | u128::from(key)),
            limit_id: 0,
            limit,
            action,
            units: limit.units(cost),
            namespace_id: NamespaceId::default(),
            policy_id: 0,
            is_estimate: share % 3 == 0 && cost <= capacity && !has_turns,
            // Two enforced rules and one in shadow.
            shadow: index >= 3,
            failure_mode: FailureMode::Local,
            rule: index.clamp(1, 3),
            descriptor,
            outcome: Outcome::default(),
        }
    }
}

#[derive(Clone, Debug)]
enum Event {
    Batch(Vec<(Vec<Use>, Micros)>),
    Undo(Index),
    Edit(usize, Numbers),
    /// So many thousandths of a limit's period, or of its interval.
    Jump {
        limit: usize,
        share: u64,
        of_interval: bool,
        is_back: bool,
    },
    /// To a microsecond before a counter's end, to its end, or to just after.
    JumpToEnd(Index, u64),
}

fn numbers() -> impl Strategy<Value = Numbers> {
    let count = || prop_oneof![4 => 1..8_u32, 2 => 1..2000_u32, 1 => 1..=u32::MAX, 1 => Just(u32::MAX)];
    let time = prop_oneof![0..2_000_000_u64, 0..=MAX_WAIT.0];
    (count(), count(), time)
        .prop_map(|(a, b, time)| Numbers(a.try_into().unwrap(), b.try_into().unwrap(), Micros(time)))
}

fn limits() -> impl Strategy<Value = Vec<Written>> {
    let lengths = [1000, 333_333, 1_000_000, 7_000_000, Micros::DAY.0, Micros::WEEK.0, 3650 * Micros::DAY.0];
    let mut periods: Vec<_> = lengths.into_iter().filter_map(|length| Period::of(Micros(length))).collect();
    periods.extend([1, 3, 7, 120].map(|months| Period::Months(months.try_into().unwrap())));
    prop::collection::vec((0..6_u8, select(periods), numbers()).prop_map(|(a, b, c)| Written(a, b, c)), LIMITS)
}

fn events() -> impl Strategy<Value = Vec<Event>> {
    let action = prop_oneof![10 => Just(Action::Take), 1 => Just(Action::Settle), 1 => Just(Action::Refund)];
    let one = (0..LIMITS, 0..2_u8, action, 0..20_u8, 0..1000_u64).prop_map(|(a, b, c, d, e)| Use(a, b, c, d, e));
    let check = (prop::collection::vec(one, 1..4), select(vec![Micros::MAX, Micros::SECOND, Micros::ZERO]));
    let jump = (0..LIMITS, prop_oneof![0..60_u64, 0..1500_u64], any::<bool>(), prop::bool::weighted(0.2));
    let event = prop_oneof![
        8 => prop::collection::vec(check, 1..5).prop_map(Event::Batch),
        2 => any::<Index>().prop_map(Event::Undo),
        2 => (0..LIMITS, numbers()).prop_map(|(index, numbers)| Event::Edit(index, numbers)),
        4 => jump.prop_map(|(limit, share, of_interval, is_back)| Event::Jump { limit, share, of_interval, is_back }),
        1 => (any::<Index>(), 0..3_u64).prop_map(|(index, offset)| Event::JumpToEnd(index, offset)),
    ];
    prop::collection::vec(event, 1..80)
}

fn play(twins: &mut Twins, mut limits: Vec<Written>, events: Vec<Event>) {
    for event in events {
        let recent = |index: Index| twins.spent.len() - 1 - index.index(twins.spent.len().min(6));
        match event {
            Event::Batch(checks) => {
                let charges = |uses: Vec<Use>| uses.iter().zip(0..).map(|(it, at)| it.charge(&limits, at)).collect();
                twins.run(checks.into_iter().map(|(uses, patience)| (charges(uses), patience, None)).collect());
            }
            Event::Undo(_) | Event::JumpToEnd(..) if twins.spent.is_empty() => {}
            Event::Undo(index) => {
                let (charge, tag) = twins.spent[recent(index)].clone();
                twins.run(vec![(vec![Charge { action: Action::Undo, ..charge }], Micros::ZERO, Some(tag))]);
            }
            Event::Edit(index, numbers) => limits[index].2 = numbers,
            Event::Jump { limit, share, of_interval, is_back } => {
                let Written(_, period, Numbers(count, ..)) = limits[limit];
                let length =
                    Micros(period.length().0 / if of_interval { count.get().into() } else { 1 } * share / 1000);
                twins.now = if is_back { twins.now - length } else { twins.now + length };
            }
            Event::JumpToEnd(index, offset) => {
                twins.now = twins.spent[recent(index)].0.outcome.spent_until.unwrap() + Micros(offset) - Micros(1);
            }
        }
        let fifty_years = Micros(50 * 365 * Micros::DAY.0);
        twins.now = twins.now.clamp(START - fifty_years, START + fifty_years);
    }
}

#[tokio::test]
async fn the_script_decides_and_stores_as_the_engine_does_at_every_step() {
    for (program, seed) in PROGRAMS.into_iter().zip(1..) {
        let node = Node::start_with(program, "").await.unwrap();
        let config = ProptestConfig { rng_seed: RngSeed::Fixed(seed), failure_persistence: None, ..Default::default() };
        let result = TestRunner::new(config).run(&(limits(), events()), |(limits, events)| {
            play(&mut Twins::new(&node.url()), limits, events);
            Ok(())
        });
        result.unwrap_or_else(|error| panic!("on {program}: {error}"));
    }
}

fn once_a(period: Period, kind: u8) -> Written {
    Written(kind, period, Numbers(NonZeroU32::MIN, NonZeroU32::MIN, Micros::SECOND))
}

#[tokio::test]
async fn every_month_of_a_century_ends_where_the_calendar_says() {
    let node = Node::start().await.unwrap();
    let mut twins = Twins::new(&node.url());
    let charge = Use(0, 0, Action::Take, 0, 0).charge(&[once_a(Period::MONTH, 2)], 0);
    twins.now = START - Micros(50 * 365 * Micros::DAY.0);
    for _ in 0..1200 {
        twins.run(vec![(vec![charge.clone()], Micros::ZERO, None); 2]);
        twins.now = twins.engine[&charge.counter].expires();
    }
    assert_eq!(twins.spent.len(), 1200);
}

#[tokio::test]
async fn a_check_with_more_counters_than_luas_stack_holds_is_still_one_step() {
    let node = Node::start().await.unwrap();
    let mut twins = Twins::new(&node.url());
    let charge = Use(0, 0, Action::Take, 0, 0).charge(&[once_a(Period::YEAR, 0)], 0);
    let charges: Vec<_> = (0..9000).map(|id| Charge { counter: CounterId(id), ..charge.clone() }).collect();
    twins.run(vec![(charges.clone(), Micros::ZERO, None)]);
    twins.run(vec![(charges[4500..].into(), Micros::ZERO, None)]);
    assert_eq!(twins.spent.len(), 9000);
}

#[tokio::test]
async fn a_call_that_comes_after_its_time_does_nothing() {
    let node = Node::start().await.unwrap();
    let mut twins = Twins::new(&node.url());
    let charge = Use(0, 0, Action::Take, 0, 0).charge(&[once_a(Period::YEAR, 0)], 0);
    let batch = Batch::new(&KEYS, [Part::new(std::slice::from_ref(&charge), &[0], Micros::ZERO, 0)].iter());
    assert_eq!(twins.send(&batch, START - Micros(1)), [] as [u8; 0]);
    assert!(twins.stored(&charge).is_empty());
}
