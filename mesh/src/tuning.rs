//! The settings of a CircuitBreakerPolicy that go into a proxy's clusters.

use serde_json::{Value, json};
use weir_engine::breaker::{Outliers, Pool};
use weir_engine::snapshot::{Mode, Policy};

use crate::duration;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tuning {
    Outliers(Outliers),
    Pool(Pool),
}

impl Tuning {
    /// None for a policy in shadow, which changes no traffic.
    pub fn all_of(policy: &Policy) -> impl Iterator<Item = Self> {
        let enforced = policy.breaker().filter(|(rule, _)| rule.mode == Mode::Enforce);
        enforced.into_iter().flat_map(|(_, it)| [it.outliers.map(Self::Outliers), it.pool.map(Self::Pool)]).flatten()
    }

    /// The field that users write.
    pub fn name(self) -> &'static str {
        match self {
            Self::Outliers(_) => "outlierDetection",
            Self::Pool(_) => "connectionPool",
        }
    }

    /// Fields of a cluster.
    pub fn to_json(self) -> Value {
        match self {
            Self::Outliers(outliers) => json!({
                "outlier_detection": {
                    "consecutive_5xx": outliers.consecutive_errors,
                    "enforcing_consecutive_5xx": 100,
                    "enforcing_success_rate": 0,
                    "base_ejection_time": duration(outliers.eject_for),
                    "max_ejection_percent": outliers.max_ejected_percent,
                    "interval": "1s",
                },
                // By default, Envoy goes back to the ejected endpoints once they are half of all.
                "common_lb_config": {"healthy_panic_threshold": {"value": 0}},
            }),
            Self::Pool(pool) => {
                // What is left out would fall to Envoy's low defaults.
                let [connections, pending, requests] =
                    [pool.connections, pool.pending_requests, pool.requests].map(|most| most.unwrap_or(u32::MAX));
                json!({"circuit_breakers": {"thresholds": [{
                    "max_connections": connections,
                    "max_pending_requests": pending,
                    "max_requests": requests,
                    "max_retries": u32::MAX,
                    "track_remaining": true,
                }]}})
            }
        }
    }
}
