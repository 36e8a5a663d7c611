//! Each DegradePolicy's level, which replicas keep the same through Redis.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use foldhash::HashMap;
use futures::future::join_all;
use parking_lot::Mutex;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use weir_engine::degrade::{Escalation, Levels as Settings, Raised, Signal};
use weir_engine::serving::LevelView;
use weir_engine::snapshot::{Origin, Policy, PolicyKind, Snapshot};
use weir_engine::time::Micros;

use crate::breakers::Breakers;
use crate::clock::get_utc_now;
use crate::metrics::add;
use crate::shared::{SharedStore, Stored, Swap};

type Labels = [(&'static str, String); 3];
/// A policy's id and level, the version that Redis is thought to have, the next state, and that to store if it is new.
type Turn<'a> = (u64, &'a Arc<Level>, String, Raised, Option<Stored>);

#[derive(Clone)]
pub(crate) struct LevelMetrics {
    level: Family<Labels, Gauge>,
    age: Family<Labels, Gauge>,
}

#[derive(Default)]
struct Level {
    in_force: AtomicU8,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// As the newest snapshot has it, since an older one's round may end later. `None` once it is deleted.
    policy: Option<Arc<Policy>>,
    raised: Raised,
    /// Of `raised` in Redis, when it was last there.
    version: String,
    cause: String,
    since: Micros,
    labels: Option<Labels>,
}

/// The levels of one snapshot, by the policy's id.
pub(crate) struct Levels {
    all: HashMap<u64, Arc<Level>>,
    metrics: LevelMetrics,
}

impl LevelMetrics {
    pub fn new(registry: &mut Registry) -> Self {
        Self {
            level: add(registry, "degrade_level", "The level in force, and its cause", Family::default()),
            age: add(
                registry,
                "degrade_level_age_seconds",
                "How long this replica has had that level",
                Family::default(),
            ),
        }
    }

    fn forget(&self, labels: Option<Labels>) {
        if let Some(labels) = labels {
            self.level.remove(&labels);
            self.age.remove(&labels);
        }
    }
}

/// The highest escalation whose signal holds.
fn demand<'a>(origin: &Origin, settings: &'a Settings, breakers: &Breakers) -> Option<&'a Escalation> {
    let holds = |escalation: &&Escalation| match &escalation.signal {
        Signal::Meter(rule, threshold) => {
            breakers.tally(origin.rule_id(rule)).is_some_and(|it| threshold.is_passed(it))
        }
        Signal::BreakerOpen(name) => {
            let kind = PolicyKind::CircuitBreakerPolicy;
            breakers.is_open(&Origin { kind, name: name.clone(), ..origin.clone() }.key())
        }
    };
    settings.escalations.iter().filter(holds).max_by_key(|escalation| escalation.level)
}

impl Levels {
    pub fn new(snapshot: &Snapshot, previous: Option<&Self>, metrics: &LevelMetrics, now: Micros) -> Self {
        let entry = |policy: &Arc<Policy>| {
            let (id, known) = (policy.origin.id(), previous.and_then(|it| it.all.get(&policy.origin.id())));
            let level = known.cloned().unwrap_or_default();
            level.state.lock().policy = Some(Arc::clone(policy));
            (id, level)
        };
        let all: HashMap<_, _> = snapshot.policies.iter().filter(|it| it.levels.is_some()).map(entry).collect();
        for (_, gone) in previous.iter().flat_map(|it| &it.all).filter(|(id, _)| !all.contains_key(id)) {
            metrics.forget(std::mem::take(&mut *gone.state.lock()).labels);
        }
        let levels = Self { all, metrics: metrics.clone() };
        levels.publish(now);
        levels
    }

    pub fn of(&self, policy: u64) -> u8 {
        self.all.get(&policy).map_or(0, |level| level.in_force.load(Relaxed))
    }

    pub fn view(&self, policy: u64) -> Option<LevelView> {
        self.all.get(&policy).map(|level| LevelView { level: self.of(policy), cause: level.state.lock().cause.clone() })
    }

    /// Moves each level by its signals. If another replica has moved it first, that stands until the next round.
    pub async fn round(&self, breakers: &Breakers, store: Option<&Arc<SharedStore>>) {
        let mut groups: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (&id, level) in &self.all {
            let Some(policy) = level.state.lock().policy.clone() else { continue };
            let Some(settings) = &policy.levels else { continue };
            let (demand, state) = (demand(&policy.origin, settings, breakers), level.state.lock());
            let mut next = state.raised.clone();
            next.advance(settings, demand, breakers.now());
            let is_news = next != state.raised || state.version.is_empty() && next != Raised::default();
            let new = is_news.then(|| Stored::new(serde_json::to_string(&next).unwrap_or_default()));
            groups.entry(store.map(|it| it.group_of(id))).or_default().push((
                id,
                level,
                state.version.clone(),
                next,
                new,
            ));
        }
        let settle = async |turns: Vec<Turn>| {
            let swaps: Vec<_> = turns
                .iter()
                .map(|(id, _, known, _, new)| Swap { id: *id, known_version: known, new: new.as_ref() })
                .collect();
            let found = if let Some(store) = store { store.swap("level", &swaps).await } else { None };
            let mut found = found.map(|(_, found)| found.into_iter());
            for (_, level, known, next, new) in turns {
                let (raised, version) = match found.as_mut().and_then(Iterator::next) {
                    Some(Some(Stored { version, text })) => (serde_json::from_str(&text).unwrap_or(next), version),
                    Some(None) => (next, new.map_or(known, |new| new.version)),
                    None => (next, known),
                };
                let state = &mut *level.state.lock();
                (state.raised, state.version) = (raised, version);
            }
        };
        join_all(groups.into_values().map(settle)).await;
        self.publish(breakers.now());
    }

    fn publish(&self, now: Micros) {
        for level in self.all.values() {
            let state = &mut *level.state.lock();
            let Some(policy) = &state.policy else { continue };
            let Some(settings) = &policy.levels else { continue };
            let (in_force, cause) = state.raised.with_manual(settings, get_utc_now());
            let has_moved = level.in_force.swap(in_force, Relaxed) != in_force;
            if has_moved {
                tracing::info!(policy = policy.origin.full_name(), level = in_force, cause, "a level has changed");
            }
            if has_moved || state.labels.is_none() {
                state.since = now;
            }
            if state.labels.is_none() || state.cause != cause {
                let Origin { namespace, name, .. } = policy.origin.clone();
                self.metrics.forget(state.labels.replace([
                    ("namespace", namespace),
                    ("policy", name),
                    ("cause", cause.into()),
                ]));
                state.cause = cause.into();
            }
            if let Some(labels) = &state.labels {
                self.metrics.level.get_or_create(labels).set(in_force.into());
                self.metrics.age.get_or_create(labels).set(((now - state.since).0 / Micros::SECOND.0).cast_signed());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use weir_engine::matcher::RegexBytes;
    use weir_engine::snapshot::{Attachment, FailureMode};

    use super::*;

    fn at_level(manual: u8) -> Snapshot {
        let policy = Policy {
            origin: Origin::default(),
            attachment: Attachment::Targets(Vec::new()),
            failure_mode: FailureMode::Local,
            rules: Vec::new(),
            levels: Some(Settings { manual, until: None, escalations: Vec::new(), recover_after: Micros::SECOND }),
            required_features: Vec::new(),
            regex_bytes: RegexBytes::default(),
        };
        Snapshot { policies: vec![policy.into()], ..Snapshot::default() }
    }

    #[test]
    fn a_round_that_ends_after_a_reload_brings_back_no_old_level() {
        let metrics = LevelMetrics::new(&mut Registry::default());
        let old = Levels::new(&at_level(2), None, &metrics, Micros::ZERO);
        let new = Levels::new(&at_level(0), Some(&old), &metrics, Micros::ZERO);
        old.publish(Micros::SECOND);
        assert_eq!(new.of(Origin::default().id()), 0);
    }

    #[test]
    fn a_round_that_ends_after_a_deletion_brings_back_no_series() {
        let metrics = LevelMetrics::new(&mut Registry::default());
        let old = Levels::new(&at_level(2), None, &metrics, Micros::ZERO);
        let labels = [("namespace", String::new()), ("policy", String::new()), ("cause", "manual".into())];
        assert!(metrics.level.get(&labels).is_some());
        Levels::new(&Snapshot::default(), Some(&old), &metrics, Micros::ZERO);
        old.publish(Micros::SECOND);
        assert!(metrics.level.get(&labels).is_none());
    }
}
