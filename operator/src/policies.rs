//! The cluster's policies, as the watch last showed them, and the planning that each namespace needs.
//!
//! Namespaces are planned independently, so that a large or a busy one delays no other. They share only the domains
//! and the total budget.

mod namespace;
mod switches;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet, VecDeque};
use std::sync::Arc;

use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{Object, ObjectMeta};
use serde_json::value::RawValue;
use weir_engine::snapshot::{Origin, PolicyKind, Snapshot};
use weir_policy::admit::{Budgets, OtherNamespaces};
use weir_policy::compile::Bodies;

pub(crate) use self::namespace::{DroppedSource, Observed};
use self::namespace::{Namespace, PolicyChange};
use crate::plan::{NamespacePlan, Plan, PlanInput};
use crate::snapshot_store::Shard;
use crate::watch::Seen;

/// A namespace's specs and fallback ConfigMaps may take this fraction of its budget, as JSON.
const SOURCE_BUDGET_DIVISOR: usize = 8;

/// The spec and the status stay unparsed, which takes a tenth of the memory.
pub(crate) type PolicyObject = Object<Option<Box<RawValue>>, Box<RawValue>>;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct PolicyKey {
    pub kind: PolicyKind,
    pub namespace: String,
    pub name: String,
}

pub fn origin(kind: PolicyKind, metadata: &ObjectMeta) -> Origin {
    Origin {
        kind,
        namespace: metadata.namespace.clone().unwrap_or_default(),
        name: metadata.name.clone().unwrap_or_default(),
        uid: metadata.uid.clone().unwrap_or_default(),
        generation: metadata.generation.unwrap_or_default(),
        created_at: metadata.creation_timestamp.as_ref().map(|time| time.0.as_second()),
    }
}

impl PolicyKey {
    pub fn from_origin(origin: &Origin) -> Self {
        Self { kind: origin.kind, namespace: origin.namespace.clone(), name: origin.name.clone() }
    }

    /// The inverse of [`Origin::key`].
    pub fn parse(key: &str) -> Option<Self> {
        let (kind, full_name) = key.split_once('/')?;
        let (namespace, name) = full_name.split_once('/')?;
        Some(Self { kind: serde_json::from_value(kind.into()).ok()?, namespace: namespace.into(), name: name.into() })
    }
}

pub(crate) struct Policies {
    budgets: Budgets,
    namespaces: BTreeMap<String, Namespace>,
    listed: BTreeSet<PolicyKind>,
    are_bodies_listed: bool,
    policy_count: usize,
    source_bytes: usize,
    used_bytes: usize,
    /// The owning namespace of each domain.
    domains: Arc<HashMap<String, String>>,
    /// The namespaces that need a new plan, in the order in which they came to.
    unplanned: VecDeque<String>,
    unplanned_set: HashSet<String>,
    /// The namespaces that are being planned, each with its sources' version at the start.
    planning: HashMap<String, u64>,
    /// The namespaces with a policy that waits for a domain or for budget.
    contested: HashSet<String>,
    /// The namespaces whose shards must be built again.
    pub outdated_shards: BTreeSet<String>,
    /// The policies that have changed or have been deleted since the caller last took this list.
    pub changed_keys: Vec<PolicyKey>,
    /// Increases whenever the set of active policies changes.
    pub active_version: u64,
}

impl Policies {
    /// `active` and the switches of `stored` are from the stored snapshot.
    pub fn new(budgets: Budgets, active: BTreeMap<String, NamespacePlan>, stored: Snapshot) -> Self {
        let mut policies = Self {
            budgets,
            namespaces: BTreeMap::new(),
            listed: BTreeSet::new(),
            are_bodies_listed: false,
            policy_count: 0,
            source_bytes: 0,
            used_bytes: 0,
            domains: Arc::default(),
            unplanned: VecDeque::new(),
            unplanned_set: HashSet::new(),
            planning: HashMap::new(),
            contested: HashSet::new(),
            outdated_shards: BTreeSet::new(),
            changed_keys: Vec::new(),
            active_version: 0,
        };
        for (namespace, plan) in active {
            policies.set_active(&namespace, plan);
            policies.request_plan(&namespace);
        }
        for (key, switches) in stored.switches {
            if let Some(namespace) = PolicyKey::parse(&key).and_then(|key| policies.namespaces.get_mut(&key.namespace))
            {
                namespace.switches.insert(key, switches);
            }
        }
        policies
    }

    pub fn observe(&mut self, kind: PolicyKind, seen: Seen<PolicyObject>) {
        match seen {
            Seen::Object((namespace, name), object) => {
                let change =
                    self.change_namespace(&namespace, |state, budget| state.update_policy(kind, *object, budget));
                if change == PolicyChange::Spec {
                    self.request_plan(&namespace);
                }
                // An edit may come with a switch, which does not wait for the plan.
                if change != PolicyChange::StatusOnly {
                    self.outdated_shards.insert(namespace.clone());
                }
                self.changed_keys.push(PolicyKey { kind, namespace, name });
            }
            Seen::Deleted((namespace, name)) => {
                self.change_namespace(&namespace, |state, _| state.remove_policy(&(kind, name.clone())));
                self.request_plan(&namespace);
                self.changed_keys.push(PolicyKey { kind, namespace, name });
            }
            Seen::Listed(all) => {
                let keys = self.list_keys().filter(|key| key.kind == kind).map(|key| (key.namespace, key.name));
                for key in keys.filter(|key| !all.contains(key)).collect::<Vec<_>>() {
                    self.observe(kind, Seen::Deleted(key));
                }
                let policies = self.namespaces.values_mut().flat_map(|namespace| namespace.policies.values_mut());
                policies.for_each(Observed::forget_status_version);
                self.listed.insert(kind);
            }
            Seen::Absent => tracing::warn!("the {kind:?} CRD is not installed; waiting for it"),
        }
    }

    /// For the ConfigMaps that fallbacks may read.
    pub fn observe_bodies(&mut self, seen: Seen<ConfigMap>) {
        let ((namespace, name), object) = match seen {
            Seen::Object(key, object) => (key, Some(*object)),
            Seen::Deleted(key) => (key, None),
            Seen::Listed(all) => {
                let keys = self.namespaces.iter().flat_map(|(namespace, state)| {
                    state.list_body_names().map(|name| (namespace.clone(), name.clone()))
                });
                for key in keys.filter(|key| !all.contains(key)).collect::<Vec<_>>() {
                    self.observe_bodies(Seen::Deleted(key));
                }
                self.are_bodies_listed = true;
                return;
            }
            Seen::Absent => return,
        };
        if self.change_namespace(&namespace, |state, budget| state.update_bodies(&name, object, budget)) {
            self.request_plan(&namespace);
        }
    }

    /// Keeps the totals up to date. `change` gets the namespace's budget for sources.
    fn change_namespace<T>(&mut self, name: &str, change: impl FnOnce(&mut Namespace, usize) -> T) -> T {
        let budget = self.compute_source_budget(name);
        let namespace = self.namespaces.entry(name.into()).or_default();
        self.source_bytes -= namespace.source_bytes;
        self.policy_count -= namespace.policies.len();
        let result = change(namespace, budget);
        self.source_bytes += namespace.source_bytes;
        self.policy_count += namespace.policies.len();
        result
    }

    fn compute_source_budget(&self, name: &str) -> usize {
        let used_by_others =
            self.source_bytes - self.namespaces.get(name).map_or(0, |namespace| namespace.source_bytes);
        self.budgets.compute_namespace_budget(used_by_others * SOURCE_BUDGET_DIVISOR, self.namespaces.len())
            / SOURCE_BUDGET_DIVISOR
    }

    /// Planning from half a list would drop the other half's limits.
    pub fn is_listed(&self) -> bool {
        self.listed.len() == PolicyKind::ALL.len() && self.are_bodies_listed
    }

    pub fn len(&self) -> usize {
        self.policy_count
    }

    pub fn get_mut(&mut self, key: &PolicyKey) -> Option<&mut Observed> {
        self.namespaces.get_mut(&key.namespace)?.policies.get_mut(&(key.kind, key.name.clone()))
    }

    pub fn list_keys(&self) -> impl Iterator<Item = PolicyKey> {
        self.namespaces
            .values()
            .flat_map(|namespace| namespace.policies.values())
            .map(|policy| PolicyKey::from_origin(&policy.origin))
    }

    /// The active policies of all namespaces, in order of precedence.
    pub fn build_snapshot(&self) -> Snapshot {
        let policies = self.namespaces.values().flat_map(|namespace| &namespace.active.policies).cloned().collect();
        let mut snapshot = Snapshot { policies, ..Snapshot::default() };
        snapshot.sort_by_precedence();
        snapshot
    }

    pub fn request_plan(&mut self, namespace: &str) {
        if self.unplanned_set.insert(namespace.into()) {
            self.unplanned.push_back(namespace.into());
        }
    }

    pub fn planning_count(&self) -> usize {
        self.planning.len()
    }

    /// Returns the input for the namespace that has waited longest, or for all that wait. Pass the plan to
    /// [`Self::complete_plan`].
    pub fn start_plan(&mut self, includes_all: bool) -> Option<PlanInput> {
        let names: Vec<_> = if includes_all {
            self.unplanned.drain(..).collect()
        } else {
            let index = self.unplanned.iter().position(|name| !self.planning.contains_key(name))?;
            self.unplanned.remove(index).into_iter().collect()
        };
        let mut policies = Vec::new();
        let mut bodies = Bodies::new();
        let mut previous = Snapshot::default();
        let mut used_by_others = self.used_bytes;
        for name in &names {
            let source_budget = self.compute_source_budget(name);
            let namespace = self.namespaces.entry(name.clone()).or_default();
            namespace.add_plan_input(name, source_budget, &mut policies, &mut bodies);
            previous.policies.extend_from_slice(&namespace.active.policies);
            used_by_others -= namespace.active.used_bytes;
            self.unplanned_set.remove(name);
            self.planning.insert(name.clone(), namespace.sources_version);
        }
        policies.sort_by_key(|(created_at, _)| *created_at);
        // A plan for all namespaces derives the domains' owners from `previous`.
        let domains = if includes_all { Arc::default() } else { Arc::clone(&self.domains) };
        let others =
            OtherNamespaces { count: self.namespaces.len() - names.len(), used_bytes: used_by_others, domains };
        let policies = policies.into_iter().map(|(_, input)| input).collect();
        Some(PlanInput { namespaces: names, policies, bodies, previous, budgets: self.budgets, others })
    }

    pub fn complete_plan(&mut self, plan: Plan) {
        let started_with: HashMap<_, _> =
            plan.namespaces.keys().filter_map(|name| self.planning.remove_entry(name)).collect();
        let mut claims = plan.namespaces.values().flat_map(|it| &it.policies).filter_map(|policy| policy.domain());
        if claims.any(|domain| self.domains.get(domain).is_some_and(|owner| !plan.namespaces.contains_key(owner))) {
            // A concurrent plan has claimed the domain first.
            return plan.namespaces.keys().for_each(|name| self.request_plan(name));
        }
        let mut has_released = false;
        for (name, namespace_plan) in plan.namespaces {
            has_released |= self.set_active(&name, namespace_plan);
            self.outdated_shards.insert(name);
        }
        for (candidate, ruling) in plan.rulings {
            let key = PolicyKey::from_origin(&candidate.origin);
            let is_cacheable =
                self.namespaces.get(&key.namespace).map(|it| &it.sources_version) == started_with.get(&key.namespace);
            let version = self.active_version;
            if let Some(policy) = self.get_mut(&key).filter(|policy| policy.origin == candidate.origin) {
                let is_changed = policy.ruling.as_ref() != Some(&ruling);
                policy.set_ruling(candidate, ruling, is_cacheable, version);
                self.changed_keys.extend(is_changed.then_some(key));
            }
        }
        if has_released {
            // A plan in progress started without what has been released.
            let mut names = std::mem::take(&mut self.contested);
            names.extend(self.planning.keys().cloned());
            for name in names.iter().filter(|name| !started_with.contains_key(*name)) {
                self.request_plan(name);
            }
        }
        for name in started_with.into_keys() {
            if self.namespaces.get(&name).is_some_and(Namespace::has_contested_policies) {
                self.contested.insert(name);
            }
        }
    }

    /// Returns whether it releases a domain or some of the total budget.
    fn set_active(&mut self, name: &str, plan: NamespacePlan) -> bool {
        let list_domains = |plan: &NamespacePlan| {
            plan.policies.iter().filter_map(|policy| policy.domain()).map(String::from).collect::<HashSet<_>>()
        };
        let active = &mut self.namespaces.entry(name.into()).or_default().active;
        let (domains_before, domains) = (list_domains(active), list_domains(&plan));
        if domains != domains_before {
            let owners = Arc::make_mut(&mut self.domains);
            for domain in domains_before.difference(&domains) {
                if owners.get(domain).is_some_and(|owner| owner == name) {
                    owners.remove(domain);
                }
            }
            owners.extend(domains.iter().map(|domain| (domain.clone(), name.to_owned())));
        }
        let has_released = plan.used_bytes < active.used_bytes || !domains.is_superset(&domains_before);
        self.used_bytes = self.used_bytes - active.used_bytes + plan.used_bytes;
        self.active_version += u64::from(active.policies != plan.policies);
        *active = plan;
        has_released
    }

    /// `tokens` are those of all namespaces. Returns `None` until the namespace has been planned for the first time.
    pub fn build_shards(&mut self, name: &str, tokens: Option<&BTreeMap<String, String>>) -> Option<Vec<Shard>> {
        let Some(namespace) = self.namespaces.get_mut(name) else { return Some(Vec::new()) };
        if namespace.active.shard.is_none() && !namespace.active.policies.is_empty() {
            return None;
        }
        // Target ids start with the namespace and a slash, which is the character before `0`.
        let local_tokens = tokens.map(|tokens| tokens.range(format!("{name}/")..format!("{name}0")));
        let local_tokens = local_tokens.map(|range| range.map(|(id, token)| (id.clone(), token.clone())).collect());
        let runtime_shard = namespace.build_runtime_shard(local_tokens);
        let shards =
            namespace.active.shard.clone().map_or_default(|shard| [shard].into_iter().chain(runtime_shard).collect());
        if namespace.is_empty() && !self.planning.contains_key(name) {
            self.namespaces.remove(name);
        }
        Some(shards)
    }

    pub fn invalidate_all_shards(&mut self) {
        self.outdated_shards.extend(self.namespaces.keys().cloned());
    }

    pub fn find_dropped_source(&self, name: &str) -> Option<DroppedSource> {
        self.namespaces.get(name)?.find_dropped_source(name, self.compute_source_budget(name))
    }

    pub fn is_dropped(&self, source: &DroppedSource, metadata: &ObjectMeta) -> bool {
        self.namespaces
            .get(&source.namespace)
            .is_some_and(|namespace| namespace.is_dropped(source.kind, &source.name, metadata.generation))
    }
}
