//! What becomes of charges that Redis could not decide: their policy's `failureMode`.

use std::num::NonZeroU32;
use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use weir_engine::lease::{Lease, Slot};
use weir_engine::limit::Moment;
use weir_engine::snapshot::FailureMode;
use weir_engine::step::{Action, Charge, Fault, Outcome};
use weir_engine::time::Micros;

use super::part::Part;
use crate::clock::Clock;
use crate::memory::{Accounts, MemoryStore, Room};

/// Far above the number of concurrency limits in use. Leases can be made up.
const MAX_LIMITS: usize = 20_000;

pub(super) struct Fallback {
    memory: Arc<MemoryStore>,
    clock: Clock,
    /// For each concurrency limit whose reports reach other replicas than its checks did, the mean time by which a
    /// request ends before its lease does. Redis is what joins the two. Without it, a replica never hears of most of
    /// its requests' ends, and would refuse everybody. So it takes each to last as long as requests usually do.
    time_to_spare: Mutex<HashMap<u32, Micros>>,
}

impl Fallback {
    pub fn new(memory: Arc<MemoryStore>, clock: Clock) -> Self {
        Self { memory, clock, time_to_spare: Mutex::default() }
    }

    pub fn learn_from(&self, foreign: &Lease) {
        let (mut means, now) = (self.time_to_spare.lock(), self.clock.now());
        if means.len() >= MAX_LIMITS {
            means.clear();
        }
        for slot in &foreign.slots {
            let spare = (slot.until - now).min(Micros::DAY);
            means.entry(slot.limit).and_modify(|mean| mean.0 = (mean.0 * 7 + spare.0) / 8).or_insert(spare);
        }
    }

    /// How much of a charge's units its local counter still holds.
    pub fn still_counts(&self, charge: &Charge, replicas: NonZeroU32) -> u64 {
        let (mut used, share) = (0, charge.limit.share(replicas, 1));
        self.memory.update(charge.counter, |counter| {
            used = share.used(counter, self.clock.get_moment(Micros::ZERO, 0).for_limit(share).now);
        });
        used.min(charge.units)
    }

    /// Decides the charges of `check` at `indices`. They are spent only if the others have room too.
    pub fn run(
        &self,
        check: &mut [Charge],
        indices: &[usize],
        accounts: &Accounts,
        moment: Moment,
        replicas: NonZeroU32,
    ) -> Room {
        for &index in indices {
            check[index].outcome = Outcome::default();
        }
        let mut own = Part::new(check, indices, moment.patience, moment.lease_tag).charges;
        for (charge, &index) in own.iter_mut().zip(indices) {
            // The step may change their order.
            charge.descriptor = index;
            match charge.failure_mode {
                FailureMode::Local => charge.limit = charge.limit.share(replicas, charge.units),
                FailureMode::Deny if charge.action == Action::Take => charge.action = Action::Refuse(Fault::StoreDown),
                _ => charge.action = Action::Skip,
            }
            if charge.limit.takes_slots()
                && let Some(&spare) = self.time_to_spare.lock().get(&Slot::limit_of(charge))
            {
                self.memory.update(charge.counter, |counter| counter.expire(moment.now + spare));
            }
        }
        let refusal = |charge: &Charge| Charge {
            action: Action::Refuse(Fault::StoreDown),
            descriptor: usize::MAX,
            ..charge.clone()
        };
        own.extend(check.iter().filter(|charge| charge.refuses()).map(refusal));

        let room = self.memory.run(&mut own, accounts, || self.clock.get_moment(moment.patience, moment.lease_tag));
        for charge in own {
            if let Some(original) = check.get_mut(charge.descriptor) {
                (original.counter, original.action, original.outcome) = (charge.counter, charge.action, charge.outcome);
            }
        }
        room
    }
}
