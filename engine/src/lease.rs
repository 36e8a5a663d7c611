//! A lease names the concurrency slots that one request holds.
//!
//! Envoy echoes it in the report at the end of the stream, perhaps to another replica. It holds all that is needed to
//! free the slots, and freeing them twice changes nothing.

use std::num::NonZeroU32;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::digest::CounterId;
use crate::fairness::NamespaceId;
use crate::limit::Limit;
use crate::receipt::Receipt;
use crate::snapshot::FailureMode;
use crate::step::{Action, Charge, Counters, Outcome};
use crate::time::Micros;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lease {
    pub tag: u32,
    /// The replica that gave it.
    pub issuer: u32,
    /// Whether any of its slots is in Redis.
    pub is_shared: bool,
    pub slots: SmallVec<Slot, 1>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Slot {
    pub counter: CounterId,
    pub until: Micros,
    /// From [`Slot::limit_of`].
    pub limit: u32,
}

impl Slot {
    /// The slot that a charge has taken, if any.
    pub fn of(charge: &Charge) -> Option<Self> {
        let until = charge.outcome.spent_until.filter(|_| charge.limit.takes_slots())?;
        Some(Self { counter: charge.counter, until, limit: Self::limit_of(charge) })
    }

    /// Enough of a limit's id to tell it from the others.
    #[expect(clippy::cast_possible_truncation, reason = "any of a digest's bits will do")]
    pub fn limit_of(charge: &Charge) -> u32 {
        charge.limit_id as u32
    }

    /// The charge that frees it, in a step that has its lease's tag.
    pub fn undo(self) -> Charge {
        Charge {
            counter: self.counter,
            limit_id: self.limit.into(),
            limit: Limit::Concurrency { max: NonZeroU32::MAX, lease_timeout: Micros::ZERO },
            action: Action::Undo,
            units: 1,
            is_estimate: false,
            shadow: false,
            failure_mode: FailureMode::Allow,
            namespace_id: NamespaceId::default(),
            policy_id: 0,
            rule: 0,
            descriptor: 0,
            outcome: Outcome { spent_until: Some(self.until), ..Outcome::default() },
        }
    }
}

impl Lease {
    /// The lease for charges that have been through the step, if they took any slot.
    pub fn of(charges: &[Charge], tag: u32) -> Option<Self> {
        let slots: SmallVec<_, 1> = charges.iter().filter_map(Slot::of).collect();
        (!slots.is_empty()).then_some(Self { tag, issuer: 0, is_shared: false, slots })
    }

    pub fn release(&self, counters: &mut impl Counters) {
        for slot in &self.slots {
            counters.update(slot.counter, |counter| counter.release(slot.until, self.tag));
        }
    }
}

impl Receipt for Lease {}
