//! One check, from its call to its reply: first its breakers, and then its limits.

use std::sync::Arc;
use std::time::Instant;

use http::HeaderMap;
use smallvec::SmallVec;
use weir_engine::check::{Check, Note};
use weir_engine::decision::{Decision, Verdict};
use weir_engine::lease::Lease;
use weir_engine::snapshot::Mode;
use weir_engine::step::{Action, Charge};
use weir_engine::time::Micros;
use weir_engine::work::WorkLimit;

use super::{Answer, Limiter, Loaded, Receipts, Reply, work_queue};
use crate::billing;
use crate::breakers::Passage;
use crate::call::{self, BadCall, Caller, DEADLINE_MARGIN};
use crate::degrade::Plea;
use crate::held::{self, Held};
use crate::memory::Room;
use crate::proto::RateLimitRequest;
use crate::reply;
use crate::shared::{Decided, REFUND_DELAY, Terms};

/// The longest that an expensive check waits for its turn, if its deadline allows.
const MAX_QUEUE_WAIT: Micros = Micros::from_secs(2);
/// A shadow rule must not slow traffic noticeably.
const MAX_SHADOW_QUEUE_WAIT: Micros = Micros::from_millis(5);

pub(super) type Charges = SmallVec<Charge, 4>;

/// All of a check but its charges.
pub(super) struct Run {
    pub terms: Terms,
    deadline: Micros,
    pub call: RateLimitRequest,
    notes: Vec<Note>,
    pub passage: Passage,
    caller: Caller,
    work_units: usize,
}

impl Limiter {
    pub(super) fn check(
        self: &Arc<Self>,
        loaded: &Arc<Loaded>,
        call: RateLimitRequest,
        headers: &HeaderMap,
    ) -> Result<Answer, BadCall> {
        let started = Instant::now();
        let domain = call.domain.clone();
        let mut check = Check::new(&loaded.book, &domain);
        check.set_work_limit(WorkLimit::base(call.count_value_bytes()));
        call.add_to(&mut check)?;
        Ok(match check.work_limit_exceeded_at {
            None => self.decide_matched(loaded, call, &mut check, started, || call::deadline(headers)),
            Some(rule) => self.queue_expensive_check(loaded, call, rule, call::deadline(headers)),
        })
    }

    /// Matches `call` again with the extended work limit, in the queue of the namespace of `rule`. If it gets no turn,
    /// the result at the base limit stands, which is a denial.
    #[cold]
    fn queue_expensive_check(
        self: &Arc<Self>,
        loaded: &Arc<Loaded>,
        call: RateLimitRequest,
        rule: usize,
        deadline: Micros,
    ) -> Answer {
        let active = &loaded.book.rules()[rule];
        let (queue, policy_id) = (work_queue::get_queue(active.namespace_id), active.policy_id);
        let max_wait = Micros(deadline.0 / 4).min(if active.rule.mode == Mode::Enforce {
            MAX_QUEUE_WAIT
        } else {
            MAX_SHADOW_QUEUE_WAIT
        });
        let limiter = Arc::clone(self);
        let loaded = Arc::clone(loaded);
        let queued_at = Instant::now();
        Answer::soonest(async move {
            let decide_with_limit = |limit| {
                let started = Instant::now();
                let mut check = Check::new(&loaded.book, &call.domain);
                check.set_work_limit(limit);
                // The first attempt has validated the call.
                _ = call.add_to(&mut check);
                let get_deadline = || deadline - (started - queued_at).into();
                (
                    limiter.decide_matched(&loaded, call.clone(), &mut check, started, get_deadline),
                    check.used_work_units(),
                )
            };
            let bytes = call.count_value_bytes();
            let memory_bytes = bytes + call.count_decoded_bytes();
            let answer = queue
                .run(policy_id, memory_bytes, max_wait.into(), || decide_with_limit(WorkLimit::extended(bytes)))
                .await;
            answer.unwrap_or_else(|| decide_with_limit(WorkLimit::base(bytes)).0).reply().await
        })
    }

    fn decide_matched(
        self: &Arc<Self>,
        loaded: &Arc<Loaded>,
        call: RateLimitRequest,
        check: &mut Check,
        started: Instant,
        get_deadline: impl FnOnce() -> Micros,
    ) -> Answer {
        let now = self.clock.at(started);
        let work_units = check.used_work_units();
        let Check { charges, doors, breakers, relieved, resets, notes, .. } = check;
        loaded.callers.saw(doors, now);

        let queues = held::queues(charges, &loaded.book);
        let paced = !queues.is_empty();
        let deadline = if paced || self.shared.is_some() { get_deadline() } else { Micros::ZERO };
        let may_wait = paced && self.waiting.has_room(&queues);
        let terms = Terms {
            started,
            budget: self.shared().map_or_default(|store| store.budget(deadline)),
            patience: if may_wait { deadline - DEADLINE_MARGIN } else { Micros::ZERO },
            lease_tag: if charges.iter().any(|charge| charge.limit.takes_slots()) { rand::random() } else { 0 },
        };
        let (notes, passage, caller) = (std::mem::take(notes), Passage::default(), Caller::default());
        let mut run = Run { terms, deadline, call, notes, passage, caller, work_units };

        loaded.breakers.enter(&mut run.passage, breakers, now);
        let meets_breaker = run.passage.timeout.is_some() || run.passage.refusal.is_some() || run.passage.has_tickets();
        if meets_breaker || relieved.is_some() {
            run.caller = run.call.caller();
        }
        resets.retain(|reset| !loaded.has_done(reset));
        if relieved.is_none() && resets.is_empty() && !run.passage.is_waiting() {
            return self.limit(loaded, charges, run);
        }
        let (limiter, loaded) = (Arc::clone(self), Arc::clone(loaded));
        let (mut charges, relieved, resets) = (std::mem::take(charges), relieved.take(), std::mem::take(resets));
        Answer::soonest(async move {
            let until = started + run.terms.budget;
            limiter.reset(&loaded, resets).await;
            loaded.breakers.wait(&mut run.passage, until).await;
            match relieved {
                None => limiter.limit(&loaded, &mut charges, run).reply().await,
                Some(relieved) => {
                    let plea = Plea { relieved: *relieved, caller: run.caller, until, is_supposed: false };
                    limiter.degrade(&loaded, &plea, charges, run).await
                }
            }
        })
    }

    pub(super) fn limit(self: &Arc<Self>, loaded: &Arc<Loaded>, charges: &mut Charges, run: Run) -> Answer {
        if run.passage.refusal.is_some() {
            charges.clear();
        }
        let Terms { patience, lease_tag, .. } = run.terms;
        let room = match self.shared().filter(|_| charges.iter().any(Charge::touches_counter)) {
            None if charges.is_empty() => Room::Enough,
            None => self.memory.run(charges, &loaded.accounts, || self.clock.get_moment(patience, lease_tag)),
            Some(store) if store.refuses_again(charges, &run.terms) => Room::Enough,
            Some(store) => {
                let (limiter, store, loaded) = (Arc::clone(self), Arc::clone(store), Arc::clone(loaded));
                let mut charges = std::mem::take(charges);
                return Answer::Later(Box::pin(async move {
                    let decided = store.decide(&mut charges, &loaded.secret, &loaded.accounts, &run.terms).await;
                    limiter.conclude(&loaded, &mut charges, &run, &decided)
                }));
            }
        };
        Answer::of(self.conclude(loaded, charges, &run, &Decided { room, holds_slots: false }))
    }

    /// Makes the reply to charges that have been through a store, and counts it.
    fn conclude(self: &Arc<Self>, loaded: &Loaded, charges: &mut [Charge], run: &Run, decided: &Decided) -> Reply {
        if decided.room == Room::Full {
            self.metrics.store_full.inc();
        }
        charges.sort_unstable_by_key(|charge| (charge.descriptor, charge.rule));
        let decision = Decision::of(charges);
        let wait = if let Verdict::Allow { wait } = decision.verdict { Some(wait) } else { None };
        let wait = wait.filter(|_| run.passage.refusal.is_none());
        let lease = Lease::of(charges, run.terms.lease_tag);
        let lease = lease.map(|lease| Lease { issuer: self.replica, is_shared: decided.holds_slots, ..lease });
        let tickets = loaded.breakers.leave(&run.passage, run.caller, wait);

        let mut reply = reply::plain(run.call.descriptors.len());
        reply.set_statuses(charges, &run.notes);
        reply.set_decision(&decision, lease.as_ref(), &loaded.replies);
        reply.set_passage(&run.passage, &tickets, run.caller, &loaded.replies);
        billing::ask(charges, &loaded.book, &mut reply);
        self.metrics.count(wait.is_some(), charges, &run.notes, &run.passage.decisions, &loaded.tallies);
        self.top.see(&loaded.book, &run.call, charges, run.work_units, self.clock.at(run.terms.started));
        let took = run.terms.started.elapsed();
        self.metrics.duration.observe(took.as_secs_f64());

        let mut wait = wait.unwrap_or_default();
        if self.shared.is_some() && charges.iter().any(|charge| charge.action == Action::Refund) {
            // Whoever hears that a refund is made can count on it at every replica.
            wait = wait.max(REFUND_DELAY.into());
        }
        let wait = wait.min(run.deadline - DEADLINE_MARGIN - took.into());
        let held =
            (wait > Micros::ZERO).then(|| Held::new(&self.waiting, wait, held::queues(charges, &loaded.book)).into());
        let receipts = (lease.is_some() || !tickets.is_empty()).then(|| Receipts { lease, tickets }.into());
        Reply { response: reply, held, receipts }
    }
}
