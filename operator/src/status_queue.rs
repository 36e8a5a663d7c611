//! The order in which statuses are evaluated and written.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use tokio::time::Instant;
use weir_engine::fairness::FairQueue;

use crate::policies::PolicyKey;

const MIN_SWEEP_INTERVAL: Duration = Duration::from_millis(250);
/// About twenty times the cost of evaluating a status.
const SWEEP_INTERVAL_PER_POLICY: Duration = Duration::from_micros(250);
const RETRY_INTERVAL_PER_POLICY: Duration = Duration::from_micros(25);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Priority {
    /// A command waits for the status of a policy with a switch.
    Switch,
    Changed,
    Sweep,
}

/// Within each priority, the namespaces are served round-robin.
pub(crate) struct StatusQueue {
    queues: [FairQueue<String, PolicyKey>; 3],
    /// A key that has been raised to a higher priority is also in the lower queue, where it is skipped.
    priorities: HashMap<PolicyKey, Priority>,
    /// The policies whose status waits for a plan or a write.
    deferred: HashSet<PolicyKey>,
    retry_at: Instant,
    sweep_at: Instant,
}

impl StatusQueue {
    pub fn new() -> Self {
        let now = Instant::now();
        Self {
            queues: Default::default(),
            priorities: HashMap::new(),
            deferred: HashSet::new(),
            retry_at: now,
            sweep_at: now,
        }
    }

    pub fn push(&mut self, key: PolicyKey, priority: Priority) {
        if self.priorities.get(&key).is_none_or(|queued| priority < *queued) {
            self.priorities.insert(key.clone(), priority);
            self.queues[priority as usize].push(key.namespace.clone(), key);
        }
    }

    /// Returns the next key that has at least the priority `lowest`.
    pub fn pop(&mut self, lowest: Priority) -> Option<PolicyKey> {
        let mut keys = std::iter::from_fn(|| self.queues[..=lowest as usize].iter_mut().find_map(FairQueue::pop));
        keys.find(|key| self.priorities.remove(key).is_some())
    }

    pub fn defer(&mut self, key: PolicyKey) {
        self.deferred.insert(key);
    }

    /// Returns the deferred keys, less often the more there are.
    pub fn take_deferred(&mut self) -> HashSet<PolicyKey> {
        if Instant::now() < self.retry_at {
            return HashSet::new();
        }
        self.retry_at = Instant::now() + RETRY_INTERVAL_PER_POLICY * self.deferred.len().try_into().unwrap_or(u32::MAX);
        std::mem::take(&mut self.deferred)
    }

    /// For a change that may affect every status.
    pub fn request_sweep(&mut self) {
        self.sweep_at = Instant::now();
    }

    /// Queues all of `keys` if a sweep is due. A sweep finds the statuses that time alone has changed.
    pub fn start_sweep(&mut self, keys: impl Iterator<Item = PolicyKey>) {
        if self.sweep_at <= Instant::now() && self.queues[Priority::Sweep as usize].is_empty() {
            let mut interval = Duration::ZERO;
            for key in keys {
                self.push(key, Priority::Sweep);
                interval += SWEEP_INTERVAL_PER_POLICY;
            }
            self.sweep_at = Instant::now() + interval.max(MIN_SWEEP_INTERVAL);
        }
    }
}
