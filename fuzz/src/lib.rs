//! For each parser that Weir has of its own: a function that panics if any bytes break it, and inputs to start from.
#![expect(clippy::unwrap_used, reason = "a panic is how a target reports")]

use std::io::{Cursor, Write};
use std::sync::{Arc, LazyLock};

use flate2::write::GzEncoder;
use prost::Message;
use regex::Regex;
use tokio::runtime::{Builder, Runtime};
use weir_engine::bill::Bill;
use weir_engine::breaker::ticket::Ticket;
use weir_engine::check::{Check, Descriptor};
use weir_engine::digest::Secret;
use weir_engine::lease::Lease;
use weir_engine::receipt::Receipt;
use weir_engine::request::path;
use weir_engine::rulebook::Rulebook;
use weir_engine::snapshot::{Origin, PolicyKind, Snapshot};
use weir_engine::time::Micros;
use weir_engine::wire::{CHECK_DOMAIN, REPORT_DOMAIN};
use weir_policy::files::PolicyFiles;
use weir_policy::{compile, switches, units};
use weir_server::proto::rate_limit_descriptor::Entry;
use weir_server::proto::rate_limit_service_server::RateLimitService;
use weir_server::proto::{RateLimitDescriptor, RateLimitRequest, RateLimitResponse};
use weir_server::{Limiter, MemoryBudget};

pub struct Target {
    pub name: &'static str,
    pub run: fn(&[u8]),
    pub seeds: fn() -> Vec<Vec<u8>>,
}

pub const TARGETS: [Target; 9] = [
    Target { name: "rates", run: rate, seeds: || texts(&["10/s", "500 / 1h30m", "4294967295/10years", "1/1.5ms"]) },
    Target { name: "durations", run: duration, seeds: || texts(&["250ms", "1h 30 min", "0", "999999999.999999w"]) },
    Target { name: "paths", run: paths, seeds: || texts(&["/a/../%62;x=1//c/.?q=/../d#e", "\\..%2f%zz"]) },
    Target { name: "leases", run: leases, seeds: || ["lease", "tickets", "bills"].map(issued).into() },
    Target { name: "checks", run: |text| drop(call(CHECK_DOMAIN, text)), seeds: || texts(&[CHECK]) },
    Target { name: "reports", run: |text| drop(call(REPORT_DOMAIN, text)), seeds: reports },
    Target { name: "logs", run: log, seeds: || include_str!("seeds.log").lines().map(Vec::from).collect() },
    Target { name: "snapshots", run: snapshot, seeds: snapshots },
    Target { name: "policies", run: policy, seeds: || include_str!("seeds.jsonl").lines().map(Vec::from).collect() },
];

const CHECK: &str = "target shop/Service/a\ntarget shop/Service/a>callers\npath /a/b?user=x%20y\nmethod GET\nhost A.b:80\n\
                     h1:key a\nh:key a, b\nh:cookie s=\"1\"; s=2\nh:rows 1e3\nremote_address ::ffff:10.0.0.1\n\
                     deadline 5S\ncontent-length 70\ncaller x y";

static POLICIES: LazyLock<Snapshot> = LazyLock::new(|| {
    let mut files = PolicyFiles::new(concat!(env!("CARGO_MANIFEST_DIR"), "/src/policies.yaml"));
    assert_eq!(files.load(), []);
    files.snapshot().clone()
});

static LIMITER: LazyLock<Arc<Limiter>> = LazyLock::new(|| {
    let limiter = Limiter::new(
        MemoryBudget::new(1 << 30, 100_000),
        None,
        None,
        &mut prometheus_client::registry::Registry::default(),
    )
    .unwrap();
    limiter.load(&POLICIES, Secret([0; 16]), Micros::ZERO).unwrap();
    limiter.into()
});

static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Builder::new_current_thread().enable_time().build().unwrap());

fn texts(all: &[&str]) -> Vec<Vec<u8>> {
    all.iter().copied().map(Vec::from).collect()
}

fn rate(bytes: &[u8]) {
    static PATTERN: LazyLock<Regex> = LazyLock::new(|| Regex::new(units::RATE_PATTERN).unwrap());
    let text = String::from_utf8_lossy(bytes);
    if let Ok(rate) = units::rate(&text) {
        assert!(PATTERN.is_match(&text), "kubectl would refuse {text:?}");
        let again = units::rate(&rate.to_string()).unwrap();
        assert!(again.count == rate.count && (again.period.length() - rate.period.length()).0 < 1000);
        assert!(rate.period.window_end(Micros::DAY) > Micros::DAY);
    }
}

fn duration(bytes: &[u8]) {
    static PATTERN: LazyLock<Regex> = LazyLock::new(|| Regex::new(units::DURATION_PATTERN).unwrap());
    let text = String::from_utf8_lossy(bytes);
    assert!(units::duration(&text).is_err() || PATTERN.is_match(&text), "kubectl would refuse {text:?}");
}

fn paths(bytes: &[u8]) {
    let tidy = path::normalize(bytes);
    let mut segments = path::without_final_slash(&tidy).split(|&byte| byte == b'/');
    assert!(tidy.starts_with(b"/") && tidy.len() <= bytes.len() + 1 && segments.next() == Some(b""));
    assert!(segments.all(|it| !matches!(it, b"" | b"." | b"..") && !it.contains(&b';') && !it.contains(&b'\\')));
}

fn leases(bytes: &[u8]) {
    assert!(Lease::decode(bytes).ok().is_none_or(|it| Lease::decode(it.encode().as_bytes()) == Ok(it)));
    assert!(Ticket::decode(bytes).ok().is_none_or(|it| Ticket::decode(it.encode().as_bytes()) == Ok(it)));
    assert!(Bill::decode(bytes).ok().is_none_or(|it| Bill::decode(it.encode().as_bytes()) == Ok(it)));
}

fn pairs(text: &[u8]) -> impl Iterator<Item = (&[u8], &[u8])> {
    text.split(|&byte| byte == b'\n').filter_map(|line| {
        let space = line.iter().position(|&byte| byte == b' ')?;
        Some((&line[..space], &line[space + 1..]))
    })
}

/// Each line is a descriptor: a key, a space, and a value that is its hits too if it is a number.
fn call(domain: &str, text: &[u8]) -> Option<RateLimitResponse> {
    let descriptors = pairs(text).map(|(key, value)| RateLimitDescriptor {
        entries: vec![Entry { key: key.to_vec().into(), value: value.to_vec().into() }],
        hits_addend: String::from_utf8_lossy(value).parse().ok(),
        ..RateLimitDescriptor::default()
    });
    let call =
        RateLimitRequest { domain: domain.to_owned().into(), descriptors: descriptors.collect(), hits_addend: 0 };
    let reply = RUNTIME.block_on(LIMITER.should_rate_limit(tonic::Request::new(call))).ok()?.into_inner();
    prost_types::Struct::decode(reply.dynamic_metadata.clone()).unwrap();
    Some(reply)
}

/// A field of a real answer's metadata.
fn issued(field: &str) -> Vec<u8> {
    let metadata = prost_types::Struct::decode(call(CHECK_DOMAIN, CHECK.as_bytes()).unwrap().dynamic_metadata).unwrap();
    match metadata.fields.get(field).and_then(|value| value.kind.clone()) {
        Some(prost_types::value::Kind::StringValue(text)) => text.into(),
        _ => Vec::new(),
    }
}

fn reports() -> Vec<Vec<u8>> {
    let rest = b"status 503\nflags 4\ngrpc-code 14\nupload 1\nwait 900\nsize 70\nusage 5 9 14 3\ncosts eC1jb3N0PTEy";
    let named = ["lease", "tickets", "bills"].map(|field| [field.as_bytes(), b" ", &issued(field), b"\n"].concat());
    vec![[&named.concat(), &rest[..]].concat()]
}

fn log(bytes: &[u8]) {
    let input: Box<dyn std::io::BufRead> = Box::new(Cursor::new([bytes, b"\n", bytes].concat()));
    let outcome =
        weir_simulate::run(&POLICIES, &weir_simulate::Settings::default(), vec![(String::new(), input)]).unwrap();
    assert_eq!(outcome.lines, outcome.requests + outcome.unreadable.iter().map(|it| it.lines).sum::<u64>());
    assert!(!weir_simulate::html::page(&outcome).contains("<script"));
}

fn snapshots() -> Vec<Vec<u8>> {
    let each = POLICIES.policies.iter().map(|policy| serde_json::json!({"version": 1, "policies": [policy]}));
    each.map(|snapshot| snapshot.to_string().into()).collect()
}

fn snapshot(json: &[u8]) {
    let mut gzip = GzEncoder::new(Vec::new(), flate2::Compression::none());
    gzip.write_all(json).unwrap();
    for snapshot in [Snapshot::decode(json), Snapshot::decode(&gzip.finish().unwrap())].into_iter().flatten() {
        serve(&snapshot);
    }
}

/// Whatever is accepted is stored whole, and can decide.
fn serve(snapshot: &Snapshot) {
    assert_eq!(Snapshot::decode(&snapshot.encode()).unwrap(), Snapshot { unsupported: Vec::new(), ..snapshot.clone() });
    let Ok(book) = Rulebook::new(&snapshot.at(Micros::DAY), &Secret([0; 16]), None) else { return };
    let (mut check, mut counters) = (Check::new(&book, CHECK_DOMAIN.as_bytes()), std::collections::HashMap::new());
    check.add(Descriptor::of(&pairs(CHECK.as_bytes()).collect::<Vec<_>>()));
    let moment = weir_engine::limit::Moment { now: Micros::WEEK, utc_offset: 0, patience: Micros::MAX, lease_tag: 0 };
    (0..2).for_each(|_| weir_engine::step::run(&mut counters, &mut check.charges, moment));
}

/// A spec of any kind, or a switch's annotation.
fn policy(json: &[u8]) {
    let Ok(spec) = serde_json::from_slice::<serde_json::Value>(json) else { return };
    let written = serde_json::from_value::<switches::Written>(spec.clone());
    for kind in PolicyKind::ALL {
        let origin = Origin { kind, namespace: "shop".into(), ..Origin::default() };
        if let Ok(policy) = compile::compile(origin, spec.clone(), &compile::Bodies::new()) {
            serve(&Snapshot { policies: vec![policy.into()], ..Snapshot::default() });
        }
        _ = written.as_ref().map(|written| written.compile(&POLICIES.policies[kind as usize]));
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::seq::IndexedRandom;
    use rand::{RngExt, SeedableRng};

    use super::TARGETS;

    #[test]
    fn no_small_change_to_a_good_input_breaks_a_parser() {
        let odd = ["", "0", "-1", "99999999999999999999", "\"", " ", "/", "%", "\n", "\u{0}", "é", "{", "null", "."];
        let mut random = StdRng::seed_from_u64(1);
        for target in TARGETS {
            let seeds = (target.seeds)();
            assert!(seeds.iter().all(|seed| !seed.is_empty()), "{}", target.name);
            for _ in 0..1500 {
                let mut input = seeds.choose(&mut random).unwrap().clone();
                for _ in 0..random.random_range(0..4) {
                    let start = random.random_range(0..=input.len());
                    let end = input.len().min(start + random.random_range(0..4));
                    let text = odd.choose(&mut random).unwrap().as_bytes().to_vec();
                    input.splice(start..end, if random.random() { text } else { vec![random.random()] });
                }
                (target.run)(&input);
            }
        }
    }
}
