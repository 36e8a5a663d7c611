//! Decides each visit as a server would: first its breakers, and then its limits.

mod breakers;
mod demand;
mod slowest;

use std::sync::Arc;

use weir_engine::check::{Check, Descriptor};
use weir_engine::decision::{Decision, Verdict};
use weir_engine::leaders::Leaders;
use weir_engine::limit::{Limit, Moment};
use weir_engine::request::Pair;
use weir_engine::rulebook::Rulebook;
use weir_engine::snapshot::{Mode, PolicyKind, Scope, Snapshot};
use weir_engine::step::{self, Action, Charge};
use weir_engine::time::Micros;
use weir_engine::wire::CHECK_DOMAIN;

use self::breakers::Breakers;
use self::demand::Store;
use crate::visit::Visit;
use crate::{Outcome, RefusedKey, RuleOutcome, Timeline};

const KEYS_SHOWN: usize = 10;

/// The policies that a log can be replayed through, all enforced, and a note on whatever is left out or changed.
pub(crate) fn replayable(snapshot: &Snapshot) -> (Snapshot, Vec<String>) {
    let (mut policies, mut notes) = (Vec::new(), Vec::new());
    for policy in &snapshot.policies {
        let mut note = |text: &str| notes.push(format!("{} {text}.", policy.origin.full_name()));
        if policy.domain().is_some() {
            note("is left out, since a log does not have its descriptors");
            continue;
        }
        if policy.origin.kind == PolicyKind::DegradePolicy {
            note("is left out, so what its fallbacks would answer counts as refused");
            continue;
        }
        for (is_so, text) in [
            (policy.rules.iter().any(|it| it.mode == Mode::Shadow), "has rules in shadow, which are taken as enforced"),
            (policy.rules.iter().any(|it| it.scope == Scope::PerProxy), "has PerProxy rules, taken as in one proxy"),
            (policy.rules.iter().any(|it| it.measure().is_some()), "has costs that a log lacks, so estimates are used"),
        ] {
            if is_so {
                note(text);
            }
        }
        let mut policy = Arc::unwrap_or_clone(Arc::clone(policy));
        policy.rules.iter_mut().for_each(|rule| (rule.mode, rule.scope) = (Mode::Enforce, Scope::Global));
        policies.push(policy.into());
    }
    (Snapshot { policies, ..Snapshot::default() }, notes)
}

#[derive(Default)]
struct Tally {
    matched: u64,
    refused: u64,
    timeline: Timeline,
    /// By a key's digest, which its counters have in common.
    keys: Leaders<u128, String>,
}

pub(crate) struct Replay<'a> {
    book: &'a Rulebook,
    store: Store,
    breakers: Breakers<'a>,
    tallies: Vec<Tally>,
    outcome: Outcome,
    late: u64,
}

impl<'a> Replay<'a> {
    pub fn new(book: &'a Rulebook) -> Self {
        let tallies = book.rules().iter().map(|_| Tally::default()).collect();
        let (store, outcome) = Default::default();
        Self { book, store, breakers: Breakers::new(book), tallies, outcome, late: 0 }
    }

    pub fn take(&mut self, visit: &Visit, keys: &[String]) {
        let (first, now) = &mut self.outcome.span;
        self.late += u64::from(visit.start < *now);
        *now = visit.start.max(*now);
        *first = if self.outcome.requests == 0 { *now } else { *first };
        let (now, offset) = (*now, *now - *first);

        let (entries, mut check) = (visit.entries(keys), Check::new(self.book, CHECK_DOMAIN.as_bytes()));
        check.add(Descriptor::of(&entries));
        let charges = &mut check.charges;
        for charge in charges.iter_mut() {
            // A slot is freed when its request ends.
            if let Limit::Concurrency { lease_timeout, .. } = &mut charge.limit {
                *lease_timeout = visit.duration.clamp(Micros(1), *lease_timeout);
            }
        }
        let moment = Moment { now, utc_offset: 0, patience: Micros::MAX, lease_tag: 0 };
        self.store.note_demand(charges, moment);

        let passage = self.breakers.enter(&check.breakers, now);
        let mut wait = None;
        if !passage.is_refused {
            step::run(&mut self.store, charges, moment);
            wait = if let Verdict::Allow { wait } = Decision::of(charges).verdict { Some(wait) } else { None };
            self.count(charges, &entries, offset);
        }
        self.breakers.leave(passage, visit, wait, (now, offset));
        self.outcome.requests += 1;
        self.outcome.targeted += u64::from(!check.doors.is_empty());
        self.outcome.refused += u64::from(wait.is_none());
        self.outcome.timeline.add(offset, wait.is_none());
    }

    fn count(&mut self, charges: &mut [Charge], entries: &[Pair], offset: Micros) {
        charges.sort_by_key(|charge| (charge.rule, charge.limit_id));
        for same in charges.chunk_by(|a, b| a.rule == b.rule) {
            let (tally, refusing) = (&mut self.tallies[same[0].rule], same.iter().find(|charge| charge.refuses()));
            tally.matched += 1;
            tally.timeline.add(offset, refusing.is_some());
            if let Some(charge) = refusing {
                tally.refused += 1;
                tally.keys.add(charge.counter.0 ^ charge.limit_id, 1, true, || label(self.book, charge, entries));
            }
        }
    }

    pub fn finish(mut self, mut notes: Vec<String>) -> Outcome {
        let length = self.outcome.span.1 - self.outcome.span.0;
        let mut advice = self.store.advise();
        for ((index, active), tally) in self.book.rules().iter().enumerate().zip(self.tallies) {
            let keys = tally.keys.iter().map(|(_, it)| RefusedKey { key: it.label.clone(), refused: it.refused });
            let mut refused_keys: Vec<_> = keys.collect();
            refused_keys.sort_by(|a, b| (b.refused, &a.key).cmp(&(a.refused, &b.key)));
            refused_keys.truncate(KEYS_SHOWN);
            let (policy, rule) = (active.policy.origin.full_name(), active.rule.name.clone());
            let longest = active.rule.limits.iter().filter_map(|limit| Some(limit.period()?.length())).max();
            if let Some(period) = longest.filter(|&period| tally.matched > 0 && period > length + Micros::SECOND) {
                notes.push(format!("{policy} {rule} counts over {period}, and the log covers only {length}."));
            }
            if active.rule.breaker.is_none() {
                let (Tally { matched, refused, timeline, .. }, limits) = (tally, advice.remove(&index));
                let limits = limits.unwrap_or_default();
                self.outcome.rules.push(RuleOutcome { policy, rule, matched, refused, refused_keys, limits, timeline });
            }
        }
        if self.late > 0 {
            notes.push(format!(
                "{} requests were logged too long after they began, and were replayed late. If the log is several \
                 proxies' put together, give each as a --log of its own.",
                weir_page::count(self.late)
            ));
        }
        self.outcome.rules.sort_by_key(|rule| std::cmp::Reverse((rule.refused, rule.matched)));
        Outcome { breakers: self.breakers.finish(self.outcome.span.1), notes, ..self.outcome }
    }
}

fn label(book: &Rulebook, charge: &Charge, entries: &[Pair]) -> String {
    if let Action::Refuse(fault) = charge.action {
        return format!("({fault:?})");
    }
    let mut check = Check::new(book, CHECK_DOMAIN.as_bytes()).naming_keys();
    check.add(Descriptor::of(entries));
    let named = check.named.iter().flatten().find(|named| named.counters.contains(&charge.counter));
    named.map_or_default(|named| named.key.label(&book.rules()[charge.rule].rule))
}
