//! One breaker on one replica.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::oneshot;
use weir_engine::breaker::outcome::Outcome;
use weir_engine::breaker::record::{self, Context, Credit, Event, Gate, Record};
use weir_engine::breaker::sampler::Sampler;
use weir_engine::breaker::ticket::Ticket;
use weir_engine::breaker::{Breaker, Purpose};
use weir_engine::serving::BreakerView;
use weir_engine::snapshot::{Mode, Origin};
use weir_engine::time::Micros;

use super::Hub;
use super::metrics::Series;

/// For this long after a bad result, every call is reported.
const VIGILANCE: Micros = Micros::SECOND;
/// Far above what comes between two rounds.
const MAX_EVENTS: usize = 100_000;

/// Gets the time for a probe's ticket. It is dropped if there is no place.
pub(super) type Claim = oneshot::Sender<Micros>;

pub(super) struct Live {
    pub id: u64,
    pub series: Series,
    pub hub: Arc<Hub>,
    pub state: Mutex<State>,
}

pub(super) struct State {
    pub settings: Breaker,
    pub record: Record,
    /// The version that Redis has of `record`. With none, this replica moves the record by itself.
    pub version: Option<String>,
    /// What waits for the next round, while there is a version.
    pub events: Vec<Event>,
    pub claims: Vec<Claim>,
    /// When the last transition that the metrics have counted was.
    pub counted: Micros,
    mode: Mode,
    sampler: Sampler,
    last_bad: Micros,
    last_issued: Micros,
    credit: Credit,
}

pub(super) enum Entry {
    /// With a ticket if it is to be reported, which has no time yet unless it is a probe's.
    Pass(Option<Ticket>),
    Claiming(oneshot::Receiver<Micros>),
    Refuse {
        retry_after: Micros,
    },
}

/// What a check needs of a breaker's settings.
#[derive(Clone, Copy)]
pub(super) struct Terms {
    pub is_shadow: bool,
    pub timeout: Option<Micros>,
}

impl Live {
    pub fn new(hub: Arc<Hub>, id: u64, origin: &Origin, settings: &Breaker) -> Self {
        let state = State {
            settings: settings.clone(),
            record: Record::default(),
            version: None,
            events: Vec::new(),
            claims: Vec::new(),
            counted: hub.now(),
            mode: Mode::default(),
            sampler: Sampler::default(),
            last_bad: Micros::ZERO,
            last_issued: Micros::ZERO,
            credit: Credit::default(),
        };
        let series = if settings.purpose == Purpose::Break { hub.metrics.series(origin) } else { Series::default() };
        Self { id, series, hub, state: state.into() }
    }

    pub fn edit(&self, settings: &Breaker, mode: Mode) {
        let mut state = self.state.lock();
        (state.settings, state.mode) = (settings.clone(), mode);
    }

    /// For a record that this replica moves by itself.
    pub fn alone<'a>(&self, breaker: &'a Breaker, now: Micros) -> Context<'a> {
        Context { breaker, now, is_partial: self.hub.has_company(now), lag: Micros::ZERO }
    }

    pub fn probe_ticket(&self, issued: Micros) -> Ticket {
        Ticket {
            breaker: self.id,
            issued,
            deadline: Micros::ZERO,
            issuer: self.hub.replica,
            weight: 1,
            watched: 1,
            is_probe: true,
        }
    }

    pub fn enter(&self, now: Micros) -> (Entry, Terms) {
        let state = &mut *self.state.lock();
        let terms = Terms { is_shadow: state.mode == Mode::Shadow, timeout: state.settings.timeout };
        if state.settings.purpose == Purpose::MeterCalls {
            let ticket = Ticket { weight: state.sampler.pick(now), is_probe: false, ..self.probe_ticket(now) };
            if ticket.weight > 0 {
                let call = Outcome { counts: true, is_answered: true, ..Outcome::VOID };
                self.take(state, Event::Reported(ticket, call, now), now);
            }
            return (Entry::Pass(None), terms);
        }
        let context = self.alone(&state.settings, now);
        let entry = match state.record.gate(context) {
            Gate::Pass(share) if !state.credit.admits(share) => Entry::Refuse { retry_after: Micros::SECOND },
            Gate::Pass(_) => {
                let watched = state.sampler.pick(now);
                let weight = if now < state.last_bad.max(state.record.last_bad()) + VIGILANCE { 1 } else { watched };
                let ticket = Ticket { weight, watched, is_probe: false, ..self.probe_ticket(Micros::ZERO) };
                Entry::Pass((weight > 0).then_some(ticket))
            }
            Gate::Probe if state.version.is_some() => {
                let (claim, granted) = oneshot::channel();
                state.claims.push(claim);
                self.hub.news.notify_one();
                Entry::Claiming(granted)
            }
            Gate::Probe => match state.record.claim(context) {
                Some(issued) => Entry::Pass(Some(self.probe_ticket(issued))),
                None => Entry::Refuse { retry_after: Micros::SECOND },
            },
            Gate::Refuse { retry_after } => Entry::Refuse { retry_after },
        };
        (entry, terms)
    }

    /// Says that a call goes on to the upstream after `wait`, and finishes its ticket.
    pub fn start(&self, mut ticket: Ticket, wait: Micros) -> Ticket {
        let (state, now) = (&mut *self.state.lock(), self.hub.now());
        if !ticket.is_probe {
            state.last_issued = now.max(state.last_issued + Micros(1));
            ticket.issued = state.last_issued + wait;
        }
        if ticket.watched > 0 {
            self.take(state, Event::Started(ticket, wait), now);
        }
        ticket
    }

    pub fn report(&self, ticket: Ticket, now: Micros, judge: impl FnOnce(&Breaker) -> Outcome) {
        let state = &mut *self.state.lock();
        let outcome = judge(&state.settings);
        self.series.count(outcome, ticket.weight);
        if outcome.is_bad() {
            state.last_bad = now;
        }
        self.take(state, Event::Reported(ticket, outcome, now), now);
        if state.version.is_some() && (outcome.is_bad() || ticket.is_probe) {
            self.hub.news.notify_one();
        }
    }

    fn take(&self, state: &mut State, event: Event, now: Micros) {
        if state.version.is_none() {
            state.record.apply(event, self.alone(&state.settings, now));
        } else if state.events.len() < MAX_EVENTS {
            state.events.push(event);
        }
    }

    /// Whether it is refusing calls, or some of them.
    pub fn is_open(&self) -> bool {
        let state = self.state.lock();
        state.mode == Mode::Enforce && state.settings.switch.over(state.record.state()) != record::State::Closed
    }

    pub fn view(&self) -> BreakerView {
        let State { record, settings, .. } = &*self.state.lock();
        let tally = record.tally(settings, self.hub.now());
        BreakerView {
            state: record.state(),
            switch: settings.switch,
            transitions: record.transitions().collect(),
            next_probe: record.open_until(settings),
            failure_percent: (tally.errors * 100).checked_div(tally.calls),
        }
    }
}
