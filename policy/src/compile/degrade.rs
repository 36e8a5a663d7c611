//! A DegradePolicy. Its `protect` and each thing that it measures become rules too.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use weir_engine::breaker::{Purpose, SlowCalls};
use weir_engine::degrade::{Detour, Escalation, Fallback, Levels, Relief, Role, Signal, Threshold, Trigger};
use weir_engine::fairness::format_bytes;
use weir_engine::snapshot::{Attachment, Origin, Policy, Response, Rule, Scope, Target, TargetKind};
use weir_engine::time::Micros;

use super::{breaker, limit, matching, one_of, response, target, targets};
use crate::crd::{self, BODY_LABEL, DegradePolicySpec};
use crate::problem::{Field, Problems};
use crate::time::micros;
use crate::units;

/// The data of the ConfigMaps that fallbacks may read, by namespace and name.
pub type Bodies = BTreeMap<(String, String), BTreeMap<String, Arc<str>>>;

const MAX_BODY_BYTES: usize = 256 << 10;
/// The sum over all of a policy's `bodyFrom` fields. Each is stored separately, even if they name the same key.
const MAX_TOTAL_BODY_BYTES: usize = 16 << 20;
/// Short, so that a spike shows at once, and long enough to even out bursts.
const RATE_WINDOW: Micros = Micros::from_secs(2);

struct Draft<'a> {
    origin: &'a Origin,
    bodies: &'a Bodies,
    /// The policy's own come first.
    targets: Vec<Target>,
    own: Vec<usize>,
    rules: Vec<Rule>,
    body_bytes: usize,
}

pub(super) fn compile(
    origin: Origin,
    spec: DegradePolicySpec,
    bodies: &Bodies,
    field: &Field,
    problems: &mut Problems,
) -> Policy {
    let targets: Vec<_> = targets(&spec.target_refs, field, problems).into_iter().map(Target::in_callers).collect();
    let mut draft =
        Draft { origin: &origin, bodies, own: (0..targets.len()).collect(), targets, rules: Vec::new(), body_bytes: 0 };
    let mut names = HashSet::new();
    problems.each(&field.key("rules"), spec.rules.into_iter().flatten(), |rule, field, problems| {
        if !names.insert(rule.name.clone()) {
            problems.add(&field.key("name"), format!("an earlier rule is also named {:?}", rule.name));
        }
        draft.add_rule(crd::DegradeRule { mode: rule.mode.or(Some(spec.mode)), ..rule }, field, problems)
    });
    if draft.body_bytes > MAX_TOTAL_BODY_BYTES {
        let (used, max) = (format_bytes(draft.body_bytes), format_bytes(MAX_TOTAL_BODY_BYTES));
        problems.add(
            &field.key("rules"),
            format!("the bodies that bodyFrom names add up to {used}, and the maximum is {max}"),
        );
    }
    let matches = matching::clauses(spec.protect, Scope::Global, &field.key("protect"), problems);
    if !matches.is_empty() {
        // Another policy may have a fallback in the Services' own sidecars.
        let on = Some([draft.own.clone(), draft.inbound()].concat());
        draft.rules.push(Rule {
            name: "(protect)".into(),
            matches,
            on,
            degrade: Some(Role::Protect),
            ..Rule::default()
        });
    }
    let escalations =
        problems.each(&field.key("escalate"), spec.escalate.into_iter().flatten(), |item, field, problems| {
            draft.escalation(&item, field, problems)
        });
    let recover_after = spec.recover_after.and_then(|text| {
        problems
            .check(&field.key("recoverAfter"), limit::duration(&text, Micros::SECOND..=Micros::DAY, "from 1s to 1d"))
    });
    let levels = Levels {
        manual: spec.level.map_or(0, level),
        until: spec.until.map(|time| micros(time.0)),
        escalations,
        recover_after: recover_after.unwrap_or(Micros::MINUTE),
    };
    let (attachment, rules) = (Attachment::Targets(draft.targets), draft.rules);
    Policy { levels: Some(levels), ..Policy::new(origin, attachment, rules) }
}

/// The schema holds it to its range.
fn level(number: i64) -> u8 {
    number.try_into().unwrap_or_default()
}

impl Draft<'_> {
    fn index_of(&mut self, target: Target) -> usize {
        self.targets.iter().position(|known| *known == target).unwrap_or_else(|| {
            self.targets.push(target);
            self.targets.len() - 1
        })
    }

    /// The policy's Services as their own sidecars see them, which is where their limits are decided.
    fn inbound(&mut self) -> Vec<usize> {
        let services = self.targets[..self.own.len()].iter().filter(|it| it.kind == TargetKind::Service);
        let services: Vec<_> = services.map(|it| Target { is_in_callers: false, ..it.clone() }).collect();
        services.into_iter().map(|it| self.index_of(it)).collect()
    }

    fn add_rule(&mut self, rule: crd::DegradeRule, field: &Field, problems: &mut Problems) -> Option<()> {
        let (level_at_least, events) = (rule.when.level_at_least.map(level), rule.when.events.unwrap_or_default());
        let fallbacks = problems.each(&field.key("fallback"), rule.fallback, |item, field, problems| {
            let (fallback, field) = self.fallback(item, field, problems)?;
            match fallback {
                Fallback::Reroute { .. } if events.contains(&Trigger::UpstreamError) => {
                    problems.check(&field, Err(crd::LATE_REROUTE))
                }
                Fallback::Signal if !events.is_empty() => problems.check(&field, Err(crd::LATE_SIGNAL)),
                _ => Some(fallback),
            }
        });
        let relief = Relief { level_at_least, events, fallbacks };
        let rule = Rule {
            name: rule.name,
            mode: rule.mode.unwrap_or_default(),
            matches: matching::clauses(rule.r#match, Scope::Global, &field.key("match"), problems),
            except: matching::clauses(rule.except, Scope::Global, &field.key("except"), problems),
            ..Rule::default()
        };
        self.rules.push(Rule {
            on: Some(self.own.clone()),
            degrade: Some(Role::Relieve(relief.clone())),
            ..rule.clone()
        });
        if relief.events.contains(&Trigger::RateLimited) {
            let (on, relief) =
                (self.inbound(), Relief { level_at_least: None, events: vec![Trigger::RateLimited], ..relief.clone() });
            self.rules.extend((!on.is_empty()).then_some(Rule {
                on: Some(on),
                degrade: Some(Role::Relieve(relief)),
                ..rule
            }));
        }
        let is_triggered = level_at_least.is_some() || !relief.events.is_empty();
        problems.check(&field.key("when"), is_triggered.then_some(()).ok_or(crd::NO_TRIGGER))
    }

    fn fallback(&mut self, item: crd::Fallback, field: &Field, problems: &mut Problems) -> Option<(Fallback, Field)> {
        let stale = item.stale.map(|stale| {
            let age = limit::duration(
                stale.max_age.as_deref().unwrap_or("10m"),
                Micros::SECOND..=Micros::DAY,
                "from 1s to 1d",
            );
            problems.check(&field.key("stale").key("maxAge"), age).map(|max_age| Fallback::Stale { max_age })
        });
        let reroute = item.reroute.map(|crd::Reroute { service, port, model }| {
            // As it must stand between the quotes of a JSON string.
            let model = model.map(|name| name.replace('\\', "\\\\").replace('"', "\\\""));
            Some(Fallback::Reroute { to: Detour { namespace: self.origin.namespace.clone(), service, port }, model })
        });
        let respond = item.respond.map(|it| self.respond(it, &field.key("respond"), problems));
        let choices = [stale, respond, reroute, item.signal.map(|_| Some(Fallback::Signal))];
        let (fallback, field) = one_of(crd::FALLBACKS, choices, field, problems)?;
        Some((fallback?, field))
    }

    fn respond(&mut self, written: crd::Respond, field: &Field, problems: &mut Problems) -> Option<Fallback> {
        let body = match (written.body, written.body_from) {
            (Some(_), Some(_)) => problems.check(field, Err("set body or bodyFrom, not both"))?,
            (None, Some(from)) => {
                let body = problems.check(&field.key("bodyFrom"), self.body(&from))?;
                self.body_bytes += body.len();
                Some((self.body_bytes <= MAX_TOTAL_BODY_BYTES).then_some(body)?)
            }
            (body, None) => body.map(Arc::from),
        };
        let status = written.status.unwrap_or(503);
        if [204, 205, 304].contains(&status) && body.is_some() {
            problems.add(&field.key("status"), format!("a {status} cannot have a body"));
        }
        let crd::Respond { content_type, headers, grpc_code, .. } = written;
        let response = crd::Response { status: None, body: None, content_type, headers, rule_header: None };
        let response =
            Response { status: status.try_into().ok(), ..response::compile(response, body, "", field, problems) };
        let grpc_code = grpc_code.and_then(|code| problems.check(&field.key("grpcCode"), breaker::code(code)));
        Some(Fallback::Respond { response, grpc_code })
    }

    fn body(&self, crd::BodyFrom { config_map, key }: &crd::BodyFrom) -> Result<Arc<str>, String> {
        let data = self.bodies.get(&(self.origin.namespace.clone(), config_map.clone()));
        let data = data.ok_or_else(|| {
            format!("there is no ConfigMap {config_map} with the label {BODY_LABEL} in this namespace")
        })?;
        match data.get(key) {
            Some(body) if body.len() <= MAX_BODY_BYTES => Ok(Arc::clone(body)),
            Some(_) => Err(format!("{key:?} in ConfigMap {config_map} is over 256 KiB")),
            None => Err(format!("ConfigMap {config_map} has no {key:?} in its data")),
        }
    }

    fn escalation(&mut self, item: &crd::Escalate, field: &Field, problems: &mut Problems) -> Option<Escalation> {
        let percent = item.error_percent_above.map(|percent| percent.to_string());
        let written = [&item.request_rate_above, &item.p99_latency_above, &percent, &item.breaker_open];
        let choices = std::array::from_fn(|index| written[index].as_ref().map(|text| (crd::SIGNALS[index], text)));
        let ((name, text), signal_field) = one_of(crd::SIGNALS, choices, field, problems)?;
        let (level, mut cause) = (level(item.level), format!("{name} {text}"));
        let mut meter = breaker::meter();
        let threshold = match name {
            "breakerOpen" if item.watch.is_some() => {
                return problems.check(&field.key("watch"), Err("breakerOpen takes no watch"));
            }
            "breakerOpen" => return Some(Escalation { level, signal: Signal::BreakerOpen(text.clone()), cause }),
            "requestRateAbove" => {
                let rate = problems.check(&signal_field, units::rate(text))?;
                (meter.purpose, meter.window) = (Purpose::MeterCalls, rate.period.length().max(RATE_WINDOW));
                let calls =
                    u128::from(meter.window.0) * u128::from(rate.count.get()) / u128::from(rate.period.length().0);
                Threshold::Calls(calls.try_into().unwrap_or(u64::MAX))
            }
            "p99LatencyAbove" => {
                let time = limit::duration(text, Micros::from_millis(1)..=Micros::HOUR, "from 1ms to 1h");
                meter.slow_calls = Some(SlowCalls { longer_than: problems.check(&signal_field, time)?, percent: 100 });
                Threshold::P99
            }
            _ => Threshold::ErrorPercent(text.parse().ok()?),
        };
        let mut on = self.own.clone();
        if let Some(watch) = &item.watch {
            let watched = problems.check(&field.key("watch").key("group"), target(watch))?;
            cause = format!("{cause} on {watched}");
            on = vec![self.index_of(watched.in_callers())];
        }
        let name = format!("({cause})");
        if self.rules.iter().all(|rule| rule.name != name) {
            self.rules.push(Rule { name: name.clone(), on: Some(on), breaker: Some(meter.into()), ..Rule::default() });
        }
        Some(Escalation { level, signal: Signal::Meter(name, threshold), cause })
    }
}
