//! Scheduling of the checks that need more than the base work limit.
//!
//! Each namespace's expensive checks run one at a time on each thread, with a pause as long as the work after each. They
//! therefore use at most half of a thread, and all other checks are answered in between. Its policies are served
//! round-robin.

use std::cell::RefCell;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use foldhash::HashMap;
use tokio::sync::{Mutex, Semaphore};
use weir_engine::fairness::NamespaceId;

/// What the waiting checks of one namespace on one thread may hold.
const MAX_QUEUED_BYTES: usize = 16 << 20;
/// A waiting check's task and HTTP/2 stream.
const CHECK_OVERHEAD_BYTES: usize = 4 << 10;
/// The timer's resolution. Shorter pauses accumulate.
const MIN_PAUSE: Duration = Duration::from_millis(1);

pub(super) struct WorkQueue {
    free_bytes: Semaphore,
    next_start: Mutex<Instant>,
    by_policy: parking_lot::Mutex<HashMap<u64, Weak<PolicyQueue>>>,
}

/// Only the check that holds `head` waits for the namespace's turn.
struct PolicyQueue {
    free_bytes: Semaphore,
    head: Mutex<()>,
}

thread_local! {
    static QUEUES: RefCell<HashMap<NamespaceId, Arc<WorkQueue>>> = RefCell::default();
}

/// Returns the calling thread's queue for `namespace`.
pub(super) fn get_queue(namespace: NamespaceId) -> Arc<WorkQueue> {
    QUEUES.with_borrow_mut(|queues| {
        if !queues.contains_key(&namespace) {
            queues.retain(|_, queue| Arc::strong_count(queue) > 1 || queue.is_pausing());
        }
        let create_queue = || WorkQueue {
            free_bytes: Semaphore::new(MAX_QUEUED_BYTES),
            next_start: Instant::now().into(),
            by_policy: parking_lot::Mutex::default(),
        };
        Arc::clone(queues.entry(namespace).or_insert_with(|| create_queue().into()))
    })
}

impl WorkQueue {
    fn is_pausing(&self) -> bool {
        self.next_start.try_lock().is_ok_and(|next_start| *next_start > Instant::now())
    }

    fn get_policy_queue(&self, policy_id: u64) -> Arc<PolicyQueue> {
        let mut by_policy = self.by_policy.lock();
        by_policy.get(&policy_id).and_then(Weak::upgrade).unwrap_or_else(|| {
            let queue =
                Arc::new(PolicyQueue { free_bytes: Semaphore::new(MAX_QUEUED_BYTES / 2), head: Mutex::new(()) });
            by_policy.retain(|_, queue| queue.strong_count() > 0);
            by_policy.insert(policy_id, Arc::downgrade(&queue));
            queue
        })
    }

    /// Runs `work` in its turn. Returns `None` if the queue is full, or if the turn does not come within `max_wait`.
    ///
    /// `work` also returns its work units, which count if they stand for more time than it took here.
    pub async fn run<T>(
        &self,
        policy_id: u64,
        request_bytes: usize,
        max_wait: Duration,
        work: impl FnOnce() -> (T, usize),
    ) -> Option<T> {
        let bytes = u32::try_from(CHECK_OVERHEAD_BYTES + request_bytes).ok()?;
        let policy_queue = self.get_policy_queue(policy_id);
        let _policy_permit = policy_queue.free_bytes.try_acquire_many(bytes).ok()?;
        let _permit = self.free_bytes.try_acquire_many(bytes).ok()?;
        let waiting = async { (policy_queue.head.lock().await, self.next_start.lock().await) };
        let (_head, mut next_start) = tokio::time::timeout(max_wait, waiting).await.ok()?;
        if *next_start > Instant::now() + MIN_PAUSE {
            tokio::time::sleep_until((*next_start).into()).await;
        }
        let started = Instant::now();
        let (result, work_units) = work();
        *next_start = started.max(*next_start) + 2 * started.elapsed().max(Duration::from_nanos(work_units as u64));
        Some(result)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_policy_with_a_backlog_does_not_delay_its_sibling() {
        let (queue, order) = (get_queue(NamespaceId(1)), RefCell::new(Vec::new()));
        let run_check = |policy_id| {
            let order = &order;
            queue.run(policy_id, 0, Duration::MAX, move || (order.borrow_mut().push(policy_id), 2_000_000))
        };
        futures::future::join_all([1; 20].into_iter().chain([2]).map(run_check)).await;
        assert_eq!((order.borrow().len(), order.borrow().last()), (21, Some(&1)));
    }
}
