//! The part of a CircuitBreakerPolicy's status that a RateLimitPolicy lacks.

use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{MicroTime, Time};
use weir_engine::serving::BreakerView;
use weir_engine::snapshot::Policy;
use weir_engine::time::Micros;
use weir_policy::crd::{BreakerStatus, Transition};
use weir_policy::time::timestamp;

use super::{Facts, listed};
use crate::policies::Observed;

/// A failure rate alone is written no more often than this, and less often with many policies.
const RATE_EVERY: Duration = Duration::from_secs(3);
const RATE_EVERY_PER_POLICY: Duration = Duration::from_millis(200);

impl Facts<'_> {
    /// With no replica that runs the breaker, only its past is known.
    pub(super) fn breaker_status(&self, observed: &Observed) -> BreakerStatus {
        let (key, current) = (observed.origin.key(), &observed.status.breaker);
        let mut status = BreakerStatus { transitions: current.transitions.clone(), ..Default::default() };
        let Some(view) = BreakerView::most_open(self.fleet.served(&key)) else {
            return status;
        };
        status.state = Some(view.name());
        status.next_probe_time = view.next_probe.map(|at| Time(timestamp(Micros::from_secs(at.ceil_secs()))));

        let pause = RATE_EVERY.max(RATE_EVERY_PER_POLICY * self.policies.try_into().unwrap_or(u32::MAX));
        let is_due = status.state != current.state || observed.written_at.is_none_or(|at| at.elapsed() >= pause);
        status.failure_rate =
            if is_due { view.failure_percent.map(|it| format!("{it}%")) } else { current.failure_rate.clone() };

        // The list never goes back, since each new item becomes an Event.
        let seen = view.transitions.iter();
        let seen: Vec<_> =
            seen.map(|it| Transition { state: it.to, time: MicroTime(timestamp(it.at)), cause: it.cause }).collect();
        if seen.last().map(|last| &last.time) > status.transitions.last().map(|last| &last.time) {
            status.transitions = seen;
        }
        status
    }

    /// Why some of what it asks for besides its targets is not in force, if any is not.
    pub(super) fn cluster_faults(&self, policy: &Policy) -> Option<String> {
        let placement = self.mesh.clusters.get(&policy.origin.key())?;
        let unwritten = placement.filters.iter().find_map(|key| self.mesh.filters.fault(key));
        Some(listed(placement.gaps.iter().map(|gap| gap.message.clone()).chain(unwritten))).filter(|it| !it.is_empty())
    }
}
