//! When a proxy last called for each policy, and what the replica reports about each policy.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use foldhash::HashMap;
use weir_engine::rulebook::{Door, Rulebook};
use weir_engine::serving::Served;
use weir_engine::snapshot::Snapshot;
use weir_engine::time::Micros;

use crate::breakers::Breakers;
use crate::degrade::Levels;

/// Seconds on the monotonic clock, or zero for never.
type Stamp = Arc<AtomicU64>;

struct PolicyEntry {
    id: u64,
    revision: String,
    unsupported: Option<String>,
    stamps: Vec<Stamp>,
}

pub(crate) struct Callers {
    /// In the order of the rulebook's doors.
    stamps: Vec<Stamp>,
    by_door: HashMap<Door, Stamp>,
    /// By the policy's key.
    policies: BTreeMap<String, PolicyEntry>,
}

impl Callers {
    pub fn new(snapshot: &Snapshot, book: &Rulebook, previous: Option<&Self>) -> Self {
        let kept = |door| previous.and_then(|previous| previous.by_door.get(door)).cloned().unwrap_or_default();
        let stamps: Vec<Stamp> = book.doors().iter().map(kept).collect();
        let by_door: HashMap<_, _> = book.doors().iter().cloned().zip(stamps.iter().cloned()).collect();
        let policies = snapshot.policies.iter().map(|policy| {
            let stamps = Door::all_of(policy).filter_map(|door| by_door.get(&door).cloned()).collect();
            let entry =
                PolicyEntry { id: policy.origin.id(), revision: snapshot.revision(policy), unsupported: None, stamps };
            (policy.origin.key(), entry)
        });
        let mut policies: BTreeMap<_, _> = policies.collect();
        for unsupported in &snapshot.unsupported {
            let create_entry = || PolicyEntry { id: 0, revision: String::new(), unsupported: None, stamps: Vec::new() };
            let entry = policies.entry(unsupported.key.clone()).or_insert_with(create_entry);
            // An earlier version may be active, and may have the same generation.
            entry.revision.clear();
            entry.unsupported = Some(unsupported.cause.clone());
        }
        Self { stamps, by_door, policies }
    }

    pub fn saw(&self, doors: &[usize], now: Micros) {
        let second = now.0 / Micros::SECOND.0;
        // Read first, so that threads do not fight over the cache line.
        for stamp in doors.iter().map(|&door| &self.stamps[door]).filter(|stamp| stamp.load(Relaxed) < second) {
            stamp.store(second, Relaxed);
        }
    }

    pub fn contains_policy(&self, key: &str) -> bool {
        self.policies.contains_key(key)
    }

    /// `utc_offset_seconds` is UTC minus the monotonic clock.
    pub fn list_statuses(
        &self,
        breakers: &Breakers,
        levels: &Levels,
        utc_offset_seconds: i64,
    ) -> impl ExactSizeIterator<Item = (&String, Served)> {
        self.policies.iter().map(move |(key, entry)| {
            let last_called = entry.stamps.iter().map(|stamp| stamp.load(Relaxed)).max().filter(|&second| second > 0);
            let served = Served {
                revision: entry.revision.clone(),
                unsupported: entry.unsupported.clone(),
                last_called: last_called.map(|second| second.saturating_add_signed(utc_offset_seconds)),
                breaker: breakers.view(entry.id),
                level: levels.view(entry.id),
            };
            (key, served)
        })
    }
}
