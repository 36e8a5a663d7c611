//! The replay's breakers. Each call's result is the one in the log, and comes when the call ended there.

use std::collections::BTreeMap;

use hdrhistogram::Histogram;
use smallvec::SmallVec;
use weir_engine::breaker::outcome::Outcome;
use weir_engine::breaker::record::{Context, Credit, Event, Gate, Record, State};
use weir_engine::breaker::ticket::Ticket;
use weir_engine::breaker::{Breaker, Switch};
use weir_engine::rulebook::Rulebook;
use weir_engine::time::Micros;

use super::slowest::Slowest;
use crate::BreakerOutcome;
use crate::visit::Visit;

const MAX_TRANSITIONS: usize = 1000;
/// Percentage points above the worst window.
const ERROR_MARGIN: u64 = 10;

struct Replayed<'a> {
    settings: &'a Breaker,
    record: Record,
    credit: Credit,
    /// The same breaker, forced closed, so that it sees every call.
    meter: (Breaker, Record),
    waits: Option<Histogram<u64>>,
    slowest: Slowest,
    last_transition: Micros,
    outcome: BreakerOutcome,
}

struct Call {
    rule: usize,
    /// `None` if the replay refused it.
    ticket: Option<Ticket>,
    outcome: Outcome,
    wait: Option<Micros>,
}

/// Each breaker's rule, and its ticket unless it refuses.
pub(super) struct Passage {
    tickets: SmallVec<(usize, Option<Ticket>), 2>,
    pub is_refused: bool,
}

pub(super) struct Breakers<'a> {
    by_rule: Vec<Option<Box<Replayed<'a>>>>,
    /// By when they end, and then by when they began.
    under_way: BTreeMap<(Micros, u64), Call>,
    calls: u64,
}

fn context(breaker: &Breaker, now: Micros) -> Context<'_> {
    Context { breaker, now, is_partial: false, lag: Micros::ZERO }
}

impl<'a> Breakers<'a> {
    pub fn new(book: &'a Rulebook) -> Self {
        let by_rule = book.rules().iter().map(|active| {
            let settings = active.rule.breaker.as_deref()?;
            Some(Box::new(Replayed {
                settings,
                record: Record::default(),
                credit: Credit::default(),
                meter: (Breaker { switch: Switch::ForcedClosed, ..settings.clone() }, Record::default()),
                waits: Histogram::new(2).ok(),
                slowest: Slowest::new(),
                last_transition: Micros::ZERO,
                outcome: BreakerOutcome { policy: active.policy.origin.full_name(), ..BreakerOutcome::default() },
            }))
        });
        Self { by_rule: by_rule.collect(), under_way: BTreeMap::new(), calls: 0 }
    }

    fn end_calls(&mut self, now: Micros) {
        while let Some(call) = self.under_way.first_entry().filter(|call| call.key().0 <= now) {
            let ((at, _), call) = call.remove_entry();
            self.by_rule[call.rule].iter_mut().for_each(|breaker| breaker.report(&call, at));
        }
    }

    pub fn enter(&mut self, rules: &[usize], now: Micros) -> Passage {
        self.end_calls(now);
        let entered = rules.iter().filter_map(|&rule| Some((rule, self.by_rule[rule].as_mut()?.enter(now))));
        let tickets: SmallVec<_, 2> = entered.collect();
        Passage { is_refused: tickets.iter().any(|(_, ticket)| ticket.is_none()), tickets }
    }

    /// `wait` is how long the call is held, or `None` if it is refused.
    pub fn leave(&mut self, passage: Passage, visit: &Visit, wait: Option<Micros>, (now, offset): (Micros, Micros)) {
        for (rule, ticket) in passage.tickets {
            let Some(breaker) = &mut self.by_rule[rule] else { continue };
            let (began, context) = (now + wait.unwrap_or_default(), context(breaker.settings, now));
            let end = began + visit.duration;
            let outcome = visit.report.judge(breaker.settings, Ticket { issued: began, ..Ticket::default() }, end);
            breaker.count(visit, outcome, ticket.is_none(), offset);
            // Only a call that the log shows no answer to can look like a hang.
            let ticket = ticket.map(|ticket| Ticket { watched: (!outcome.is_answered).into(), ..ticket });
            match (ticket, wait) {
                (Some(ticket), Some(wait)) => breaker.record.apply(Event::Started(ticket, wait), context),
                (Some(ticket), None) if ticket.is_probe => {
                    breaker.record.apply(Event::Reported(ticket, Outcome::VOID, now), context);
                }
                _ => {}
            }
            self.calls += 1;
            self.under_way
                .insert((end, self.calls), Call { rule, ticket: wait.and(ticket), outcome, wait: visit.report.wait });
        }
    }

    pub fn finish(mut self, now: Micros) -> Vec<BreakerOutcome> {
        self.end_calls(now);
        let mut all: Vec<_> = self.by_rule.into_iter().flatten().map(|breaker| breaker.finish()).collect();
        all.sort_by_key(|breaker| std::cmp::Reverse((breaker.trips, breaker.calls)));
        all
    }
}

impl Replayed<'_> {
    fn enter(&mut self, now: Micros) -> Option<Ticket> {
        let (context, ticket) = (context(self.settings, now), Ticket { issued: now, weight: 1, ..Ticket::default() });
        self.record.advance(context);
        self.note_transitions();
        match self.record.gate(context) {
            Gate::Pass(share) => self.credit.admits(share).then_some(ticket),
            Gate::Probe => self.record.claim(context).map(|issued| Ticket { issued, is_probe: true, ..ticket }),
            Gate::Refuse { .. } => None,
        }
    }

    fn count(&mut self, visit: &Visit, outcome: Outcome, is_refused: bool, offset: Micros) {
        let has_failed = outcome.counts && outcome.failed;
        self.outcome.calls += 1;
        self.outcome.errors += u64::from(has_failed);
        self.outcome.refused += u64::from(is_refused);
        self.outcome.timeline.add(offset, has_failed);
        if let (Some(waits), Some(wait)) = (&mut self.waits, visit.report.wait) {
            _ = waits.record(wait.min(Micros::DAY).0);
        }
    }

    fn report(&mut self, &Call { ticket, outcome, wait, .. }: &Call, at: Micros) {
        if let Some(wait) = wait.filter(|_| outcome.counts) {
            self.slowest.add(self.settings, wait.min(Micros::DAY), at);
        }
        if let Some(ticket) = ticket {
            self.record.apply(Event::Reported(ticket, outcome, at), context(self.settings, at));
            self.note_transitions();
        }
        let ((settings, meter), ticket) = (&mut self.meter, Ticket { issued: at, weight: 1, ..Ticket::default() });
        meter.apply(Event::Reported(ticket, outcome, at), context(settings, at));
        let tally = meter.tally(settings, at);
        if tally.calls >= u64::from(settings.minimum_calls).max(1) {
            self.outcome.peak_error_percent = self.outcome.peak_error_percent.max(tally.errors * 100 / tally.calls);
        }
    }

    fn note_transitions(&mut self) {
        let known = std::mem::replace(&mut self.last_transition, self.record.since());
        for transition in self.record.transitions().filter(|transition| transition.at > known) {
            let was_closed = self.outcome.transitions.last().is_none_or(|last| last.to == State::Closed);
            self.outcome.trips += u64::from(was_closed && transition.to == State::Open);
            if self.outcome.transitions.len() == MAX_TRANSITIONS {
                self.outcome.transitions.pop();
            }
            self.outcome.transitions.push(transition);
        }
    }

    fn finish(self) -> BreakerOutcome {
        let waits = self.waits.filter(|waits| !waits.is_empty());
        let p99 = Micros(waits.as_ref().map_or(0, |waits| waits.value_at_quantile(0.99)) / 1000 * 1000);
        let slow = Micros(p99.0 * 2).max(self.slowest.wait);
        let suggested = match self.outcome.peak_error_percent + ERROR_MARGIN {
            percent @ ..=100 if waits.is_none() => format!("errorPercent: {percent}"),
            percent @ ..=100 => format!("errorPercent: {percent}, slowCalls: {{longerThan: {slow}, percent: 50}}"),
            _ => "none, since the log holds an outage; use one of a healthy day".into(),
        };
        BreakerOutcome { p99_micros: p99, suggested, ..self.outcome }
    }
}
