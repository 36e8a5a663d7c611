//! The breakers' metrics. What they allow and refuse is counted with the rules' decisions.

use std::collections::HashSet;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use weir_engine::breaker::outcome::Outcome;
use weir_engine::snapshot::Origin;

use super::live;
use crate::metrics::add;

type Labels = [(&'static str, String); 3];

/// In the order of the engine's states.
const STATES: [&str; 3] = ["closed", "half_open", "open"];
const RESULTS: [&str; 4] = ["success", "error", "slow", "neutral"];

pub(super) struct BreakerMetrics {
    states: Family<Labels, Gauge>,
    transitions: Family<Labels, Counter>,
    calls: Family<Labels, Counter>,
}

/// One breaker's. The default is in no registry.
#[derive(Default)]
pub(super) struct Series {
    name: (String, String),
    states: [Gauge; 3],
    transitions: [Counter; 3],
    calls: [Counter; 4],
}

fn labels((namespace, policy): &(String, String), key: &'static str, value: &str) -> Labels {
    [("namespace", namespace.clone()), ("policy", policy.clone()), (key, value.into())]
}

impl BreakerMetrics {
    pub fn new(registry: &mut Registry) -> Self {
        Self {
            states: add(registry, "breaker_state", "1 for the state that a breaker is in", Family::default()),
            transitions: add(registry, "breaker_transitions", "Changes of a breaker's state", Family::default()),
            calls: add(registry, "breaker_calls", "Calls that were reported here, by result", Family::default()),
        }
    }

    pub fn series(&self, origin: &Origin) -> Series {
        let name = (origin.namespace.clone(), origin.name.clone());
        Series {
            states: STATES.map(|state| self.states.get_or_create_owned(&labels(&name, "state", state))),
            transitions: STATES.map(|state| self.transitions.get_or_create_owned(&labels(&name, "to", state))),
            calls: RESULTS.map(|result| self.calls.get_or_create_owned(&labels(&name, "result", result))),
            name,
        }
    }

    /// A policy that was deleted and made again is in both lists, and keeps its series.
    pub fn forget<'a>(&self, gone: impl Iterator<Item = &'a Series>, kept: impl Iterator<Item = &'a Series>) {
        let kept: HashSet<_> = kept.map(|series| &series.name).collect();
        for name in gone.map(|series| &series.name).filter(|name| !kept.contains(name)) {
            for state in STATES {
                self.states.remove(&labels(name, "state", state));
                self.transitions.remove(&labels(name, "to", state));
            }
            for result in RESULTS {
                self.calls.remove(&labels(name, "result", result));
            }
        }
    }
}

impl Series {
    pub fn count(&self, outcome: Outcome, weight: u16) {
        let [success, error, slow, neutral] = &self.calls;
        let counter = match outcome {
            Outcome { is_over: false, .. } => return,
            Outcome { counts: false, .. } => neutral,
            Outcome { failed: true, .. } => error,
            Outcome { is_slow: true, .. } => slow,
            _ => success,
        };
        counter.inc_by(weight.into());
    }

    /// Brings the series, and the log, up to the record.
    pub fn observe(&self, live: &mut live::State) {
        let counted = live.counted;
        for transition in live.record.transitions().filter(|transition| transition.at > counted) {
            let ((namespace, policy), to, cause) = (&self.name, transition.to, transition.cause);
            tracing::info!(namespace, policy, ?to, ?cause, "a breaker has changed state");
            self.transitions[to as usize].inc();
            live.counted = transition.at;
        }
        let state = live.settings.switch.over(live.record.state());
        for (index, gauge) in self.states.iter().enumerate() {
            gauge.set((index == state as usize).into());
        }
    }
}
