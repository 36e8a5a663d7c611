//! The atomic step: age every counter, test every charge, then spend all or none.
//!
//! This is all that a store must do without interruption. It knows nothing of rules or requests.

use std::collections::HashMap;
use std::hash::BuildHasher;

use smallvec::SmallVec;

use crate::counter::Counter;
use crate::digest::CounterId;
use crate::fairness::NamespaceId;
use crate::limit::{Fit, Limit, Moment, Standing};
use crate::snapshot::FailureMode;
use crate::time::Micros;

/// Counters that the caller has to itself for the length of a step.
pub trait Counters {
    /// Calls `change` with the counter, or with an empty one. Only a counter that is not empty needs keeping.
    fn update(&mut self, id: CounterId, change: impl FnOnce(&mut Counter));
}

impl<S: BuildHasher> Counters for HashMap<CounterId, Counter, S> {
    fn update(&mut self, id: CounterId, change: impl FnOnce(&mut Counter)) {
        change(self.entry(id).or_default());
    }
}

/// For charges that are all on one counter.
impl Counters for Counter {
    fn update(&mut self, _: CounterId, change: impl FnOnce(&mut Counter)) {
        change(self);
    }
}

/// What to do to a counter. Within one request, they happen in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Action {
    /// Take back this same charge's spend, which its outcome names.
    Undo,
    /// Give back what an earlier request spent.
    Refund,
    /// Record a cost that was known only afterwards: in full, even past the limit.
    Settle,
    /// Spend, if the whole request has room.
    Take,
    /// Touch nothing, and refuse the request.
    Refuse(Fault),
    /// Touch nothing, and do not stand in the way.
    Skip,
}

/// Why a request is refused without being counted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    MissingKey,
    /// The key is given with more values than are worth counting.
    AmbiguousKey,
    UnreadableCost,
    /// The rule, or the request's own override, allows nothing.
    ZeroLimit,
    /// By a switch.
    Blocked,
    /// Matching the request would exceed the work limit of a check.
    WorkLimitExceeded,
    StoreFull,
    StoreDown,
}

/// One limit's part in one request.
#[derive(Clone, Debug)]
pub struct Charge {
    pub counter: CounterId,
    /// The same for all the keys of one limit.
    pub limit_id: u128,
    pub limit: Limit,
    pub action: Action,
    pub units: u64,
    /// The true cost may be as little as one unit, so the charge fits if that does.
    pub is_estimate: bool,
    /// A shadow charge refuses nothing, and is spent only if its own rule has room as well.
    pub shadow: bool,
    pub failure_mode: FailureMode,
    /// The namespace and the policy whose budgets the counter belongs to.
    pub namespace_id: NamespaceId,
    pub policy_id: u64,
    /// The rule's index in the rulebook.
    pub rule: usize,
    /// The descriptor's index in the call.
    pub descriptor: usize,
    pub outcome: Outcome,
}

/// What the step found for one charge.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Outcome {
    pub fit: Fit,
    pub standing: Standing,
    /// If the charge was spent, until when that counts.
    pub spent_until: Option<Micros>,
}

impl Default for Outcome {
    fn default() -> Self {
        Self { fit: Fit::AT_ONCE, standing: Standing::default(), spent_until: None }
    }
}

impl Charge {
    pub fn refuses(&self) -> bool {
        !matches!(self.outcome.fit, Fit::Now { .. })
    }

    /// The units that there must be room for.
    pub fn least_units(&self) -> u64 {
        if self.is_estimate { self.units.min(1) } else { self.units }
    }

    pub fn is_spent(&self) -> bool {
        self.action == Action::Take && self.outcome.spent_until.is_some()
    }

    pub fn touches_counter(&self) -> bool {
        self.action <= Action::Take
    }
}

/// How long an admitted request is held: the longest wait that any enforced limit asks for.
pub fn wait(charges: &[Charge]) -> Micros {
    let waits = charges.iter().filter(|charge| !charge.shadow).map(|charge| match charge.outcome.fit {
        Fit::Now { wait } => wait,
        _ => Micros::ZERO,
    });
    waits.max().unwrap_or_default()
}

/// Which of a request's charges are to be spent, going by their outcomes so far.
pub struct Spending {
    pub admitted: bool,
    refusing_rules: SmallVec<usize, 4>,
}

impl Spending {
    pub fn of(charges: &[Charge]) -> Self {
        let mut refusing_rules: SmallVec<_, _> =
            charges.iter().filter(|charge| charge.refuses()).map(|charge| charge.rule).collect();
        refusing_rules.sort_unstable();
        Self { admitted: !charges.iter().any(|charge| charge.refuses() && !charge.shadow), refusing_rules }
    }

    pub fn allows(&self, charge: &Charge) -> bool {
        self.admitted && self.refusing_rules.binary_search(&charge.rule).is_err()
    }
}

/// Runs the step and fills in each charge's outcome. It may change the order of the charges.
pub fn run(counters: &mut impl Counters, charges: &mut [Charge], moment: Moment) {
    gather(charges);
    test(counters, charges, moment);
    let spending = Spending::of(charges);
    spend(counters, charges, moment, |charge| spending.allows(charge));
}

/// Puts the charges on one counter side by side, in order of action. A usual call has a few, all on different counters.
pub fn gather(charges: &mut [Charge]) {
    let is_repeat = |index: usize| charges[..index].iter().any(|earlier| earlier.counter == charges[index].counter);
    if charges.len() > 8 || (1..charges.len()).any(is_repeat) {
        charges.sort_unstable_by_key(|charge| (charge.counter, charge.action, charge.descriptor));
    }
}

/// The first half of the step, over gathered charges: does all but take, and finds what fits.
pub fn test(counters: &mut impl Counters, charges: &mut [Charge], moment: Moment) {
    for same in charges.chunk_by_mut(|a, b| a.counter == b.counter) {
        counters.update(same[0].counter, |counter| test_one(counter, same, moment));
    }
}

/// The second half: takes what `spends` allows, and finds what is left.
pub fn spend(counters: &mut impl Counters, charges: &mut [Charge], moment: Moment, spends: impl Fn(&Charge) -> bool) {
    let wait = wait(charges);
    for same in charges.chunk_by_mut(|a, b| a.counter == b.counter) {
        counters.update(same[0].counter, |counter| {
            for charge in same.iter_mut().filter(|charge| charge.action == Action::Take && spends(charge)) {
                charge.outcome.spent_until =
                    charge.limit.spend(counter, charge.units, moment.for_limit(charge.limit), wait);
            }
            for charge in same.iter_mut().filter(|charge| charge.touches_counter()) {
                charge.outcome.standing = charge.limit.standing(counter, moment.for_limit(charge.limit).now);
            }
        });
    }
}

/// Tests the charges on one counter. A request can name a counter twice, and then both costs must fit.
fn test_one(counter: &mut Counter, charges: &mut [Charge], moment: Moment) {
    let mut taken = 0_u64;
    for charge in charges {
        let limit = charge.limit;
        let moment = moment.for_limit(limit);
        limit.age(counter, moment.now);
        match charge.action {
            Action::Undo | Action::Refund => limit.refund(counter, charge.units, moment, charge.outcome.spent_until),
            // A request that is over holds no slot.
            Action::Settle if limit.takes_slots() => {}
            Action::Settle => _ = limit.spend(counter, charge.units, moment, Micros::ZERO),
            Action::Take => {
                charge.outcome.fit = limit.fit(counter, taken.saturating_add(charge.least_units()), moment);
                taken = taken.saturating_add(charge.units);
            }
            Action::Refuse(_) => charge.outcome.fit = Fit::Never,
            Action::Skip => {}
        }
    }
}
