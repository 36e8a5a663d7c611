//! The leader's metrics about each policy, for alerts.

use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use weir_engine::snapshot::Scope;

use crate::policies::{Observed, PolicyKey};
use crate::replicas::Fleet;
use crate::status::READY;

type Labels = [(&'static str, String); 3];

#[derive(Clone, Default)]
pub(crate) struct Gauges {
    ready: Family<Labels, Gauge>,
    last_called: Family<Labels, Gauge>,
    switches: Family<Labels, Gauge>,
}

/// The series of one term as leader. They go when it is dropped.
pub(crate) struct Shown(Gauges);

impl Gauges {
    pub fn new(registry: &mut Registry) -> Self {
        let gauges = Self::default();
        registry.register("policy_ready", "1 while a policy's Ready condition is true", gauges.ready.clone());
        let help = "When a proxy last called for a policy, or else when the policy was made";
        registry.register("policy_last_called_timestamp_seconds", help, gauges.last_called.clone());
        registry.register("policy_switches", "Incident switches on a policy", gauges.switches.clone());
        gauges
    }

    pub fn show(&self) -> Shown {
        Shown(self.clone())
    }
}

fn build_labels(key: &PolicyKey) -> Labels {
    [("kind", format!("{:?}", key.kind)), ("namespace", key.namespace.clone()), ("policy", key.name.clone())]
}

impl Shown {
    pub fn update(&self, policy: &Observed, fleet: &Fleet) {
        let (gauges, origin, status) = (&self.0, &policy.origin, &policy.status.policy);
        let labels = build_labels(&PolicyKey::from_origin(origin));
        let is_ready = status.conditions.iter().any(|it| it.type_ == READY && it.status == "True");
        gauges.ready.get_or_create(&labels).set(is_ready.into());
        gauges.switches.get_or_create(&labels).set(status.switches.len().try_into().unwrap_or(i64::MAX));
        let in_force = policy.ruling.as_ref().and_then(|ruling| ruling.in_force.as_ref());
        if in_force.is_some_and(|it| it.rules.iter().any(|rule| rule.scope == Scope::Global)) {
            let known = status.last_called_time.iter().chain(&policy.created).map(|time| time.0.as_second());
            let latest = known.chain(fleet.last_called(&origin.key()).map(u64::cast_signed)).max();
            gauges.last_called.get_or_create(&labels).set(latest.unwrap_or_default());
        } else {
            gauges.last_called.remove(&labels);
        }
    }

    pub fn remove(&self, key: &PolicyKey) {
        let labels = build_labels(key);
        for family in self.list_families() {
            family.remove(&labels);
        }
    }

    fn list_families(&self) -> [&Family<Labels, Gauge>; 3] {
        [&self.0.ready, &self.0.last_called, &self.0.switches]
    }
}

impl Drop for Shown {
    fn drop(&mut self) {
        for family in self.list_families() {
            family.clear();
        }
    }
}
