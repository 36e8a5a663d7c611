//! The loop: take in what changed, plan, store the snapshot, write the mesh's config, and only then say so in status.
//!
//! The loop itself never waits for a plan or a write. Those run as tasks, and their results come back as events.

mod statuses;

use std::collections::{BTreeMap, HashSet};
use std::fmt::Debug;
use std::time::Duration;

use futures::stream::{self, BoxStream, SelectAll};
use futures::{FutureExt, StreamExt};
use k8s_openapi::api::core::v1::ConfigMap;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::api::ListParams;
use kube::{Api, Client};
use serde::de::DeserializeOwned;
use tokio::task::JoinSet;
use weir_engine::snapshot::PolicyKind;
use weir_policy::crd;

use self::statuses::StatusWrite;
use crate::filters::{FilterResults, Filters};
use crate::gauges::Shown;
use crate::mesh::{Mesh, MeshChange, MeshPlan, Presence};
use crate::plan::{self, Plan};
use crate::policies::{DroppedSource, Policies, PolicyKey, PolicyObject};
use crate::replicas::{self, Fleet, FleetUpdate};
use crate::snapshot_store::{SnapshotStore, SnapshotWriter, StoreWrite};
use crate::status_queue::StatusQueue;
use crate::watch::{self, Seen};
use crate::writes::{WriteError, Writes};
use crate::{Config, RETRY};

/// The loop runs at least this often, for retries and sweeps.
const TICK: Duration = Duration::from_millis(50);
const MAX_EVENTS_PER_ITERATION: usize = 256;
/// Each namespace has at most one.
const MAX_CONCURRENT_PLANS: usize = 4;

enum Change {
    Policy(PolicyKind, Seen<PolicyObject>),
    Bodies(Seen<ConfigMap>),
    Stored(Seen<ConfigMap>),
    Mesh(MeshChange),
    Fleet(FleetUpdate),
}

enum Completion {
    Plan(Plan),
    MeshPlan(Box<MeshPlan>),
    Store(Result<StoreWrite, WriteError>),
    Filters(FilterResults),
    Status(Box<StatusWrite>),
    PolicyFetched(DroppedSource, Option<Box<PolicyObject>>),
    BodiesFetched(DroppedSource, Option<Box<ConfigMap>>),
}

/// Without a complete stored manifest, nothing may be stored until all policies and their tokens are known.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Startup {
    Listing,
    PlanningAll,
    WaitingForTokens,
    Done,
}

pub(crate) struct Controller {
    client: Client,
    writes: Writes,
    store: SnapshotWriter,
    policies: Policies,
    mesh: Mesh,
    /// `None` until the replicas have been asked.
    fleet: Option<Fleet>,
    /// From the stored snapshot, and then from each mesh plan.
    tokens: Option<BTreeMap<String, String>>,
    startup: Startup,
    tasks: JoinSet<Completion>,
    /// The namespaces for which a dropped object is being fetched.
    fetching: HashSet<String>,
    status_queue: StatusQueue,
    status_write_count: usize,
    gauges: Shown,
}

/// Runs for as long as it is polled. It calls `ready` whenever the stored snapshot is up to date.
pub(crate) async fn run(
    client: Client,
    config: &Config,
    owner: Option<OwnerReference>,
    writes: Writes,
    gauges: Shown,
    ready: impl Fn(),
) {
    let store = SnapshotStore::new(client.clone(), &config.namespace);
    let mut stored_objects = store.watch_objects().boxed();
    let mut store = SnapshotWriter::new(store, owner.clone());
    while !store.is_listed()
        && let Some(seen) = stored_objects.next().await
    {
        store.observe(seen);
    }
    let budgets = config.budgets;
    let loading = tokio::task::spawn_blocking(move || {
        let mut stored = store.adopt_stored().unwrap_or_default();
        let tokens = stored.tokens.take();
        let active = plan::group_by_namespace(std::mem::take(&mut stored.policies));
        let mut policies = Policies::new(budgets, active, stored);
        store.list_namespaces().for_each(|namespace| policies.request_plan(namespace));
        (store, policies, tokens)
    });
    let Ok((store, policies, tokens)) = loading.await else { return };
    let mesh = Mesh::new(config.mesh.clone(), Filters::new(owner));
    let bodies = watch::watch_api(Api::all(client.clone()), "fallback ConfigMaps".into(), crd::BODY_LABEL);
    let mut changes = stream::select_all([
        stored_objects.map(Change::Stored).boxed(),
        mesh.watch_filters(&client).map(Change::Mesh).boxed(),
        bodies.map(Change::Bodies).boxed(),
        replicas::fleet(client.clone(), &config.namespace).map(Change::Fleet).boxed(),
    ]);
    for kind in PolicyKind::ALL {
        let resource = crd::resource(kind);
        let objects = watch::watch_api(Api::all_with(client.clone(), &resource), resource.plural, "");
        changes.push(objects.map(move |seen| Change::Policy(kind, seen)).boxed());
    }
    let controller = Controller {
        client,
        writes,
        store,
        policies,
        mesh,
        fleet: None,
        tokens,
        startup: Startup::Listing,
        tasks: JoinSet::new(),
        fetching: HashSet::new(),
        status_queue: StatusQueue::new(),
        status_write_count: 0,
        gauges,
    };
    controller.run_loop(changes, ready).await;
}

impl Controller {
    async fn run_loop(mut self, mut changes: SelectAll<BoxStream<'static, Change>>, ready: impl Fn()) {
        let mut targets = SelectAll::new();
        loop {
            if self.mesh.presence == Presence::Present && targets.is_empty() {
                tracing::info!("Istio is installed");
                targets.push(Mesh::watch_targets(&self.client));
            }
            let has_more = self.start_tasks();
            if self.store.is_idle() {
                ready();
            }
            // The connections to the API server are tasks on this thread too.
            tokio::task::yield_now().await;
            if !has_more {
                _ = tokio::time::timeout(TICK, self.handle_next_event(&mut changes, &mut targets)).await;
            }
            for _ in 0..MAX_EVENTS_PER_ITERATION {
                if self.handle_next_event(&mut changes, &mut targets).now_or_never().is_none() {
                    break;
                }
            }
        }
    }

    /// While the mesh is being planned, its inventory is with the planner, and changes to it wait in their watches.
    async fn handle_next_event(
        &mut self,
        changes: &mut SelectAll<BoxStream<'static, Change>>,
        targets: &mut SelectAll<BoxStream<'static, MeshChange>>,
    ) {
        tokio::select! {
            Some(change) = changes.next() => self.observe(change),
            Some(change) = targets.next(), if !self.mesh.is_planning() => self.mesh.observe(change),
            Some(result) = self.tasks.join_next() => match result {
                Ok(completion) => self.complete_task(completion),
                Err(error) => std::panic::resume_unwind(error.into_panic()),
            },
        }
    }

    fn observe(&mut self, change: Change) {
        match change {
            Change::Policy(kind, seen) => self.policies.observe(kind, seen),
            Change::Bodies(seen) => self.policies.observe_bodies(seen),
            Change::Stored(seen) => self.store.observe(seen),
            Change::Mesh(change) => self.mesh.observe(change),
            Change::Fleet(update) => {
                let (changed_keys, affects_all) = self.fleet.get_or_insert_default().apply_update(update);
                for key in changed_keys.iter().filter_map(|key| PolicyKey::parse(key)) {
                    self.queue_status(key);
                }
                if affects_all {
                    self.status_queue.request_sweep();
                }
            }
        }
    }

    fn complete_task(&mut self, completion: Completion) {
        match completion {
            Completion::Plan(plan) => {
                self.policies.complete_plan(plan);
                if self.startup == Startup::PlanningAll {
                    self.startup = Startup::WaitingForTokens;
                }
            }
            Completion::MeshPlan(plan) => {
                let (tokens, is_changed) = self.mesh.complete_plan(*plan);
                self.set_tokens(tokens);
                if is_changed {
                    self.status_queue.request_sweep();
                }
                if self.startup == Startup::WaitingForTokens {
                    self.startup = Startup::Done;
                }
            }
            Completion::Store(result) => self.store.complete_write(result),
            Completion::Filters(results) => self.mesh.filters.complete_writes(results),
            Completion::Status(write) => self.complete_status_write(*write),
            Completion::PolicyFetched(source, object) => {
                let object = object.filter(|object| self.policies.is_dropped(&source, &object.metadata));
                if let Some((kind, object)) = source.kind.zip(object) {
                    self.policies.observe(kind, Seen::Object((source.namespace.clone(), source.name), object));
                }
                self.complete_fetch(source.namespace);
            }
            Completion::BodiesFetched(source, object) => {
                if let Some(object) = object.filter(|object| self.policies.is_dropped(&source, &object.metadata)) {
                    self.policies.observe_bodies(Seen::Object((source.namespace.clone(), source.name), object));
                }
                self.complete_fetch(source.namespace);
            }
        }
    }

    fn set_tokens(&mut self, tokens: Option<BTreeMap<String, String>>) {
        if tokens == self.tokens {
            return;
        }
        let outdated = &mut self.policies.outdated_shards;
        if let (Some(before), Some(after)) = (&self.tokens, &tokens) {
            for (one, other) in [(before, after), (after, before)] {
                let changed = one.iter().filter(|(id, token)| other.get(*id) != Some(token));
                outdated.extend(changed.filter_map(|(id, _)| Some(id.split_once('/')?.0.to_owned())));
            }
        } else {
            self.policies.invalidate_all_shards();
        }
        self.tokens = tokens;
    }

    /// Starts the plans and the writes that are due. Returns whether more can be started at once.
    fn start_tasks(&mut self) -> bool {
        if !self.policies.is_listed() {
            return false;
        }
        if self.startup == Startup::Listing {
            self.startup = if self.store.is_complete() { Startup::Done } else { Startup::PlanningAll };
            if self.startup == Startup::PlanningAll {
                self.start_plan(true);
            }
        }
        if self.startup == Startup::PlanningAll {
            return false;
        }
        while self.policies.planning_count() < MAX_CONCURRENT_PLANS && self.start_plan(false) {}
        if let Some(planning) = self.mesh.start_plan(self.policies.active_version, &|| self.policies.build_snapshot()) {
            self.tasks.spawn_blocking(move || Completion::MeshPlan(planning().into()));
        }
        if self.startup != Startup::Done {
            return false;
        }
        for namespace in std::mem::take(&mut self.policies.outdated_shards) {
            if let Some(shards) = self.policies.build_shards(&namespace, self.tokens.as_ref()) {
                self.store.set_desired(&namespace, shards);
            }
            self.start_fetch(&namespace);
        }
        if let Some(writing) = self.store.start_write(&self.writes) {
            self.tasks.spawn(writing.map(Completion::Store));
        }
        if self.store.is_complete()
            && let Some(writing) =
                self.mesh.filters.start_writes(&self.client, &self.writes, &|namespace| self.store.is_stored(namespace))
        {
            self.tasks.spawn(writing.map(Completion::Filters));
        }
        self.start_status_writes()
    }

    /// Returns false if no namespace can be planned now.
    fn start_plan(&mut self, includes_all: bool) -> bool {
        let Some(input) = self.policies.start_plan(includes_all) else { return false };
        self.tasks.spawn_blocking(move || Completion::Plan(plan::create_plan(input)));
        true
    }

    /// Fetches one object of `namespace` that was dropped for lack of budget and fits now.
    fn start_fetch(&mut self, namespace: &str) {
        let Some(source) =
            self.policies.find_dropped_source(namespace).filter(|_| self.fetching.insert(namespace.into()))
        else {
            return;
        };
        let client = self.client.clone();
        self.tasks.spawn(async move {
            if let Some(kind) = source.kind {
                let object =
                    fetch_object(Api::namespaced_with(client, &source.namespace, &crd::resource(kind)), &source.name)
                        .await;
                Completion::PolicyFetched(source, object)
            } else {
                let object = fetch_object(Api::namespaced(client, &source.namespace), &source.name).await;
                Completion::BodiesFetched(source, object)
            }
        });
    }

    fn complete_fetch(&mut self, namespace: String) {
        self.fetching.remove(&namespace);
        self.policies.outdated_shards.insert(namespace);
    }
}

/// It lists by name, since the operator may not get. After a failure it pauses, because the caller tries again.
async fn fetch_object<Object: Clone + DeserializeOwned + Debug>(api: Api<Object>, name: &str) -> Option<Box<Object>> {
    let result = api.list(&ListParams::default().fields(&format!("metadata.name={name}"))).await;
    let result = result.inspect_err(|error| tracing::warn!(%error, name, "cannot fetch an object; trying again"));
    let object = result.ok().and_then(|mut list| list.items.pop());
    if object.is_none() {
        tokio::time::sleep(RETRY).await;
    }
    object.map(Box::new)
}
