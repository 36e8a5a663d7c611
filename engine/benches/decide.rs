//! What a decision costs, with no network and no locks: `cargo bench -p weir-engine`.
#![expect(clippy::unwrap_used, reason = "the inputs are constants")]

use std::collections::HashMap;
use std::hint::black_box;

use criterion::{BenchmarkId, Criterion, criterion_group, criterion_main};
use weir_engine::check::{Check, Descriptor};
use weir_engine::decision::Decision;
use weir_engine::digest::Secret;
use weir_engine::limit::{Limit, Moment};
use weir_engine::rate::{Period, Rate};
use weir_engine::rulebook::Rulebook;
use weir_engine::snapshot::{
    Attachment, Condition, Origin, Policy, Rule, Snapshot, Source, Target, TargetKind, TextTest,
};
use weir_engine::time::Micros;
use weir_engine::{step, wire};

const KEYS: usize = 100_000;

fn rate() -> Rate {
    Rate { count: 1000.try_into().unwrap(), period: Period::of(Micros::SECOND).unwrap() }
}

/// One rule for each test of the path, keyed by a header.
fn snapshot(tests: impl IntoIterator<Item = TextTest>, limit: Limit) -> Snapshot {
    let rule = |(index, test)| Rule {
        name: format!("r{index}"),
        matches: vec![vec![Condition::Text(Source::Path, test)]],
        key: vec![Source::Header("key".into())],
        limits: vec![limit],
        ..Rule::default()
    };
    let target = Target { kind: TargetKind::Service, name: "a".into(), section: None, is_in_callers: false };
    let origin = Origin { namespace: "shop".into(), ..Origin::default() };
    let policy =
        Policy::new(origin, Attachment::Targets(vec![target]), tests.into_iter().enumerate().map(rule).collect());
    Snapshot { policies: vec![policy.into()], ..Snapshot::default() }
}

fn prefixes(count: usize) -> impl Iterator<Item = TextTest> {
    (0..count).map(|index| TextTest::Prefix(format!("/api/{index}")))
}

fn decide(bencher: &mut criterion::Bencher, snapshot: &Snapshot, path: &str) {
    let book = Rulebook::new(snapshot, &Secret([7; 16]), None).unwrap();
    let keys: Vec<_> = (0..KEYS).map(|key| format!("sk-{key:024}")).collect();
    let mut keys = keys.iter().cycle();
    let mut counters = HashMap::with_hasher(foldhash::fast::RandomState::default());
    let mut moment = Moment { now: Micros::DAY, utc_offset: 0, patience: Micros::MAX, lease_tag: 0 };
    bencher.iter(|| {
        moment.now = moment.now + Micros(5);
        let entries = [("target", "shop/Service/a"), ("path", path), ("h:key", keys.next().unwrap())];
        let mut check = Check::new(&book, wire::CHECK_DOMAIN.as_bytes());
        check.add(Descriptor::of(&entries.map(|(key, value)| (key.as_bytes(), value.as_bytes()))));
        assert_eq!(check.charges.len(), 1);
        step::run(&mut counters, &mut check.charges, moment);
        black_box(Decision::of(&check.charges).verdict)
    });
}

fn benchmarks(criterion: &mut Criterion) {
    let (rate, window) = (rate(), Limit::FixedWindow { rate: rate() });
    for limit in [
        Limit::TokenBucket { rate, burst: rate.count },
        window,
        Limit::SlidingWindow { rate },
        Limit::LeakyBucket { rate, max_wait: Micros::SECOND },
        Limit::Concurrency { max: rate.count, lease_timeout: Micros::SECOND },
    ] {
        let id = BenchmarkId::new("limit", limit.kind());
        criterion.bench_with_input(id, &snapshot(prefixes(1), limit), |b, rules| decide(b, rules, "/api/0/items"));
    }
    for count in [10, 1000, 10_000] {
        let regexes = (0..count).map(|index| TextTest::Regex(format!("/api/{index}/[a-z]+")));
        for (kind, rules) in [("prefixes", snapshot(prefixes(count), window)), ("regexes", snapshot(regexes, window))] {
            criterion
                .bench_with_input(BenchmarkId::new(kind, count), &rules, |b, rules| decide(b, rules, "/api/7/items"));
        }
    }
    let rules = snapshot(prefixes(1000), window);
    criterion.bench_function("path to normalise", |b| decide(b, &rules, "//api/x/../%37;v=1/items?page=2"));
    criterion.bench_function("load 1000 rules", |b| b.iter(|| Rulebook::new(&rules, &Secret([7; 16]), None).is_ok()));
}

criterion_group!(benches, benchmarks);
criterion_main!(benches);
