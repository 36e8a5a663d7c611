//! What the operator knows of Istio: whether it is there, the objects that policies target, and its own EnvoyFilters.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures::stream::BoxStream;
use futures::{StreamExt, stream};
use kube::Client;
use kube::api::{ApiResource, GroupVersionKind};
use tokio::time::Instant;
use weir_engine::snapshot::Snapshot;
use weir_mesh::istio::{Inventory, KINDS, Placement, Plan, Settings, Tls};

use crate::filters::{self, DesiredFilters, Filters};
use crate::watch::{self, Seen};

/// Pods come and go all the time, so their changes are planned together. A policy's are planned at once.
const MIN_PLAN_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Clone)]
pub struct MeshConfig {
    pub settings: Settings,
    /// Read again as it changes, into the settings' TLS authority.
    pub authority_file: Option<PathBuf>,
    /// A cluster without Istio is a fault, and not one of plain proxies.
    pub is_required: bool,
}

pub(crate) enum MeshChange {
    Filter(Seen),
    /// The kind is an index into `KINDS`.
    Target(usize, Seen),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Presence {
    Unknown,
    Absent,
    /// Absent, though the operator was told to expect it.
    Missing,
    Present,
}

/// The result of planning off the main thread.
pub(crate) struct MeshPlan {
    inventory: Inventory,
    presence: Presence,
    active_version: u64,
    duration: Duration,
    tokens: Option<BTreeMap<String, String>>,
    targets: BTreeMap<String, Placement>,
    clusters: BTreeMap<String, Placement>,
    filters: DesiredFilters,
}

pub(crate) struct Mesh {
    pub presence: Presence,
    pub filters: Filters,
    pub targets: BTreeMap<String, Placement>,
    pub clusters: BTreeMap<String, Placement>,
    /// Whether anything that a plan reads has changed since the last.
    changed: bool,
    config: Option<MeshConfig>,
    /// Empty while the planner has it.
    inventory: Inventory,
    is_planning: bool,
    /// The presence of Istio and the version of the active policies in the last plan.
    planned: Option<(Presence, u64)>,
    /// When the last plan ended, and how long it took.
    last_plan: (Instant, Duration),
    authority_read_at: Instant,
    /// Planning from half a list would prune the other half's filters.
    listed: BTreeSet<usize>,
}

impl Mesh {
    /// With no config, there is no mesh to look for.
    pub fn new(config: Option<MeshConfig>, filters: Filters) -> Self {
        let presence = if config.is_some() { Presence::Unknown } else { Presence::Absent };
        let (targets, mut inventory, listed): (_, Inventory, _) = Default::default();
        inventory.is_whole = true;
        Self {
            presence,
            filters,
            targets,
            clusters: BTreeMap::new(),
            changed: false,
            config,
            inventory,
            is_planning: false,
            planned: None,
            last_plan: (Instant::now(), Duration::ZERO),
            authority_read_at: Instant::now(),
            listed,
        }
    }

    pub fn watch_filters(&self, client: &Client) -> BoxStream<'static, MeshChange> {
        let watches = self.config.iter().map(|config| {
            let labels: Vec<_> = config.settings.labels().iter().map(|(key, value)| format!("{key}={value}")).collect();
            watch::objects(client, &filters::resource(), &labels.join(",")).map(MeshChange::Filter).boxed()
        });
        stream::select_all(watches).boxed()
    }

    /// These are needed only once Istio is known to be there.
    pub fn watch_targets(client: &Client) -> BoxStream<'static, MeshChange> {
        let watches = KINDS.iter().enumerate().map(|(index, kind)| {
            let resource =
                ApiResource::from_gvk_with_plural(&GroupVersionKind::gvk(kind.group, "v1", kind.name), kind.plural);
            watch::objects(client, &resource, "").map(move |seen| MeshChange::Target(index, seen)).boxed()
        });
        stream::select_all(watches).boxed()
    }

    pub fn observe(&mut self, change: MeshChange) {
        match change {
            MeshChange::Filter(seen) => {
                let presence = match seen {
                    Seen::Listed(_) => Presence::Present,
                    Seen::Absent if self.config.as_ref().is_some_and(|config| config.is_required) => Presence::Missing,
                    Seen::Absent => Presence::Absent,
                    _ => self.presence,
                };
                self.changed |= std::mem::replace(&mut self.presence, presence) != presence;
                self.filters.observe(seen);
            }
            MeshChange::Target(index, Seen::Object(_, object)) => {
                let changed = self.inventory.insert(KINDS[index], serde_json::to_value(object).unwrap_or_default());
                self.changed |=
                    changed.inspect_err(|error| tracing::warn!(%error, "passing over an object")).unwrap_or(false);
            }
            MeshChange::Target(index, Seen::Deleted(key)) => {
                self.inventory.remove(KINDS[index], &key);
                self.changed = true;
            }
            MeshChange::Target(index, seen) => {
                let all = if let Seen::Listed(all) = seen { all } else { BTreeSet::new() };
                for gone in self.inventory.keys(KINDS[index]).difference(&all) {
                    self.inventory.remove(KINDS[index], gone);
                    self.changed = true;
                }
                self.changed |= self.listed.insert(index);
            }
        }
    }

    fn is_known(&self) -> bool {
        self.presence != Presence::Unknown && (self.presence != Presence::Present || self.listed.len() == KINDS.len())
    }

    /// A file that is missing or empty for a moment changes nothing.
    fn reread_authority(&mut self) {
        if let Some(MeshConfig { settings: Settings { tls: Some(tls), .. }, authority_file: Some(file), .. }) =
            &mut self.config
            && let Ok(text) = std::fs::read_to_string(file)
            && Tls::fault_in_authority(&text).is_none()
            && text != tls.authority
        {
            (tls.authority, self.changed) = (text, true);
        }
    }

    pub fn is_planning(&self) -> bool {
        self.is_planning
    }

    /// Whether the plan includes the policies that are active since `active_version`.
    pub fn is_planned(&self, active_version: u64) -> bool {
        self.planned.is_some_and(|(presence, version)| presence == self.presence && version >= active_version)
    }

    /// Returns the planning to run, if a plan is due. Pass its result to [`Self::complete_plan`].
    pub fn start_plan(
        &mut self,
        active_version: u64,
        build_snapshot: &dyn Fn() -> Snapshot,
    ) -> Option<impl FnOnce() -> MeshPlan + use<>> {
        let (ended_at, duration) = self.last_plan;
        // The pause after a plan lets the watches catch up.
        if self.is_planning || !self.is_known() || ended_at.elapsed() < duration / 4 {
            return None;
        }
        let is_mesh_due = ended_at.elapsed() >= duration.max(MIN_PLAN_INTERVAL);
        if is_mesh_due && self.authority_read_at.elapsed() >= MIN_PLAN_INTERVAL {
            self.authority_read_at = Instant::now();
            self.reread_authority();
        }
        if self.is_planned(active_version) && !(self.changed && is_mesh_due) {
            return None;
        }
        self.is_planning = true;
        self.changed = false;
        let presence = self.presence;
        let config = self.config.as_ref().filter(|_| presence == Presence::Present);
        let input = config.map(|config| (build_snapshot(), Arc::new(config.settings.clone())));
        let inventory = std::mem::take(&mut self.inventory);
        let previous_filters = self.filters.desired();
        Some(move || {
            let started = Instant::now();
            let plan = input.map(|(snapshot, settings)| Plan::new(&snapshot, &inventory, &settings));
            let tokens = plan.as_ref().map(Plan::tokens);
            let Plan { filters, targets, clusters } = plan.unwrap_or_default();
            let filters = previous_filters.replace_with(filters);
            MeshPlan {
                inventory,
                presence,
                active_version,
                duration: started.elapsed(),
                tokens,
                targets,
                clusters,
                filters,
            }
        })
    }

    /// Returns the targets' tokens, which are `None` without Istio, and whether the result for any target has changed.
    pub fn complete_plan(&mut self, plan: MeshPlan) -> (Option<BTreeMap<String, String>>, bool) {
        let is_changed = self.planned.is_none_or(|(presence, _)| presence != plan.presence)
            || self.targets != plan.targets
            || self.clusters != plan.clusters;
        self.inventory = plan.inventory;
        self.is_planning = false;
        self.planned = Some((plan.presence, plan.active_version));
        self.last_plan = (Instant::now(), plan.duration);
        self.filters.set_desired(plan.filters);
        self.targets = plan.targets;
        self.clusters = plan.clusters;
        (plan.tokens, is_changed)
    }
}
