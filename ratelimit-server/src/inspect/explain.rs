//! Adds to the engine's findings what only a server knows: counters, breakers and levels.

use std::time::Instant;

use weir_engine::breaker::Switch;
use weir_engine::breaker::record::State;
use weir_engine::check::{Check, Named, Reset};
use weir_engine::degrade::{Relief, Trigger};
use weir_engine::explain::{Explanation, Finding, Question, Use, Verdict};
use weir_engine::limit::{Limit, Standing};
use weir_engine::rulebook::ActiveRule;
use weir_engine::serving::BreakerView;
use weir_engine::snapshot::Mode;
use weir_engine::step::{Action, Charge, Fault};
use weir_engine::time::Micros;

use crate::call::Caller;
use crate::degrade::{Plea, Served};
use crate::limiter::{Limiter, Loaded};

/// What the enforced limits and breakers make of a request.
#[derive(Default)]
struct Obstacles {
    is_open: bool,
    is_refused: bool,
    /// By a limit for which no wait would help.
    is_for_good: bool,
}

impl Limiter {
    /// `None` before the first snapshot.
    pub(super) async fn explain(&self, question: &Question) -> Option<Explanation> {
        let loaded = self.loaded()?;
        let (check, mut rules) = question.put(&loaded.snapshot, &loaded.book);
        let looks = self.look(&loaded, &check).await;
        let mut met = Obstacles::default();
        for finding in &mut rules {
            let Some(index) = finding.index else { continue };
            let (active, is_enforced) = (&loaded.book.rules()[index], finding.mode == Mode::Enforce);
            if let Some(view) = loaded.breakers.view(active.policy_id) {
                (finding.acts, finding.because) = breaker(&view);
                met.is_open |= finding.acts && is_enforced;
            } else if active.rule.relief().is_none() {
                let charges = check.charges.iter().filter(|it| it.rule == index);
                limits(finding, active, charges.clone(), &looks, check.named.as_deref().unwrap_or_default());
                met.is_refused |= finding.acts && is_enforced;
                met.is_for_good |= is_enforced && charges.clone().any(|it| lasting_refusal(it).is_some());
            }
        }
        let serving = match check.relieved {
            Some(relieved) => {
                let (caller, until) = (Caller::of(question.entries()), Instant::now());
                self.serving_rule(&loaded, &Plea { relieved: *relieved, caller, until, is_supposed: true }, &met).await
            }
            None => None,
        };
        let events = [(met.is_open, Trigger::BreakerOpen), (met.is_refused && !met.is_for_good, Trigger::RateLimited)];
        let events: Vec<_> = events.into_iter().filter_map(|(is_met, event)| is_met.then_some(event)).collect();
        for finding in &mut rules {
            let Some(active) = finding.index.map(|index| &loaded.book.rules()[index]) else { continue };
            let Some(relief) = active.rule.relief() else { continue };
            (finding.acts, finding.because) = fallback(relief, loaded.levels.of(active.policy_id), &events);
            if finding.acts && finding.mode == Mode::Enforce && serving != Some(active.id) {
                finding.acts = false;
                finding.because += ", but another rule goes first or none of its fallbacks can serve this request";
            }
        }
        let verdict = match serving {
            Some(_) => Verdict::Degraded,
            None if met.is_open || met.is_refused => Verdict::Refused,
            None => Verdict::Allowed,
        };
        Some(Explanation { verdict, store: self.store(), rules })
    }

    /// Where each of a check's counters stands, or would after a reset that is still waiting.
    async fn look(&self, loaded: &Loaded, check: &Check<'_>) -> Vec<Charge> {
        // A charge of nothing only looks.
        let look = |charge: &Charge| Charge { units: 0, action: Action::Take, shadow: true, ..charge.clone() };
        let claims = check.resets.iter().map(|reset| &reset.claim);
        let mut looks: Vec<_> = check.charges.iter().chain(claims).map(look).collect();
        self.run_alone(loaded, &mut looks).await;
        for Reset { claim, refunds } in &check.resets {
            if looks.iter().any(|look| look.counter == claim.counter && look.outcome.standing.remaining > 0) {
                for look in looks.iter_mut().filter(|look| refunds.iter().any(|it| it.counter == look.counter)) {
                    look.outcome.standing = Standing { remaining: look.limit.capacity(), reset: Micros::ZERO };
                }
            }
        }
        looks
    }

    /// The id of the rule whose fallback a check would end with.
    async fn serving_rule(&self, loaded: &Loaded, plea: &Plea, met: &Obstacles) -> Option<u64> {
        let mut served = self.choose_first(loaded, plea, met.is_open).await;
        let reaches_limits = match served {
            Some((_, Served::Reply { .. })) => false,
            Some((_, Served::Detour(..))) => true,
            _ => !met.is_open,
        };
        if reaches_limits && met.is_refused {
            served = self.choose(loaded, plea, false, (!met.is_for_good).then_some(Trigger::RateLimited)).await;
        }
        served.map(|(rule, _)| loaded.book.rules()[rule].id)
    }
}

fn breaker(view: &BreakerView) -> (bool, String) {
    let (refuses, state) = match (view.switch, view.state) {
        (Switch::ForcedOpen, _) => (true, "forced open"),
        (Switch::ForcedClosed, _) => (false, "forced closed"),
        (_, State::Open) => (true, "open"),
        (_, State::HalfOpen) => (true, "half open, so only probes pass"),
        (_, State::Closed) => (false, "closed"),
    };
    (refuses, format!("the breaker is {state}"))
}

fn fallback(relief: &Relief, level: u8, events: &[Trigger]) -> (bool, String) {
    let met = relief.events.iter().find(|event| events.contains(event)).map(|event| format!("{event:?}"));
    let met = relief.level_at_least.filter(|&least| level >= least).map(|_| format!("level {level}")).or(met);
    let awaited = relief.level_at_least.map(|least| format!("level {least} (it is {level})")).into_iter();
    let awaited: Vec<_> = awaited.chain(relief.events.iter().map(|event| format!("{event:?}"))).collect();
    match met {
        Some(cause) => (true, format!("{cause} calls for its fallback")),
        None => (false, format!("it waits for {}", awaited.join(" or "))),
    }
}

/// Why a charge is refused whatever its counter holds.
fn lasting_refusal(charge: &Charge) -> Option<&'static str> {
    match charge.action {
        Action::Refuse(Fault::Blocked) => Some("a switch blocks this key"),
        Action::Refuse(Fault::MissingKey) => Some("its key is missing, and onMissingKey is Deny"),
        Action::Refuse(Fault::AmbiguousKey) => Some("its key has too many values"),
        Action::Refuse(Fault::UnreadableCost) => Some("its cost is not a number"),
        Action::Refuse(Fault::WorkLimitExceeded) => Some("matching the request exceeds the work limit of a check"),
        Action::Refuse(_) => Some("it denies every call"),
        _ => (charge.least_units() > charge.limit.capacity().into()).then_some("it costs more than a limit holds"),
    }
}

fn limits<'a>(
    finding: &mut Finding,
    active: &ActiveRule,
    charges: impl Iterator<Item = &'a Charge>,
    looks: &[Charge],
    named: &[Named],
) {
    finding.because = if active.rule.limits.is_empty() { "it is unlimited" } else { "every limit has room" }.into();
    for charge in charges {
        let look = looks.iter().find(|look| look.counter == charge.counter && look.touches_counter());
        let standing = look.map(|look| look.outcome.standing);
        let needed = if let Limit::LeakyBucket { .. } = charge.limit { 1 } else { charge.least_units() };
        let is_full = standing.is_some_and(|standing| u64::from(standing.remaining) < needed);
        let refusal = lasting_refusal(charge).or(is_full.then_some("a limit has no room"));
        if refusal.is_none() && standing.is_none() && !finding.acts {
            finding.because = "the store cannot count it, so failureMode decides".into();
        }
        if let Some(refusal) = refusal {
            (finding.acts, finding.because) = (true, refusal.into());
        }
        let key = named.iter().find(|named| named.counters.contains(&charge.counter));
        finding.limits.extend(key.zip(standing).map(|(Named { key, .. }, standing)| Use {
            limit: charge.limit.to_string(),
            key: key.label(&active.rule),
            key_id: key.id(active.policy_id),
            used: charge.limit.capacity().saturating_sub(standing.remaining),
            remaining: standing.remaining,
            reset_micros: standing.reset,
        }));
    }
}
