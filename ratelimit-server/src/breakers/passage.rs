//! One check's way through its breakers. If anything refuses it, each gets its probe's place back.

use std::sync::Arc;
use std::time::Instant;

use smallvec::SmallVec;
use tokio::sync::oneshot;
use weir_engine::breaker::outcome::Outcome;
use weir_engine::breaker::ticket::Ticket;
use weir_engine::time::Micros;

use super::Breakers;
use super::live::{Entry, Live};
use crate::call::Caller;
use crate::metrics::RuleResult;

pub(crate) type Tickets = SmallVec<Ticket, 1>;

#[derive(Default)]
pub(crate) struct Passage {
    /// The enforced breaker that refuses for longest, by its rule.
    pub refusal: Option<(Micros, usize)>,
    /// A breaker in shadow that would have refused.
    pub shadow: Option<usize>,
    /// The shortest of the enforced breakers' timeouts.
    pub timeout: Option<Micros>,
    /// Each rule, and whether it lets the call through.
    pub decisions: SmallVec<(usize, RuleResult), 1>,
    tickets: SmallVec<(usize, Ticket), 1>,
    /// With whether the rule is in shadow.
    claims: Vec<(usize, bool, oneshot::Receiver<Micros>)>,
}

impl Passage {
    pub fn is_waiting(&self) -> bool {
        !self.claims.is_empty()
    }

    /// Whether the call is to be reported, or may yet be.
    pub fn has_tickets(&self) -> bool {
        !self.tickets.is_empty() || self.is_waiting()
    }

    fn pass(&mut self, rule: usize, ticket: Option<Ticket>) {
        self.decisions.push((rule, RuleResult::Allowed));
        self.tickets.extend(ticket.map(|ticket| (rule, ticket)));
    }

    fn refuse(&mut self, rule: usize, is_shadow: bool, retry_after: Micros) {
        self.decisions.push((rule, if is_shadow { RuleResult::ShadowRefused } else { RuleResult::Refused }));
        if is_shadow {
            self.shadow = Some(rule);
        } else {
            self.refusal = self.refusal.max(Some((retry_after, rule)));
        }
    }
}

impl Breakers {
    fn live(&self, rule: usize) -> Option<&Arc<Live>> {
        self.by_rule[rule].as_ref()
    }

    /// `now` is on this process's clock.
    pub fn enter(&self, passage: &mut Passage, rules: &[usize], now: Micros) {
        for (rule, live) in rules.iter().filter_map(|&rule| Some((rule, self.live(rule)?))) {
            let (entry, terms) = live.enter(self.hub.at(now));
            if let Some(timeout) = terms.timeout.filter(|_| !terms.is_shadow) {
                passage.timeout = Some(passage.timeout.map_or(timeout, |other| other.min(timeout)));
            }
            match entry {
                Entry::Pass(ticket) => passage.pass(rule, ticket),
                Entry::Claiming(granted) => passage.claims.push((rule, terms.is_shadow, granted)),
                Entry::Refuse { retry_after } => passage.refuse(rule, terms.is_shadow, retry_after),
            }
        }
    }

    /// Waits for the places that the passage has claimed. One that is granted too late is given back by its round.
    pub async fn wait(&self, passage: &mut Passage, until: Instant) {
        for (rule, is_shadow, granted) in std::mem::take(&mut passage.claims) {
            match (tokio::time::timeout_at(until.into(), granted).await, self.live(rule)) {
                (Ok(Ok(issued)), Some(live)) => passage.pass(rule, Some(live.probe_ticket(issued))),
                _ => passage.refuse(rule, is_shadow, Micros::SECOND),
            }
        }
    }

    /// For a call that a fallback keeps from the upstream, so that its breakers have no more say.
    pub fn bypass(&self, passage: &mut Passage) {
        self.leave(passage, Caller::default(), None);
        let mut decisions = std::mem::take(&mut passage.decisions);
        decisions.retain(|(_, decided)| *decided != RuleResult::Allowed);
        *passage = Passage { decisions, ..Passage::default() };
    }

    /// Ends a passage. `wait` is how long its call is held, or `None` if it is refused.
    pub fn leave(&self, passage: &Passage, caller: Caller, wait: Option<Micros>) -> Tickets {
        let mut issued = Tickets::new();
        for (live, ticket) in passage.tickets.iter().filter_map(|&(rule, ticket)| Some((self.live(rule)?, ticket))) {
            match wait {
                Some(wait) => {
                    let watched = if caller.is_uploading() && !ticket.is_probe { 0 } else { ticket.watched };
                    issued.push(live.start(Ticket { deadline: caller.deadline, watched, ..ticket }, wait));
                }
                None if ticket.is_probe => live.report(ticket, self.hub.now(), |_| Outcome::VOID),
                None => {}
            }
        }
        issued
    }
}
