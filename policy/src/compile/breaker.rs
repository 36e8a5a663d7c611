//! A CircuitBreakerPolicy, which becomes a policy with one rule.

use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use weir_engine::breaker::{self, Breaker, DEFAULT_PATIENCE, Outliers, Pool, Purpose, SlowCalls, Switch};
use weir_engine::snapshot::{Attachment, Origin, Policy, Response, Rule, Scope, Target};
use weir_engine::time::Micros;

use super::{limit, matching, targets};
use crate::crd::{self, CircuitBreakerPolicySpec, EMPTY_POOL, HOSTS_ONLY, Kind};
use crate::problem::{Field, Problems};

const BODY: &str = r#"{"error":"The service is unavailable, please try again shortly"}"#;
/// In the order of their numbers, from 1.
const GRPC_CODES: &str = "CANCELLED UNKNOWN INVALID_ARGUMENT DEADLINE_EXCEEDED NOT_FOUND ALREADY_EXISTS \
    PERMISSION_DENIED RESOURCE_EXHAUSTED FAILED_PRECONDITION ABORTED OUT_OF_RANGE UNIMPLEMENTED INTERNAL UNAVAILABLE \
    DATA_LOSS UNAUTHENTICATED";
/// Those that a caller cannot bring about by what it asks for.
const SERVERS_FAULTS: [u8; 5] = [2, 4, 13, 14, 15];

pub(super) fn compile(
    origin: Origin,
    spec: &CircuitBreakerPolicySpec,
    field: &Field,
    problems: &mut Problems,
) -> Policy {
    let is_host = |target: &crd::TargetRef| matches!(target.kind, Kind::Service | Kind::ServiceEntry);
    if (spec.outlier_detection.is_some() || spec.connection_pool.is_some()) && !spec.target_refs.iter().all(is_host) {
        problems.add(&field.key("targetRefs"), HOSTS_ONLY);
    }
    let rule = Rule {
        name: breaker::RULE.into(),
        mode: spec.mode,
        matches: matching::clauses(spec.r#match.clone(), Scope::Global, &field.key("match"), problems),
        except: matching::clauses(spec.except.clone(), Scope::Global, &field.key("except"), problems),
        response: Response { status: Some(503), body: Some(BODY.into()), ..Response::default() },
        breaker: Some(settings(spec, field, problems).into()),
        ..Rule::default()
    };
    let attachment =
        Attachment::Targets(targets(&spec.target_refs, field, problems).into_iter().map(Target::in_callers).collect());
    Policy::new(origin, attachment, vec![rule])
}

/// A breaker that judges calls as any does by default, and never trips.
pub(super) fn meter() -> Breaker {
    let spec = CircuitBreakerPolicySpec { state: Switch::ForcedClosed, ..CircuitBreakerPolicySpec::default() };
    Breaker { purpose: Purpose::MeterResults, ..settings(&spec, &Field::named("spec"), &mut Problems::default()) }
}

fn count(number: Option<i64>) -> Option<u32> {
    number.map(|number| limit::count(number).get())
}

fn settings(spec: &CircuitBreakerPolicySpec, field: &Field, problems: &mut Problems) -> Breaker {
    let usual = (Micros::from_millis(1)..=Micros::DAY, "from 1ms to 1d");
    let mut time = |path: &str, text: Option<&String>, (range, in_words)| {
        let field = path.split('.').fold(field.clone(), |field, key| field.key(key));
        problems.check(&field, limit::duration(text?, range, in_words))
    };
    let trip = spec.trip.clone().filter(|trip| *trip != crd::Trip::default());
    let trip = trip.unwrap_or(crd::Trip { error_percent: Some(50), ..crd::Trip::default() });
    let (open, half_open) = (spec.open.clone().unwrap_or_default(), spec.half_open.clone().unwrap_or_default());
    let open_for = time("open.duration", open.duration.as_ref(), usual.clone()).unwrap_or(Micros::from_secs(30));
    let at_least_open = (open_for..=Micros::DAY, "from open.duration to 1d");
    let timeout = time("timeout", spec.timeout.as_ref(), usual.clone());
    let mut breaker = Breaker {
        window: time("window", spec.window.as_ref(), (Micros::SECOND..=Micros::HOUR, "from 1s to 1h"))
            .unwrap_or(Micros::from_secs(10)),
        minimum_calls: count(spec.minimum_calls).unwrap_or(20),
        error_percent: count(trip.error_percent),
        slow_calls: trip.slow_calls.and_then(|slow| {
            let longer_than = time("trip.slowCalls.longerThan", Some(&slow.longer_than), usual.clone())?;
            Some(SlowCalls { longer_than, percent: count(slow.percent).unwrap_or(50) })
        }),
        consecutive_errors: count(trip.consecutive_errors),
        error_count: count(trip.error_count),
        statuses: vec![(500, 599)],
        grpc_codes: SERVERS_FAULTS.into(),
        open_for,
        max_open_for: time("open.maxDuration", open.max_duration.as_ref(), at_least_open)
            .unwrap_or(open_for.max(Micros::from_secs(300))),
        probes: count(half_open.probes).unwrap_or(3),
        probe_timeout: time("halfOpen.timeout", half_open.timeout.as_ref(), usual.clone())
            .unwrap_or(DEFAULT_PATIENCE.max(timeout.unwrap_or_default())),
        ramp_up: time("rampUp", spec.ramp_up.as_ref(), (Micros::ZERO..=Micros::DAY, "at most 1d")).unwrap_or_default(),
        switch: spec.state,
        purpose: Purpose::Break,
        timeout,
        outliers: spec.outlier_detection.as_ref().map(|written| Outliers {
            consecutive_errors: count(written.consecutive_errors).unwrap_or(5),
            eject_for: time("outlierDetection.ejectFor", written.eject_for.as_ref(), usual.clone())
                .unwrap_or(Micros::from_secs(30)),
            max_ejected_percent: count(written.max_ejected_percent).unwrap_or(50),
        }),
        pool: spec.connection_pool.as_ref().map(|pool| Pool {
            connections: count(pool.max_connections),
            pending_requests: count(pool.max_pending_requests),
            requests: count(pool.max_requests),
        }),
    };
    if breaker.pool == Some(Pool { connections: None, pending_requests: None, requests: None }) {
        problems.add(&field.key("connectionPool"), EMPTY_POOL);
    }
    let (failures, field) = (spec.failures.clone().unwrap_or_default(), field.key("failures"));
    if let Some(written) = failures.statuses {
        breaker.statuses =
            problems.each(&field.key("statuses"), written, |it, field, all| all.check(field, statuses(it)));
    }
    if let Some(written) = failures.grpc_codes {
        breaker.grpc_codes =
            problems.each(&field.key("grpcCodes"), written, |it, field, all| all.check(field, code(it)));
    }
    breaker
}

fn text(written: IntOrString) -> String {
    match written {
        IntOrString::Int(number) => number.to_string(),
        IntOrString::String(text) => text,
    }
}

fn statuses(written: IntOrString) -> Result<(u16, u16), String> {
    let text = text(written);
    let (low, high) = text.split_once('-').unwrap_or((&text, &text));
    let end = |text: &str, digits| text.trim().to_ascii_lowercase().replace("xx", digits).parse::<u16>().ok();
    let range = end(low, "00").zip(end(high, "99")).filter(|&(low, high)| 200 <= low && low <= high && high <= 599);
    range.ok_or_else(|| format!("{text:?} is not a status from 200 to 599, or a range such as 500-504 or 5xx"))
}

pub(super) fn code(written: IntOrString) -> Result<u8, String> {
    let text = text(written);
    let plain = |name: &str| name.replace(['_', '-'], "").to_ascii_uppercase().replace("CANCELED", "CANCELLED");
    let found =
        (1..).zip(GRPC_CODES.split(' ')).find(|&(code, name)| text.parse() == Ok(code) || plain(name) == plain(&text));
    found.map(|(code, _)| code).ok_or_else(|| format!("{text:?} is not a gRPC error such as UNAVAILABLE or 14"))
}
