//! The metrics that a server has only with Redis.

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;
use weir_engine::snapshot::FailureMode;

use crate::metrics::{Labelled, add};

pub(super) const MODES: [FailureMode; 3] = [FailureMode::Local, FailureMode::Allow, FailureMode::Deny];

pub(super) struct StoreMetrics {
    pub up: Gauge,
    pub replicas: Gauge,
    /// In the order of [`MODES`].
    pub fallbacks: [Counter; 3],
    pub calls: Counter,
    pub duration: Histogram,
    pub spared: Counter,
}

impl StoreMetrics {
    pub fn new(registry: &mut Registry) -> Self {
        let fallbacks = add(registry, "store_fallbacks", "Checks that Redis did not decide", Labelled::default());
        let buckets = Histogram::new(exponential_buckets(125e-6, 2.0, 12));
        Self {
            up: add(registry, "store_up", "1 while checks are counted in Redis", Gauge::default()),
            replicas: add(registry, "replicas", "Replicas that share Redis, as last known", Gauge::default()),
            fallbacks: ["Local", "Allow", "Deny"].map(|mode| fallbacks.get_or_create_owned(&[("mode", mode)])),
            calls: add(registry, "store_calls", "Batches sent to Redis", Counter::default()),
            duration: add(registry, "store_duration_seconds", "Round trips to Redis", buckets),
            spared: add(registry, "store_spared", "Checks refused from a copy, with no call", Counter::default()),
        }
    }
}
