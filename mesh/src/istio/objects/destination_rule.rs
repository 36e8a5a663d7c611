//! Which of a breaker's settings a DestinationRule has too.

use serde::Deserialize;
use serde::de::IgnoredAny;

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct DestinationRule {
    pub host: String,
    traffic_policy: TrafficPolicy,
    subsets: Vec<Subset>,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Subset {
    traffic_policy: TrafficPolicy,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct TrafficPolicy {
    pub outlier_detection: Option<IgnoredAny>,
    connection_pool: ConnectionPool,
    retry_budget: Option<IgnoredAny>,
    port_level_settings: Vec<TrafficPolicy>,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
struct ConnectionPool {
    tcp: Thresholds,
    http: Thresholds,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Thresholds {
    max_connections: i64,
    http1_max_pending_requests: i64,
    http2_max_requests: i64,
    max_retries: i64,
}

impl DestinationRule {
    pub fn policies(&self) -> impl Iterator<Item = &TrafficPolicy> {
        let whole = self.subsets.iter().map(|subset| &subset.traffic_policy).chain([&self.traffic_policy]);
        whole.flat_map(|policy| policy.port_level_settings.iter().chain([policy]))
    }
}

impl TrafficPolicy {
    /// Whether it has anything that Envoy keeps in a cluster's thresholds, which a patch can only replace whole.
    pub fn sets_thresholds(&self) -> bool {
        self.retry_budget.is_some() || self.connection_pool != ConnectionPool::default()
    }
}
