//! The memory that connections hold: their fixed buffers, incomplete requests and unsent responses.
//!
//! Each peer address has a budget, so a pod that opens connections or stalls streams exhausts only its own. If a few
//! peers have taken all of the capacity, the largest is disconnected to make room for those below an equal share.

use std::collections::hash_map::Entry;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;
use weir_engine::fairness::compute_budget;

/// The buffers and tables of an HTTP/2 connection.
const CONNECTION_BYTES: usize = 32 << 10;
/// A connection holds this much for ordinary checks without reserving it. That is brief, so it is not counted.
const UNRESERVED_BYTES: usize = 8 << 10;
/// A reservation changes in steps of this size, so that the shared lock is rarely taken.
const RESERVATION_STEP: usize = 64 << 10;

pub(crate) struct ConnectionBudget {
    capacity: usize,
    connection_count: AtomicUsize,
    /// What all connections keep of their recent responses. It may take an additional eighth of `capacity`.
    receipt_bytes: AtomicUsize,
    usage: Mutex<Usage>,
}

#[derive(Default)]
struct Usage {
    total_bytes: usize,
    by_peer: HashMap<IpAddr, PeerUsage>,
}

#[derive(Default)]
struct PeerUsage {
    bytes: usize,
    eviction: CancellationToken,
}

/// One connection's account.
pub(crate) struct ConnectionMemory {
    budget: Arc<ConnectionBudget>,
    peer: IpAddr,
    /// Once it is cancelled, the connection must close.
    pub eviction: CancellationToken,
    receipt_bytes: AtomicUsize,
    allocated_bytes: AtomicUsize,
    /// Without [`CONNECTION_BYTES`].
    reserved_bytes: AtomicUsize,
}

/// Bytes that count as held until this is dropped.
pub(super) struct Allocation {
    memory: Arc<ConnectionMemory>,
    bytes: usize,
}

impl ConnectionBudget {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, connection_count: 0.into(), receipt_bytes: 0.into(), usage: Mutex::default() }
    }

    /// Returns `None` if `peer` has exhausted its budget.
    pub fn try_open(self: &Arc<Self>, peer: IpAddr) -> Option<Arc<ConnectionMemory>> {
        self.try_reserve(peer, CONNECTION_BYTES).map(|eviction| {
            self.connection_count.fetch_add(1, Relaxed);
            Arc::new(ConnectionMemory {
                budget: Arc::clone(self),
                peer,
                eviction,
                receipt_bytes: 0.into(),
                allocated_bytes: 0.into(),
                reserved_bytes: 0.into(),
            })
        })
    }

    /// Returns the peer's eviction token if `bytes` fit.
    fn try_reserve(&self, peer: IpAddr, bytes: usize) -> Option<CancellationToken> {
        let mut usage = self.usage.lock();
        let peer_bytes = usage.by_peer.get(&peer).map_or(0, |peer| peer.bytes);
        // The next peer may come at any time, so none is ever the only tenant.
        let peer_count = usage.by_peer.len() + 2;
        let equal_share = self.capacity / peer_count;
        let budget = compute_budget(self.capacity, usage.total_bytes - peer_bytes, peer_count);
        if peer_bytes + bytes > budget.max(equal_share) {
            return None;
        }
        if usage.total_bytes + bytes > self.capacity {
            let largest = usage.by_peer.values().max_by_key(|peer| peer.bytes);
            largest.filter(|largest| largest.bytes > equal_share)?.eviction.cancel();
        }
        usage.total_bytes += bytes;
        let peer = usage.by_peer.entry(peer).or_default();
        peer.bytes += bytes;
        Some(peer.eviction.clone())
    }

    fn release(&self, peer: IpAddr, bytes: usize) {
        let mut usage = self.usage.lock();
        usage.total_bytes -= bytes;
        if let Entry::Occupied(mut entry) = usage.by_peer.entry(peer) {
            entry.get_mut().bytes -= bytes;
            if entry.get().bytes == 0 {
                entry.remove();
            }
        }
    }
}

impl ConnectionMemory {
    /// For memory that is already in use. The next [`Self::update_reservation`] decides whether it fits.
    pub(super) fn allocate(self: &Arc<Self>, bytes: usize) -> Allocation {
        self.allocated_bytes.fetch_add(bytes, Relaxed);
        Allocation { memory: Arc::clone(self), bytes }
    }

    /// For a request body. A large one fails early enough to leave a third of the peer's budget for responses and for
    /// small requests, which may be other namespaces' checks or reports.
    pub(super) fn try_allocate(self: &Arc<Self>, bytes: usize) -> Option<Allocation> {
        let allocation = self.allocate(bytes);
        let fits = bytes <= UNRESERVED_BYTES || self.resize_reservation(self.allocated_bytes.load(Relaxed) * 3 / 2);
        fits.then_some(allocation)
    }

    /// Returns false if the connection holds more than its peer's budget allows. Only its own thread may call this.
    pub(super) fn update_reservation(&self) -> bool {
        self.resize_reservation(self.allocated_bytes.load(Relaxed))
    }

    /// Records that this connection's receipts take `bytes`, and returns its budget for them. Idle connections use none.
    pub(super) fn update_receipt_budget(&self, bytes: usize) -> usize {
        let previous_bytes = self.receipt_bytes.swap(bytes, Relaxed);
        let total_bytes = self.budget.receipt_bytes.fetch_add(bytes.wrapping_sub(previous_bytes), Relaxed);
        let connection_count = self.budget.connection_count.load(Relaxed) + 1;
        compute_budget(self.budget.capacity / 8, total_bytes - previous_bytes, connection_count)
    }

    fn resize_reservation(&self, bytes: usize) -> bool {
        let required = bytes.saturating_sub(UNRESERVED_BYTES).next_multiple_of(RESERVATION_STEP);
        let reserved = self.reserved_bytes.load(Relaxed);
        if required > reserved && self.budget.try_reserve(self.peer, required - reserved).is_none() {
            return false;
        }
        if required < reserved {
            self.budget.release(self.peer, reserved - required);
        }
        self.reserved_bytes.store(required, Relaxed);
        true
    }
}

impl Drop for ConnectionMemory {
    fn drop(&mut self) {
        self.budget.release(self.peer, CONNECTION_BYTES + self.reserved_bytes.load(Relaxed));
        self.budget.receipt_bytes.fetch_sub(self.receipt_bytes.load(Relaxed), Relaxed);
        self.budget.connection_count.fetch_sub(1, Relaxed);
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        self.memory.allocated_bytes.fetch_sub(self.bytes, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peer_that_exhausts_its_budget_leaves_capacity_for_others_and_releases_all_on_close() {
        let budget = Arc::new(ConnectionBudget::new(100 * CONNECTION_BYTES));
        let [greedy, other] = [1, 2].map(|host| IpAddr::from([127, 0, 0, host]));
        let connections: Vec<_> = std::iter::from_fn(|| budget.try_open(greedy)).collect();
        assert_eq!(connections.len(), 80);
        assert!(connections[0].try_allocate(100_000).is_none());
        assert!(budget.try_open(other).unwrap().try_allocate(100_000).is_some());
        drop(connections);
        assert_eq!(budget.usage.lock().total_bytes, 0);
    }

    #[test]
    fn peers_that_fill_the_capacity_are_evicted_for_one_below_an_equal_share() {
        let budget = Arc::new(ConnectionBudget::new(1000 * CONNECTION_BYTES));
        let open_connections = |host, count| -> Vec<_> {
            (0..count).map_while(|_| budget.try_open(IpAddr::from([127, 0, 0, host]))).collect()
        };
        let greedy = [open_connections(1, 1000), open_connections(2, 190)];
        assert!(!greedy[0][0].eviction.is_cancelled());
        let proxy = open_connections(3, 100);
        assert_eq!(proxy.len(), 100);
        assert_eq!([&greedy[0], &greedy[1], &proxy].map(|peer| peer[0].eviction.is_cancelled()), [true, false, false]);
    }

    #[test]
    fn idle_connections_do_not_shrink_the_receipt_budget_of_a_busy_one() {
        let budget = Arc::new(ConnectionBudget::new(10_000 * CONNECTION_BYTES));
        let connections: Vec<_> = (0..4000).filter_map(|_| budget.try_open([127, 0, 0, 1].into())).collect();
        assert_eq!(connections[0].update_receipt_budget(1000), 1000 * CONNECTION_BYTES);
    }
}
