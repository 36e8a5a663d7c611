//! Counters in this process.
//!
//! Nothing that still counts is ever dropped, so a flood of new keys frees nobody. When a policy or a namespace has
//! exhausted its budget, it is its new keys that go without a counter of their own.

mod accounts;
mod shard;
#[cfg(test)]
mod tests;

use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use parking_lot::{Mutex, MutexGuard};
use smallvec::SmallVec;
use weir_engine::counter::Counter;
use weir_engine::digest::CounterId;
use weir_engine::lease::Lease;
use weir_engine::limit::{Limit, Moment};
use weir_engine::rulebook::Rulebook;
use weir_engine::serving::ExhaustedBudget;
use weir_engine::snapshot::FailureMode;
use weir_engine::step::{self, Action, Charge, Counters, Fault};

pub(crate) use self::accounts::Accounts;
use self::accounts::BudgetState;
pub(crate) use self::shard::SHARDS;
use self::shard::{Shard, StoredCounter, count_bytes, get_key};

/// About what a table spends on one key. A counter's list of entries is counted in multiples of it too.
pub(crate) const KEY_BYTES: usize = 64;

pub(crate) struct MemoryStore {
    shards: Box<[Mutex<Shard>]>,
    used_bytes: AtomicUsize,
    capacity: usize,
}

/// Whether every key of a call had a counter of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Room {
    Enough,
    Full,
}

/// What a transaction must do afterwards for the charges whose budget is exhausted.
#[derive(Default)]
struct Overflow {
    has_uncounted_keys: bool,
    /// As they were before they were redirected to an overflow counter.
    redirected: Vec<Charge>,
    /// Sliding windows that must not grow, with their size before the transaction.
    frozen_windows: Vec<(CounterId, usize)>,
}

impl MemoryStore {
    pub fn new(capacity: usize) -> Self {
        Self { shards: (0..SHARDS).map(|_| Mutex::default()).collect(), used_bytes: 0.into(), capacity }
    }

    pub fn used_bytes(&self) -> usize {
        self.used_bytes.load(Relaxed)
    }

    pub fn list_exhausted_budgets(&self, accounts: &Accounts, book: &Rulebook) -> Vec<ExhaustedBudget> {
        accounts.list_exhausted(book, self.used_bytes(), self.capacity)
    }

    /// Runs the step. `moment` is read once the counters are locked, so no counter sees time go backwards.
    pub fn run(&self, charges: &mut [Charge], accounts: &Accounts, moment: impl FnOnce() -> Moment) -> Room {
        let mut locked = self.lock(charges.iter().map(|charge| charge.counter));
        let moment = moment();
        let mut overflow = Overflow::default();
        for charge in charges.iter_mut().filter(|charge| charge.touches_counter()) {
            match accounts.get_state(charge.rule, self.used_bytes(), self.capacity) {
                BudgetState::Available => locked.create_counter(charge, accounts, moment),
                state => locked.apply_exhausted_budget(charge, state, accounts, moment, &mut overflow),
            }
        }
        step::run(&mut locked, charges, moment);

        for (id, heap_bytes) in overflow.frozen_windows {
            locked.update(id, |counter| {
                if counter.heap_bytes() > heap_bytes {
                    counter.merge_closest_entries();
                }
            });
        }
        if !overflow.redirected.is_empty() && !charges.iter().any(|charge| charge.refuses() && !charge.shadow) {
            for charge in &overflow.redirected {
                locked.get_shard(charge.counter).record_overflow_spend(charge, moment.now);
            }
        }
        locked.remove_empty(charges.iter().filter(|charge| !charge.is_spent()).map(|charge| charge.counter));
        if overflow.has_uncounted_keys { Room::Full } else { Room::Enough }
    }

    pub fn release(&self, lease: &Lease) {
        let ids = lease.slots.iter().map(|slot| slot.counter);
        let mut locked = self.lock(ids.clone());
        lease.release(&mut locked);
        locked.remove_empty(ids);
    }

    /// `change` gets an empty counter if there is none, and must not add to it.
    pub fn update(&self, id: CounterId, change: impl FnOnce(&mut Counter)) {
        let mut locked = self.lock([id].into_iter());
        locked.update(id, change);
        locked.remove_empty([id].into_iter());
    }

    /// Drops the counters in one shard that decide as fresh ones do, and gives back the memory.
    pub fn sweep(&self, shard: usize, moment: Moment) {
        self.used_bytes.fetch_sub(self.shards[shard % SHARDS].lock().remove_expired(moment), Relaxed);
    }

    /// Always in order of index, so that two calls cannot wait for each other.
    fn lock(&self, counters: impl Iterator<Item = CounterId>) -> Locked<'_> {
        let mut indices: SmallVec<usize, 4> = counters.map(shard::get_index).collect();
        indices.sort_unstable();
        indices.dedup();
        let shards = indices.into_iter().map(|index| (index, self.shards[index].lock())).collect();
        Locked { shards, used_bytes: &self.used_bytes }
    }
}

struct Locked<'a> {
    shards: SmallVec<(usize, MutexGuard<'a, Shard>), 4>,
    used_bytes: &'a AtomicUsize,
}

impl Locked<'_> {
    fn get_shard(&mut self, id: CounterId) -> &mut Shard {
        let shard_index = shard::get_index(id);
        let position = self.shards.partition_point(|(index, _)| *index < shard_index);
        &mut self.shards[position].1
    }

    /// Does nothing if the counter exists. A new counter starts with what its key has spent from an overflow counter.
    fn create_counter(&mut self, charge: &Charge, accounts: &Accounts, moment: Moment) {
        let shard = self.get_shard(charge.counter);
        let Entry::Vacant(entry) = shard.counters.entry(get_key(charge.counter)) else { return };
        let Some(owner) = accounts.get_owner(charge) else { return };
        entry.insert(StoredCounter { counter: Counter::default(), owner: Arc::clone(owner) });
        if let Some(units) = shard.take_overflow_spend(charge, moment) {
            step::run(self, &mut [Charge { action: Action::Settle, units, ..charge.clone() }], moment);
        }
    }

    #[cold]
    fn apply_exhausted_budget(
        &mut self,
        charge: &mut Charge,
        state: BudgetState,
        accounts: &Accounts,
        moment: Moment,
        overflow: &mut Overflow,
    ) {
        let counters = &self.get_shard(charge.counter).counters;
        let get_heap_bytes = |id| counters.get(&get_key(id)).map(|stored| stored.counter.heap_bytes());
        let has_own_counter = get_heap_bytes(charge.counter).is_some();
        let id = if has_own_counter { charge.counter } else { shard::get_overflow_id(charge) };
        let heap_bytes = get_heap_bytes(id);
        let needs_reserve = heap_bytes.is_none() || charge.limit.takes_slots() && charge.action == Action::Take;
        let is_counted = (has_own_counter || charge.failure_mode == FailureMode::Local)
            && !(needs_reserve && state == BudgetState::ReserveExhausted);
        overflow.has_uncounted_keys |= !has_own_counter || !is_counted;
        if !is_counted {
            let is_denied = charge.action == Action::Take && charge.failure_mode != FailureMode::Allow;
            charge.action = if is_denied { Action::Refuse(Fault::StoreFull) } else { Action::Skip };
            return;
        }
        if !has_own_counter {
            if charge.action >= Action::Settle && !charge.limit.takes_slots() {
                overflow.redirected.push(charge.clone());
            }
            charge.counter = id;
            self.create_counter(charge, accounts, moment);
        }
        if let Limit::SlidingWindow { .. } = charge.limit {
            overflow.frozen_windows.push((id, heap_bytes.unwrap_or_default()));
        }
    }

    fn remove_empty(&mut self, ids: impl Iterator<Item = CounterId>) {
        for id in ids {
            let counters = &mut self.get_shard(id).counters;
            if counters.get(&get_key(id)).is_some_and(|stored| stored.counter.is_empty()) {
                counters.remove(&get_key(id));
            }
        }
    }
}

impl Counters for Locked<'_> {
    /// Only a counter that exists keeps the change.
    fn update(&mut self, id: CounterId, change: impl FnOnce(&mut Counter)) {
        let used_bytes = self.used_bytes;
        let Some(stored) = self.get_shard(id).counters.get_mut(&get_key(id)) else {
            return change(&mut Counter::default());
        };
        let bytes_before = count_bytes(&stored.counter);
        change(&mut stored.counter);
        let difference = count_bytes(&stored.counter).wrapping_sub(bytes_before);
        if difference != 0 {
            stored.owner.add_bytes(difference);
            used_bytes.fetch_add(difference, Relaxed);
        }
    }
}
