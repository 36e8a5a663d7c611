//! A breaker's whole state, and how it moves. In Redis it is a stored format.

use std::collections::VecDeque;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::outcome::Outcome;
use super::streak::Streak;
use super::ticket::Ticket;
pub use super::window::Tally;
use super::window::Window;
use super::{Breaker, Switch};
use crate::time::Micros;

const TRANSITIONS_KEPT: usize = 6;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    phase: Phase,
    /// The latest last. Nothing that began before that one moves the breaker.
    transitions: VecDeque<Transition>,
    /// Rounds of probes that have failed since the upstream was last well.
    failed_rounds: u32,
    /// When the latest bad result came.
    last_bad: Micros,
    /// The window as it was at the last trip.
    at_trip: Tally,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
enum Phase {
    Closed {
        window: Window,
        /// Errors since the last success, by when they were reported.
        errors: Streak,
        /// Calls that began after the latest one that has been answered. So neither a lost report nor a long call beside
        /// short ones looks like a hang. Only an upstream that answers nothing at all does.
        silence: Streak,
        /// Those of them whose callers are known to have left. A partial record goes by these, and no other has any.
        #[serde(skip)]
        given_up: Streak,
    },
    Open {
        until: Micros,
    },
    HalfOpen {
        probes: Vec<Probe>,
        last_issued: Micros,
    },
}

impl Default for Phase {
    fn default() -> Self {
        let (window, errors, silence, given_up) = Default::default();
        Self::Closed { window, errors, silence, given_up }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Probe {
    issued: Micros,
    deadline: Micros,
    /// Its answer has begun well. If that is a long stream, it passes at its deadline.
    has_begun: bool,
    has_passed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub enum State {
    Closed,
    HalfOpen,
    Open,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Transition {
    pub to: State,
    pub at: Micros,
    pub cause: Cause,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Cause {
    ErrorPercent,
    SlowCalls,
    ConsecutiveErrors,
    ErrorCount,
    NoAnswer,
    ProbeFailed,
    ProbeTimedOut,
    OpenTimeOver,
    ProbesPassed,
    Forced,
}

#[derive(Clone, Copy, Debug)]
pub enum Event {
    /// A call goes on to the upstream after this wait in a leaky bucket.
    Started(Ticket, Micros),
    /// With when the report came.
    Reported(Ticket, Outcome, Micros),
}

/// What a record is moved under.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub breaker: &'a Breaker,
    pub now: Micros,
    /// This is one replica's own record, and reports are spread over several. So a report that does not come says
    /// nothing of the upstream.
    pub is_partial: bool,
    /// How long other replicas may take to add their news. Errors are in a row only once none can have a success to add.
    pub lag: Micros,
}

/// What a call gets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gate {
    /// So many thousandths of calls pass: fewer than all during a ramp.
    Pass(u64),
    /// It passes if it can claim a probe.
    Probe,
    Refuse {
        retry_after: Micros,
    },
}

/// Spreads the calls that pass during a ramp evenly. It is in thousandths of a call.
#[derive(Default)]
pub struct Credit(u64);

impl Credit {
    /// `share` is from [`Gate::Pass`].
    pub fn admits(&mut self, share: u64) -> bool {
        let total = self.0 + share;
        self.0 = total % 1000;
        total >= 1000
    }
}

/// What a ramp starts from, in thousandths.
const RAMP_START: u64 = 100;

impl Record {
    pub fn state(&self) -> State {
        match self.phase {
            Phase::Closed { .. } => State::Closed,
            Phase::Open { .. } => State::Open,
            Phase::HalfOpen { .. } => State::HalfOpen,
        }
    }

    pub fn since(&self) -> Micros {
        self.transitions.back().map_or(Micros::ZERO, |last| last.at)
    }

    pub fn transitions(&self) -> impl Iterator<Item = Transition> {
        self.transitions.iter().copied()
    }

    pub fn last_bad(&self) -> Micros {
        self.last_bad
    }

    /// When it next lets a probe through, if it is open.
    pub fn open_until(&self, breaker: &Breaker) -> Option<Micros> {
        // An edit that shortens the time holds at once.
        if let Phase::Open { until } = self.phase {
            Some(until.min(self.since() + self.open_for(breaker)))
        } else {
            None
        }
    }

    /// The window's. Unless the breaker is closed, that is as it was at the trip.
    pub fn tally(&self, breaker: &Breaker, now: Micros) -> Tally {
        if let Phase::Closed { window, .. } = &self.phase { window.total(breaker.window, now) } else { self.at_trip }
    }

    pub fn gate(&self, Context { breaker, now, .. }: Context) -> Gate {
        match (breaker.switch, &self.phase) {
            (Switch::ForcedOpen, _) => Gate::Refuse { retry_after: breaker.open_for },
            (Switch::ForcedClosed, _) => Gate::Pass(1000),
            (_, Phase::Closed { .. }) if self.is_ramping(breaker, now) => {
                Gate::Pass(RAMP_START + (now - self.since()).0 * (1000 - RAMP_START) / breaker.ramp_up.0)
            }
            (_, Phase::Closed { .. }) => Gate::Pass(1000),
            (_, Phase::Open { .. }) => match self.open_until(breaker).unwrap_or_default() - now {
                Micros::ZERO => Gate::Probe,
                retry_after => Gate::Refuse { retry_after },
            },
            (_, Phase::HalfOpen { probes, .. }) if probes.len() < breaker.probes as usize => Gate::Probe,
            (_, Phase::HalfOpen { .. }) => Gate::Refuse { retry_after: Micros::SECOND },
        }
    }

    /// Takes a probe's place, if one is free, and returns the time that its ticket must have.
    pub fn claim(&mut self, context: Context) -> Option<Micros> {
        self.advance(context);
        let is_free = self.gate(context) == Gate::Probe;
        let Phase::HalfOpen { probes, last_issued } = &mut self.phase else { return None };
        is_free.then(|| {
            *last_issued = context.now.max(*last_issued + Micros(1));
            let deadline = context.now + context.breaker.probe_timeout;
            probes.push(Probe { issued: *last_issued, deadline, has_begun: false, has_passed: false });
            *last_issued
        })
    }

    /// For a record that has been out of reach. The calls that it is waiting for may have been answered meanwhile.
    pub fn excuse(&mut self, now: Micros) {
        match &mut self.phase {
            Phase::Closed { silence, .. } if silence.length_at(now) != 0 => silence.break_at(now),
            Phase::HalfOpen { probes, .. } => probes.retain(|it| it.has_begun || it.deadline > now),
            _ => {}
        }
    }

    /// Makes the moves that time alone brings.
    pub fn advance(&mut self, context: Context) {
        let Context { breaker, now, is_partial, lag } = context;
        let open_until = self.open_until(breaker);
        let turn = match &mut self.phase {
            Phase::Closed { errors, silence, given_up, .. } if breaker.switch != Switch::Auto => {
                (*errors, *silence, *given_up) = Default::default();
                None
            }
            _ if breaker.switch != Switch::Auto => Some(Cause::Forced),
            Phase::Closed { errors, .. }
                if breaker.consecutive_errors.is_some_and(|most| errors.length_at(now - lag) >= most.into()) =>
            {
                Some(Cause::ConsecutiveErrors)
            }
            Phase::Closed { silence, given_up, .. } => {
                let (hung, unused) = if is_partial { (given_up, silence) } else { (silence, given_up) };
                *unused = Streak::default();
                (hung.length_at(now - breaker.patience()) >= breaker.minimum_calls.into()).then_some(Cause::NoAnswer)
            }
            Phase::Open { .. } => (open_until <= Some(now)).then_some(Cause::OpenTimeOver),
            Phase::HalfOpen { probes, .. } => {
                for probe in probes.iter_mut().filter(|probe| probe.deadline <= now) {
                    probe.has_passed |= probe.has_begun;
                }
                let has_timed_out = probes.extract_if(.., |it| it.deadline <= now && !it.has_passed).count() > 0;
                if has_timed_out && !is_partial {
                    Some(Cause::ProbeTimedOut)
                } else {
                    let passed = probes.iter().filter(|probe| probe.has_passed).count();
                    (passed >= breaker.probes as usize).then_some(Cause::ProbesPassed)
                }
            }
        };
        self.turn(turn, context);
    }

    pub fn apply(&mut self, event: Event, context: Context) {
        let (Event::Started(ticket, _) | Event::Reported(ticket, ..)) = event;
        if ticket.issued < self.since() {
            return;
        }
        let turn = match (&mut self.phase, event) {
            (Phase::Closed { silence, .. }, Event::Started(..)) if !ticket.is_probe => {
                silence.add(ticket.issued, ticket.watched.into());
                None
            }
            (Phase::Closed { .. }, Event::Reported(_, outcome, at)) => self.count(ticket, (outcome, at), context),
            (Phase::HalfOpen { probes, .. }, event) => probe(probes, event),
            _ => None,
        };
        self.turn(turn, context);
        self.advance(context);
    }

    fn count(
        &mut self,
        ticket: Ticket,
        (outcome, at): (Outcome, Micros),
        Context { breaker, now, .. }: Context,
    ) -> Option<Cause> {
        let Phase::Closed { window, errors, silence, given_up } = &mut self.phase else { return None };
        if outcome.is_answered {
            silence.break_at(ticket.issued);
            given_up.break_at(ticket.issued);
        } else if outcome.is_still_owed {
            given_up.add(ticket.issued, ticket.watched.into());
        } else if !ticket.is_probe {
            silence.add(ticket.issued, -i64::from(ticket.watched));
        }
        if !outcome.counts {
            return None;
        }
        window.add(outcome, ticket.weight, breaker.window, now);
        if outcome.failed {
            errors.add(at, breaker.consecutive_errors.is_some().into());
        } else {
            errors.break_at(at);
        }
        self.last_bad = if outcome.is_bad() { now } else { self.last_bad };

        let total = window.total(breaker.window, now);
        let has_enough = total.calls >= breaker.minimum_calls.into();
        let is_share = |part: u64, percent| has_enough && part * 100 >= total.calls * u64::from(percent);
        let causes = [
            (Cause::ErrorPercent, breaker.error_percent.is_some_and(|percent| is_share(total.errors, percent))),
            (Cause::SlowCalls, breaker.slow_calls.is_some_and(|slow| is_share(total.slow, slow.percent))),
            (Cause::ErrorCount, breaker.error_count.is_some_and(|most| total.reported_errors >= most.into())),
        ];
        causes.into_iter().find(|&(_, holds)| holds && breaker.switch == Switch::Auto).map(|(cause, _)| cause)
    }

    fn turn(&mut self, cause: Option<Cause>, Context { breaker, now, .. }: Context) {
        let Some(cause) = cause else { return };
        // Replicas' clocks differ a little, and a transition must still come after the one before.
        let at = now.max(self.since() + Micros(1));
        self.phase = match cause {
            Cause::ProbesPassed | Cause::Forced => Phase::default(),
            Cause::OpenTimeOver => Phase::HalfOpen { probes: Vec::new(), last_issued: at },
            _ => {
                self.at_trip = self.tally(breaker, now);
                let is_relapse = self.state() == State::HalfOpen || self.is_ramping(breaker, now);
                self.failed_rounds = if is_relapse { self.failed_rounds.saturating_add(1) } else { 0 };
                Phase::Open { until: at + self.open_for(breaker) }
            }
        };
        if self.transitions.len() >= TRANSITIONS_KEPT {
            self.transitions.pop_front();
        }
        self.transitions.push_back(Transition { to: self.state(), at, cause });
    }

    fn open_for(&self, breaker: &Breaker) -> Micros {
        Micros(breaker.open_for.0.saturating_mul(2_u64.saturating_pow(self.failed_rounds))).min(breaker.max_open_for)
    }

    fn is_ramping(&self, breaker: &Breaker, now: Micros) -> bool {
        self.transitions.back().is_some_and(|last| last.cause == Cause::ProbesPassed && now - last.at < breaker.ramp_up)
    }
}

/// A call that another record let pass counts as a probe, since the reports of this one's probes may go there.
fn probe(probes: &mut Vec<Probe>, event: Event) -> Option<Cause> {
    let (Event::Started(ticket, _) | Event::Reported(ticket, ..)) = event;
    let known = probes.iter().position(|it| it.issued == ticket.issued);
    let index = match (known, event) {
        (Some(index), _) if !probes[index].has_passed => index,
        (None, Event::Reported(_, outcome, _)) if outcome.counts => {
            probes.push(Probe { issued: ticket.issued, deadline: Micros::MAX, has_begun: true, has_passed: false });
            probes.len() - 1
        }
        _ => return None,
    };
    let probe = &mut probes[index];
    match event {
        Event::Started(_, wait) => probe.deadline = probe.deadline + wait,
        Event::Reported(_, outcome, _) if outcome.is_bad() => return Some(Cause::ProbeFailed),
        Event::Reported(_, outcome, _) if outcome.is_answered => {
            (probe.has_begun, probe.has_passed) = (true, outcome.is_over);
        }
        Event::Reported(_, outcome, _) if outcome.is_still_owed => {}
        Event::Reported(..) => _ = probes.remove(index),
    }
    None
}
