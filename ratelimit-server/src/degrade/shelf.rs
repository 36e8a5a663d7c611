//! The last good replies, in this process and in Redis.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use foldhash::HashMap;
use parking_lot::Mutex;
use prost::Message;
use weir_engine::fairness::NamespaceId;
use weir_engine::rulebook::ActiveRule;
use weir_engine::time::Micros;

use crate::proto::rate_limit_response::HeaderValue;
use crate::shared::SharedStore;

/// About what an entry takes beside its reply.
const ENTRY_BYTES: usize = 400;
/// A key is asked of Redis, and of the proxies, no more often than this.
const PAUSE: Micros = Micros::SECOND;
const MAX_ASKS_PER_SECOND: u32 = 200;
/// A reply is taken again when this fraction of its longest use has gone.
const RENEWALS: u64 = 4;

/// In Redis it is a stored format.
#[derive(Clone, Message)]
pub(super) struct Kept {
    #[prost(uint64, tag = "1")]
    pub micros: u64,
    #[prost(message, repeated, tag = "2")]
    pub headers: Vec<HeaderValue>,
    #[prost(bytes = "bytes", tag = "3")]
    pub body: Bytes,
}

#[derive(Default)]
struct Entry {
    kept: Option<Kept>,
    /// When Redis was last asked for it.
    fetched: Micros,
    /// No proxy is asked for it before this.
    ask_after: Micros,
    /// It was asked for again, so it outlasts those that were not.
    is_wanted: bool,
}

/// One namespace's entries.
#[derive(Default)]
struct Partition {
    all: HashMap<u128, Entry>,
    oldest_first: VecDeque<u128>,
    bytes: usize,
}

#[derive(Default)]
struct Entries {
    partitions: HashMap<NamespaceId, Partition>,
    bytes: usize,
    max_bytes: usize,
    /// A second, and how many new replies each policy has asked for in it.
    asks: (u64, HashMap<u64, u32>),
}

/// The policy that an entry belongs to.
#[derive(Clone, Copy)]
pub(super) struct CacheOwner {
    pub namespace: NamespaceId,
    pub policy: u64,
}

pub(crate) struct Shelf {
    store: Option<Arc<SharedStore>>,
    entries: Mutex<Entries>,
}

impl From<&ActiveRule> for CacheOwner {
    fn from(active: &ActiveRule) -> Self {
        Self { namespace: active.namespace_id, policy: active.policy_id }
    }
}

impl Entry {
    fn count_bytes(&self) -> usize {
        ENTRY_BYTES + self.kept.as_ref().map_or(0, Message::encoded_len)
    }
}

impl Partition {
    /// Evicts the oldest entry that has not been used since it was last considered. Returns its size.
    fn evict_entry(&mut self) -> usize {
        while let Some((name, oldest)) = self.oldest_first.pop_front().and_then(|name| self.all.remove_entry(&name)) {
            if !oldest.is_wanted {
                self.bytes -= oldest.count_bytes();
                return oldest.count_bytes();
            }
            self.oldest_first.push_back(name);
            self.all.insert(name, Entry { is_wanted: false, ..oldest });
        }
        0
    }
}

impl Entries {
    fn get_mut(&mut self, namespace: NamespaceId, name: u128) -> Option<&mut Entry> {
        self.partitions.get_mut(&namespace)?.all.get_mut(&name)
    }

    /// Evicts from the namespace that holds the most, so a flood in one displaces only its own entries.
    fn change(&mut self, namespace: NamespaceId, name: u128, change: impl FnOnce(&mut Entry)) {
        let partition = self.partitions.entry(namespace).or_default();
        let bytes_before = partition.all.get(&name).map_or(0, Entry::count_bytes);
        let entry = partition.all.entry(name).or_insert_with(|| {
            partition.oldest_first.push_back(name);
            Entry::default()
        });
        change(entry);
        partition.bytes = partition.bytes + entry.count_bytes() - bytes_before;
        self.bytes = self.bytes + entry.count_bytes() - bytes_before;
        while self.bytes > self.max_bytes
            && let Some(largest) = self.partitions.values_mut().max_by_key(|partition| partition.bytes)
        {
            self.bytes -= largest.evict_entry();
            if largest.all.len() < largest.all.capacity() / 4 {
                largest.all.shrink_to_fit();
                largest.oldest_first.shrink_to_fit();
            }
        }
    }
}

impl Shelf {
    pub fn new(store: Option<Arc<SharedStore>>, max_bytes: usize) -> Self {
        Self { store, entries: Entries { max_bytes, ..Entries::default() }.into() }
    }

    /// Whether to ask the proxy for this request's reply. `names` are its own key, and the one for a public reply.
    pub(super) fn wants(&self, CacheOwner { namespace, policy }: CacheOwner, names: [u128; 2], now: Micros) -> bool {
        let (entries, second) = (&mut *self.entries.lock(), now.0 / Micros::SECOND.0);
        let (mut is_due, mut is_renewal) = (true, false);
        for name in names {
            if let Some(entry) = entries.get_mut(namespace, name) {
                entry.is_wanted = entry.kept.is_some();
                (is_due, is_renewal) = (is_due && entry.ask_after <= now, is_renewal || entry.is_wanted);
            }
        }
        if std::mem::replace(&mut entries.asks.0, second) != second {
            entries.asks.1.clear();
        }
        let asked = entries.asks.1.entry(policy).or_default();
        let wants = is_due && (is_renewal || *asked < MAX_ASKS_PER_SECOND);
        if wants {
            *asked += u32::from(!is_renewal);
            entries.change(namespace, names[0], |entry| entry.ask_after = now + PAUSE);
        }
        wants
    }

    pub(super) async fn keep(
        &self,
        CacheOwner { namespace, policy }: CacheOwner,
        name: u128,
        kept: Kept,
        max_age: Micros,
    ) {
        let (bytes, ask_after) = (kept.encode_to_vec(), Micros(kept.micros + max_age.0 / RENEWALS));
        self.entries.lock().change(namespace, name, |entry| (entry.kept, entry.ask_after) = (Some(kept), ask_after));
        if let Some(store) = &self.store {
            store.keep_reply(policy, name, &bytes, max_age).await;
        }
    }

    /// The newer of the replies under these names.
    pub(super) async fn find(
        &self,
        CacheOwner { namespace, policy }: CacheOwner,
        names: [u128; 2],
        now: Micros,
        patience: Duration,
    ) -> Option<Kept> {
        let is_due = self.entries.lock().get_mut(namespace, names[0]).is_none_or(|entry| entry.fetched + PAUSE <= now);
        if let Some(store) = self.store.as_ref().filter(|_| is_due)
            && let Some(found) = store.replies(policy, names, patience).await
        {
            let mut entries = self.entries.lock();
            for (name, bytes) in names.into_iter().zip(found) {
                let theirs = bytes.and_then(|bytes| Kept::decode(Bytes::from(bytes)).ok());
                entries.change(namespace, name, |entry| {
                    entry.kept = entry.kept.take().into_iter().chain(theirs).max_by_key(|it| it.micros);
                    entry.fetched = now;
                });
            }
        }
        let mut entries = self.entries.lock();
        let found = names.iter().filter_map(|name| {
            let entry = entries.get_mut(namespace, *name)?;
            entry.is_wanted = entry.kept.is_some();
            entry.kept.clone()
        });
        found.max_by_key(|it| it.micros)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MAX_BYTES: usize = 64 << 20;

    fn build_owner(index: u32) -> CacheOwner {
        CacheOwner { namespace: NamespaceId(index), policy: index.into() }
    }

    #[tokio::test]
    async fn a_flood_of_new_replies_is_bounded_and_displaces_none_that_is_in_use() {
        let (shelf, now) = (Shelf::new(None, MAX_BYTES), Micros::DAY);
        let reply = Kept { micros: now.0, headers: vec![], body: vec![0; 100_000].into() };
        shelf.keep(build_owner(2), 7000, reply.clone(), Micros::MINUTE).await;
        for name in 1..5000 {
            shelf.keep(build_owner(0), name, reply.clone(), Micros::MINUTE).await;
            assert!(!shelf.wants(build_owner(0), [1, 0], now));
        }
        assert!(shelf.entries.lock().bytes <= MAX_BYTES);
        assert!(shelf.find(build_owner(0), [1, 0], now, Duration::ZERO).await.is_some());
        assert!(shelf.find(build_owner(0), [2, 0], now, Duration::ZERO).await.is_none());
        assert!(shelf.find(build_owner(2), [7000, 0], now, Duration::ZERO).await.is_some(), "another namespace");

        let later = now + Micros::MINUTE;
        assert_eq!((9000..9999).filter(|&name| shelf.wants(build_owner(0), [name, 0], later)).count(), 200);
        assert!(shelf.wants(build_owner(0), [1, 0], later) && shelf.wants(build_owner(1), [8000, 0], later));
    }
}
