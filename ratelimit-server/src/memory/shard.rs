//! One table of counters, and the keys that have spent from its overflow counters.

use std::collections::HashMap;
use std::hash::{BuildHasherDefault, Hasher};
use std::sync::Arc;

use weir_engine::counter::Counter;
use weir_engine::digest::CounterId;
use weir_engine::limit::Moment;
use weir_engine::step::Charge;
use weir_engine::time::Micros;

use super::KEY_BYTES;
use super::accounts::Owner;

/// Many small tables: growing or sweeping one delays few checks, and only briefly.
pub(crate) const SHARDS: usize = 256 * SHARE_STARTS.len();
/// An id's first byte picks a group of shards, and its second byte one of these unequal shares. Equal shards would all
/// double at once, and leave every table half empty and every old one unused.
const SHARE_STARTS: [u8; 4] = [0, 48, 106, 175];
/// The load limit of a table of 256 buckets. The tables of all shards then take about 4 MiB.
const MAX_OVERFLOW_SPENDERS: usize = 224;

/// The low half of a counter's id. With the 10 bits that select the shard, the chance that any two of 10 million
/// counters collide is 3e-9, and the digest is keyed, so a client cannot aim for it.
pub(super) type ShardKey = u64;
type Table<Value> = HashMap<ShardKey, Value, BuildHasherDefault<IdentityHasher>>;

pub(super) struct StoredCounter {
    pub counter: Counter,
    pub owner: Arc<Owner>,
}

#[derive(Default)]
pub(super) struct Shard {
    pub counters: Table<StoredCounter>,
    /// The units that each key without a counter has spent from an overflow counter.
    overflow_spenders: Table<u64>,
    overflow_expires_at: Micros,
}

#[expect(clippy::cast_possible_truncation, reason = "the low bits are the key")]
pub(super) fn get_key(id: CounterId) -> ShardKey {
    id.0 as u64
}

pub(super) fn get_index(id: CounterId) -> usize {
    let [group, share, ..] = id.0.to_be_bytes();
    usize::from(group) * SHARE_STARTS.len() + SHARE_STARTS[1..].iter().filter(|&&start| start <= share).count()
}

/// The counter that a limit's new keys in one shard share while their budget is exhausted.
pub(super) fn get_overflow_id(charge: &Charge) -> CounterId {
    let mut id = (!charge.limit_id).to_be_bytes();
    id[0] = charge.counter.0.to_be_bytes()[0];
    id[1] = SHARE_STARTS[get_index(charge.counter) % SHARE_STARTS.len()];
    CounterId(u128::from_be_bytes(id))
}

/// Zero for an empty counter, which is not kept.
pub(super) fn count_bytes(counter: &Counter) -> usize {
    KEY_BYTES * (usize::from(!counter.is_empty()) + counter.heap_bytes().div_ceil(KEY_BYTES))
}

impl Shard {
    pub fn record_overflow_spend(&mut self, charge: &Charge, now: Micros) {
        let key = get_key(charge.counter);
        if self.overflow_spenders.len() < MAX_OVERFLOW_SPENDERS || self.overflow_spenders.contains_key(&key) {
            let units = self.overflow_spenders.entry(key).or_default();
            *units = units.saturating_add(charge.units);
            self.overflow_expires_at = self.overflow_expires_at.max(now + charge.limit.memory());
        }
    }

    /// Removes and returns the units that the key of `charge` has spent from its overflow counter, and that still count.
    pub fn take_overflow_spend(&mut self, charge: &Charge, moment: Moment) -> Option<u64> {
        if self.overflow_spenders.is_empty() {
            return None;
        }
        let units = self.overflow_spenders.remove(&get_key(charge.counter))?;
        let mut overflow = self.counters.get(&get_key(get_overflow_id(charge)))?.counter.clone();
        Some(units.min(charge.limit.used(&mut overflow, moment.for_limit(charge.limit).now)))
    }

    /// Removes the counters that decide as empty ones do. Returns the bytes that this frees.
    pub fn remove_expired(&mut self, moment: Moment) -> usize {
        let (now, utc_now) = (moment.now, moment.utc_now());
        let is_expired = |stored: &StoredCounter| {
            let expires_at = stored.counter.expires();
            // The first test avoids reading the owner of most counters.
            expires_at <= now.max(utc_now) && expires_at <= if stored.owner.follows_utc { utc_now } else { now }
        };
        let mut freed_bytes = 0;
        for (_, stored) in self.counters.extract_if(|_, stored| is_expired(stored)) {
            let bytes = count_bytes(&stored.counter);
            stored.owner.add_bytes(bytes.wrapping_neg());
            freed_bytes += bytes;
        }
        if self.counters.len() < self.counters.capacity() / 4 {
            self.counters.shrink_to_fit();
        }
        if self.overflow_expires_at <= now {
            self.overflow_spenders = Table::default();
        }
        freed_bytes
    }
}

/// A key is already part of a keyed digest.
#[derive(Default)]
pub(super) struct IdentityHasher(u64);

impl Hasher for IdentityHasher {
    fn write(&mut self, bytes: &[u8]) {
        self.0 = bytes.iter().fold(self.0, |hash, &byte| hash.rotate_left(8) ^ u64::from(byte));
    }

    fn write_u64(&mut self, key: u64) {
        self.0 = key;
    }

    fn finish(&self) -> u64 {
        self.0
    }
}
