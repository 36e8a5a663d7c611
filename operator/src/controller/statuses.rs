//! The controller's last step: it evaluates the queued statuses, and writes those that have changed.

use k8s_openapi::jiff::Timestamp;
use tokio::time::Instant;

use super::{Completion, Controller};
use crate::policies::PolicyKey;
use crate::status::{Facts, Status};
use crate::status_queue::Priority;
use crate::writes::{BATCH, WriteError};
use crate::{RETRY, report};

/// Bounds the time between two polls of the watches.
const MAX_EVALUATIONS: usize = 200;

pub(super) struct StatusWrite {
    key: PolicyKey,
    uid: String,
    /// The status and the object's new resource version.
    result: Result<(Status, Option<String>), WriteError>,
}

impl Controller {
    pub(super) fn queue_status(&mut self, key: PolicyKey) {
        match self.policies.get_mut(&key) {
            Some(policy) if policy.switches.is_empty() && policy.status.policy.switches.is_empty() => {
                self.status_queue.push(key, Priority::Changed);
            }
            Some(_) => self.status_queue.push(key, Priority::Switch),
            None => self.gauges.remove(&key),
        }
    }

    /// Returns whether more statuses can be evaluated at once.
    pub(super) fn start_status_writes(&mut self) -> bool {
        for key in std::mem::take(&mut self.policies.changed_keys).into_iter().chain(self.status_queue.take_deferred())
        {
            self.queue_status(key);
        }
        let Some(fleet) = &self.fleet else { return false };
        self.status_queue.start_sweep(self.policies.list_keys());
        let facts = Facts { mesh: &self.mesh, fleet, policies: self.policies.len(), now: Timestamp::now() };
        for _ in 0..MAX_EVALUATIONS {
            // Switches have reserved permits, so that slow writes of other statuses do not delay a command.
            let lowest = if self.status_write_count < BATCH { Priority::Sweep } else { Priority::Switch };
            let next = (self.status_write_count < 2 * BATCH).then(|| self.status_queue.pop(lowest));
            let Some(key) = next.flatten() else { return false };
            let Some(policy) = self.policies.get_mut(&key) else { continue };
            let is_settled = !policy.is_writing_status
                && policy.retry_at.is_none_or(|at| at <= Instant::now())
                && self.store.is_stored(&key.namespace)
                && facts.is_mesh_settled(policy);
            let Some(status) = is_settled.then(|| facts.status_of(policy)).flatten() else {
                self.status_queue.defer(key);
                continue;
            };
            self.gauges.update(policy, fleet);
            if status != policy.status {
                policy.is_writing_status = true;
                self.status_write_count += 1;
                let writing = report::write(self.client.clone(), policy, status);
                let (writes, uid) = (self.writes.clone(), policy.origin.uid.clone());
                self.tasks.spawn(async move {
                    Completion::Status(StatusWrite { key, uid, result: writes.run(writing).await }.into())
                });
            }
        }
        true
    }

    pub(super) fn complete_status_write(&mut self, StatusWrite { key, uid, result }: StatusWrite) {
        self.status_write_count -= 1;
        let Some(policy) = self.policies.get_mut(&key).filter(|policy| policy.origin.uid == uid) else { return };
        policy.is_writing_status = false;
        match result {
            Ok((status, version)) => {
                policy.set_status(status, version.as_deref());
                policy.written_at = Some(Instant::now());
            }
            Err(error) => {
                tracing::warn!(%error, policy = policy.origin.full_name(), "cannot write status; trying again");
                policy.retry_at = Some(Instant::now() + RETRY);
            }
        }
        self.queue_status(key);
    }
}
