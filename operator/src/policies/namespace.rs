//! One namespace's policies and fallback ConfigMaps, and the versions of them that are active.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use k8s_openapi::api::core::v1::ConfigMap;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use serde_json::value::RawValue;
use tokio::time::Instant;
use weir_engine::fairness::format_bytes;
use weir_engine::snapshot::{Origin, PolicyKind, Snapshot};
use weir_engine::switch::Switch;
use weir_policy::admit::{Candidate, Reason, Rejection, Ruling};
use weir_policy::compile::Bodies;
use weir_policy::switches::Switches;

use super::switches::{compile_switches, read_switches};
use super::{PolicyObject, origin};
use crate::plan::{NamespacePlan, PolicyInput};
use crate::snapshot_store::Shard;
use crate::status::Status;

/// The input that the operator holds of one object.
struct Source<Content> {
    /// `None` if it did not fit in the namespace's budget. It is then fetched again when it does.
    content: Option<Content>,
    bytes: usize,
}

pub(crate) struct Observed {
    pub origin: Origin,
    spec: Source<Option<Arc<RawValue>>>,
    /// `None` until this generation has been compiled.
    candidate: Option<Candidate>,
    /// `None` until this generation has been planned.
    pub ruling: Option<Ruling>,
    /// The version of the set of active policies from which `ruling` holds.
    pub active_since: u64,
    /// What the replicas must confirm.
    pub revision: Option<String>,
    pub status: Status,
    /// The resource version that `status` is from. The watch may report older ones after a write.
    status_version: u64,
    pub written_at: Option<Instant>,
    pub is_writing_status: bool,
    pub retry_at: Option<Instant>,
    pub switches: Switches,
    /// Why each was left out of the snapshot, by name.
    pub refused_switches: BTreeMap<String, String>,
    pub created: Option<Time>,
}

#[derive(Default)]
pub(super) struct Namespace {
    pub policies: BTreeMap<(PolicyKind, String), Observed>,
    /// The data of the ConfigMaps that fallbacks may read.
    bodies: BTreeMap<String, Source<BTreeMap<String, Arc<str>>>>,
    /// Changes with a ConfigMap and with a spec that is fetched again, so that older candidates are not cached.
    pub sources_version: u64,
    /// The size of the specs and the ConfigMaps that are held.
    pub source_bytes: usize,
    pub active: NamespacePlan,
    /// By the policy's key, as they are in the snapshot.
    pub switches: BTreeMap<String, Vec<Switch>>,
    switch_count: usize,
}

/// An object whose content was dropped, and now fits.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct DroppedSource {
    /// `None` for a ConfigMap.
    pub kind: Option<PolicyKind>,
    pub namespace: String,
    pub name: String,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum PolicyChange {
    Spec,
    Switches,
    StatusOnly,
}

impl<Content> Source<Content> {
    fn count_retained_bytes(&self) -> usize {
        if self.content.is_some() { self.bytes } else { 0 }
    }
}

fn parse_version(resource_version: Option<&str>) -> u64 {
    resource_version.and_then(|version| version.parse().ok()).unwrap_or(u64::MAX)
}

impl Observed {
    pub fn set_status(&mut self, status: Status, resource_version: Option<&str>) {
        let version = parse_version(resource_version);
        if version >= self.status_version {
            self.status = status;
            self.status_version = version;
        }
    }

    /// Resource versions go back when etcd is restored, and the watch then lists again.
    pub(super) fn forget_status_version(&mut self) {
        self.status_version = 0;
    }

    /// `is_cacheable` is false if the namespace's sources have changed since the candidate was compiled.
    pub(super) fn set_ruling(&mut self, candidate: Candidate, ruling: Ruling, is_cacheable: bool, version: u64) {
        if self.ruling.as_ref().is_none_or(|previous| previous.in_force != ruling.in_force) {
            self.active_since = version;
        }
        self.candidate = is_cacheable.then_some(candidate);
        self.ruling = Some(ruling);
    }
}

impl Namespace {
    pub fn is_empty(&self) -> bool {
        self.policies.is_empty() && self.bodies.is_empty() && self.active.policies.is_empty()
    }

    fn retain_source<Content>(&mut self, content: Content, bytes: usize, budget: usize) -> Source<Content> {
        let source = Source { content: (self.source_bytes + bytes <= budget).then_some(content), bytes };
        self.source_bytes += source.count_retained_bytes();
        source
    }

    /// `source_budget` is the namespace's limit on [`Self::source_bytes`].
    pub fn update_policy(&mut self, kind: PolicyKind, object: PolicyObject, source_budget: usize) -> PolicyChange {
        let origin = origin(kind, &object.metadata);
        let key = (kind, origin.name.clone());
        let previous = self.remove_policy(&key).filter(|previous| previous.origin.uid == origin.uid);
        let live = self.switches.get(&origin.key()).map_or(&[][..], Vec::as_slice);
        let switches = read_switches(object.annotations(), live, self.switch_count, Timestamp::now());
        let created = object.creation_timestamp();
        let spec_bytes = object.spec.as_ref().map_or(0, |spec| spec.get().len());
        let is_same_spec = previous.as_ref().is_some_and(|previous| previous.origin == origin);
        // A spec that is retained or enforced stays so, even if the budget has shrunk or the operator has restarted.
        let was_retained = previous
            .as_ref()
            .is_some_and(|previous| previous.spec.content.is_some() && spec_bytes <= previous.spec.bytes)
            || self.source_bytes + spec_bytes > source_budget
                && self.active.policies.iter().any(|policy| policy.origin == origin);
        let spec = self.retain_source(
            object.spec.map(Arc::from),
            spec_bytes,
            if was_retained { usize::MAX } else { source_budget },
        );
        let mut policy = previous.unwrap_or_else(|| Observed {
            origin: origin.clone(),
            spec: Source { content: None, bytes: 0 },
            candidate: None,
            ruling: None,
            active_since: 0,
            revision: None,
            status: Status::default(),
            status_version: 0,
            written_at: None,
            is_writing_status: false,
            retry_at: None,
            switches: Switches::new(),
            refused_switches: BTreeMap::new(),
            created,
        });
        let change = if !is_same_spec || spec.content.is_some() != policy.spec.content.is_some() {
            self.sources_version += u64::from(is_same_spec);
            (policy.origin, policy.candidate, policy.ruling) = (origin, None, None);
            PolicyChange::Spec
        } else if policy.switches == switches {
            PolicyChange::StatusOnly
        } else {
            PolicyChange::Switches
        };
        let status = crate::status::own(
            object.status.and_then(|status| serde_json::from_str(status.get()).ok()).unwrap_or_default(),
        );
        policy.set_status(status, object.metadata.resource_version.as_deref());
        policy.spec = spec;
        policy.switches = switches;
        self.switch_count += policy.switches.len();
        self.policies.insert(key, policy);
        change
    }

    pub fn remove_policy(&mut self, key: &(PolicyKind, String)) -> Option<Observed> {
        let policy = self.policies.remove(key)?;
        self.source_bytes -= policy.spec.count_retained_bytes();
        self.switch_count -= policy.switches.len();
        Some(policy)
    }

    /// With `None`, the ConfigMap is removed. Returns whether anything has changed.
    pub fn update_bodies(&mut self, name: &str, object: Option<ConfigMap>, source_budget: usize) -> bool {
        let previous = self.bodies.remove(name);
        self.source_bytes -= previous.as_ref().map_or(0, Source::count_retained_bytes);
        if let Some(object) = object {
            let data: BTreeMap<_, Arc<str>> =
                object.data.into_iter().flatten().map(|(key, text)| (key, text.into())).collect();
            let bytes = data.iter().map(|(key, text)| size_of::<(String, Arc<str>)>() + key.len() + text.len()).sum();
            let was_retained =
                previous.as_ref().is_some_and(|previous| previous.content.is_some() && bytes <= previous.bytes);
            let source = self.retain_source(data, bytes, if was_retained { usize::MAX } else { source_budget });
            self.bodies.insert(name.into(), source);
        }
        let is_changed =
            previous.as_ref().map(|source| &source.content) != self.bodies.get(name).map(|source| &source.content);
        if is_changed {
            self.sources_version += 1;
            for policy in self.policies.values_mut().filter(|policy| policy.origin.kind == PolicyKind::DegradePolicy) {
                policy.candidate = None;
            }
        }
        is_changed
    }

    pub fn list_body_names(&self) -> impl Iterator<Item = &String> {
        self.bodies.keys()
    }

    /// The first object whose content was dropped and would fit now.
    pub fn find_dropped_source(&self, namespace: &str, source_budget: usize) -> Option<DroppedSource> {
        let policies = self.policies.iter().filter(|(_, policy)| policy.spec.content.is_none());
        let policies = policies.map(|((kind, name), policy)| (Some(*kind), name, policy.spec.bytes));
        let bodies = self.bodies.iter().filter(|(_, source)| source.content.is_none());
        let mut dropped = policies.chain(bodies.map(|(name, source)| (None, name, source.bytes)));
        let (kind, name, _) = dropped.find(|(_, _, bytes)| self.source_bytes + bytes <= source_budget)?;
        Some(DroppedSource { kind, namespace: namespace.into(), name: name.clone() })
    }

    /// Whether the content of this object is still missing, and the watch has not reported a later generation.
    pub fn is_dropped(&self, kind: Option<PolicyKind>, name: &str, generation: Option<i64>) -> bool {
        match kind {
            Some(kind) => self
                .policies
                .get(&(kind, name.into()))
                .is_some_and(|policy| policy.spec.content.is_none() && Some(policy.origin.generation) == generation),
            None => self.bodies.get(name).is_some_and(|source| source.content.is_none()),
        }
    }

    /// Adds this namespace's part of a plan's input.
    pub fn add_plan_input(
        &self,
        namespace: &str,
        source_budget: usize,
        policies: &mut Vec<(Option<i64>, PolicyInput)>,
        bodies: &mut Bodies,
    ) {
        for (name, source) in &self.bodies {
            bodies.extend(source.content.clone().map(|data| ((namespace.to_owned(), name.clone()), data)));
        }
        let is_named_in = |spec: &RawValue, name: &str| spec.get().contains(&format!("\"configMap\":\"{name}\""));
        for policy in self.policies.values() {
            let origin = policy.origin.clone();
            let dropped_bytes = match &policy.spec.content {
                None => Some(policy.spec.bytes),
                Some(Some(spec)) if origin.kind == PolicyKind::DegradePolicy => {
                    let mut dropped = self.bodies.iter().filter(|(_, source)| source.content.is_none());
                    dropped.find(|(name, _)| is_named_in(spec, name)).map(|(_, source)| source.bytes)
                }
                Some(_) => None,
            };
            let input = match (dropped_bytes, &policy.candidate) {
                (Some(bytes), _) => {
                    let cause = format!(
                        "the policy specs and fallback ConfigMaps of namespace {namespace} take {}, this policy needs {} more, and the budget is {}",
                        format_bytes(self.source_bytes),
                        format_bytes(bytes),
                        format_bytes(source_budget),
                    );
                    PolicyInput::Compiled(Candidate { origin, compiled: Err(Rejection::new_too_large(cause)) })
                }
                (None, Some(candidate)) => PolicyInput::Compiled(candidate.clone()),
                (None, None) => PolicyInput::Uncompiled(origin, policy.spec.content.clone().flatten()),
            };
            policies.push((policy.origin.created_at, input));
        }
    }

    /// Whether a policy is rejected for a reason that a change in another namespace can remove.
    pub fn has_contested_policies(&self) -> bool {
        let mut rejections = self.policies.values().filter_map(|policy| policy.ruling.as_ref()?.rejection.as_ref());
        rejections.any(|rejection| rejection.reason != Reason::Invalid)
    }

    /// Builds the shard with the tokens and the switches, which change without a new plan, and updates each policy's
    /// revision. Returns `None` if there is nothing to store.
    pub fn build_runtime_shard(&mut self, tokens: Option<BTreeMap<String, String>>) -> Option<Shard> {
        let now = Timestamp::now();
        let active: HashMap<_, _> = self.active.policies.iter().map(|policy| (&policy.origin.uid, policy)).collect();
        let mut content = Snapshot { tokens, ..Snapshot::default() };
        for policy in self.policies.values_mut() {
            let active = active.get(&policy.origin.uid).map(AsRef::as_ref);
            let (compiled, refused) = compile_switches(&policy.switches, active, now);
            if !compiled.is_empty() {
                content.switches.insert(policy.origin.key(), compiled);
            }
            policy.refused_switches = refused;
            policy.revision = active.map(|active| content.revision(active));
        }
        let shard = (content.tokens.is_some() || !content.switches.is_empty()).then(|| Shard::encode(&content));
        self.switches = content.switches;
        shard
    }
}
