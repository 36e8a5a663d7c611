//! An answer that is decided, and not yet sent.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use prometheus_client::metrics::gauge::Gauge;
use smallvec::SmallVec;
use weir_engine::limit::Limit;
use weir_engine::rulebook::Rulebook;
use weir_engine::step::Charge;
use weir_engine::time::Micros;

/// Namespaces, policies and keys are counted in so many tallies, by their digests. Those that share one share a
/// little room.
const TALLIES: usize = 1 << 16;
/// A namespace may have this many times as many waiting calls as there are free places.
const NAMESPACE_FACTOR: u32 = 4;

/// The calls that wait in leaky buckets. A policy may have as many as there are free places, and a key half as many.
/// So however many flood it, there is room for the next.
pub(crate) struct WaitingRoom {
    capacity: u32,
    total: AtomicU32,
    tallies: Box<[AtomicU32]>,
    /// Also counts the answers that wait for a refund.
    gauge: Gauge,
}

/// For each of a call's leaky buckets, the tallies of its namespace, its policy and its key.
pub(crate) type Queues = SmallVec<[usize; 3], 1>;

pub(crate) fn queues(charges: &[Charge], book: &Rulebook) -> Queues {
    let tally = |digest: u128| (digest % TALLIES as u128) as usize;
    let paced = charges.iter().filter(|charge| matches!(charge.limit, Limit::LeakyBucket { .. }));
    let digests = paced.map(|it| [it.namespace_id.0.into(), book.rules()[it.rule].policy_id.into(), it.counter.0]);
    digests.map(|digests| digests.map(tally)).collect()
}

impl WaitingRoom {
    pub fn new(capacity: usize, gauge: Gauge) -> Self {
        let tallies = (0..TALLIES).map(|_| 0.into()).collect();
        Self { capacity: capacity.try_into().unwrap_or(u32::MAX), total: 0.into(), tallies, gauge }
    }

    pub fn has_room(&self, queues: &Queues) -> bool {
        let free = self.capacity.saturating_sub(self.total.load(Relaxed));
        let count = |tally: usize| self.tallies[tally].load(Relaxed);
        queues.iter().all(|&[namespace, policy, key]| {
            count(namespace) / NAMESPACE_FACTOR < free && count(policy) < free && count(key) < free / 2
        })
    }

    fn change(&self, queues: &Queues, by: i32) {
        let own = queues.as_flattened().iter().map(|&tally| &self.tallies[tally]);
        for count in own.chain((!queues.is_empty()).then_some(&self.total)) {
            count.fetch_add(by.cast_unsigned(), Relaxed);
        }
        self.gauge.inc_by(by.into());
    }
}

pub(crate) struct Held {
    room: Arc<WaitingRoom>,
    /// For its turn in a leaky bucket, or for a refund to reach every replica.
    wait: Micros,
    queues: Queues,
}

impl Held {
    pub fn new(room: &Arc<WaitingRoom>, wait: Micros, queues: Queues) -> Self {
        room.change(&queues, 1);
        Self { room: Arc::clone(room), wait, queues }
    }

    pub async fn wait(self) {
        tokio::time::sleep(self.wait.into()).await;
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        self.room.change(&self.queues, -1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_on_one_key_or_on_all_of_a_policys_keys_leaves_room_for_others() {
        let room = WaitingRoom::new(40_000, Gauge::default());
        let admit = |queue| {
            let queues = Queues::from([queue]);
            room.has_room(&queues).then(|| room.change(&queues, 1)).is_some()
        };
        assert_eq!((0..50_000).filter(|_| admit([50, 0, 1])).count(), 13_333);
        assert!(admit([50, 0, 2]));
        for policy in 3..9 {
            assert!((0..50_000).filter(|key| admit([50 + policy, policy, 100 + key % 5000])).count() > 100);
        }
        assert!(room.total.load(Relaxed) < 40_000);
    }

    #[test]
    fn a_flood_on_all_policies_of_a_namespace_leaves_capacity_for_other_namespaces() {
        let room = WaitingRoom::new(40_000, Gauge::default());
        for queues in (0..50_000).map(|index| Queues::from([[0, 2 + index % 1000, 2000 + index]])) {
            if room.has_room(&queues) {
                room.change(&queues, 1);
            }
        }
        assert_eq!(room.total.load(Relaxed), 32_000);
        assert!(room.has_room(&Queues::from([[1, 1500, 1501]])));
    }
}
