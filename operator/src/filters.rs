//! Keeps the cluster's EnvoyFilters as the plan wants them: it writes, repairs and prunes.

use std::collections::{BTreeMap, HashMap};
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::api::{ApiResource, DeleteParams, DynamicObject, GroupVersionKind, Patch, PatchParams, PostParams};
use kube::{Api, Client, ResourceExt};
use serde_json::{Value, json};
use tokio::time::Instant;
use weir_engine::snapshot::ISTIO;
use weir_mesh::istio::{EnvoyFilter, Key};

use crate::watch::Seen;
use crate::writes::{BATCH, WriteError, Writes};
use crate::{MANAGER, RETRY};

const TOO_OLD: &str = "connectionPool needs Istio 1.31 or later, and is not applied; set it in a DestinationRule";
const UPGRADE_RETRY: Duration = Duration::from_mins(1);

pub(crate) fn resource() -> ApiResource {
    ApiResource::from_gvk(&GroupVersionKind::gvk(ISTIO, "v1alpha3", "EnvoyFilter"))
}

/// The EnvoyFilters of one plan, each with the digest of its spec.
#[derive(Clone, Default)]
pub(crate) struct DesiredFilters {
    hasher: RandomState,
    filters: Arc<BTreeMap<Key, (Arc<EnvoyFilter>, u64)>>,
}

/// The result of each write in a batch. A deletion has no object.
pub(crate) type FilterResults = Vec<(Key, Result<Option<DynamicObject>, WriteError>)>;

/// Only digests are kept of what the cluster holds, since a thousand EnvoyFilters take 100 MB parsed.
#[derive(Default)]
pub(crate) struct Filters {
    owner: Option<OwnerReference>,
    /// False until the first plan. Pruning before that would delete every filter.
    is_planned: bool,
    desired: DesiredFilters,
    /// The digest and the generation.
    held: HashMap<Key, (u64, Version)>,
    failed: HashMap<Key, (String, Instant)>,
    /// When to look for due writes next. `None` if there are none until something changes.
    scan_at: Option<Instant>,
    /// The desired filters when the batch in progress started.
    writing: Option<DesiredFilters>,
}

impl DesiredFilters {
    /// Only the filters that have changed are serialized for their digest.
    pub fn replace_with(self, filters: Vec<EnvoyFilter>) -> Self {
        let filters = filters.into_iter().map(|filter| {
            let key = (filter.namespace.clone(), filter.name.clone());
            let unchanged = self.filters.get(&key).filter(|(previous, _)| **previous == filter).cloned();
            let entry = unchanged.unwrap_or_else(|| {
                let digest = self.compute_digest(filter.to_json()["spec"].take(), true);
                (Arc::new(filter), digest)
            });
            (key, entry)
        });
        Self { filters: Arc::new(filters.collect()), hasher: self.hasher }
    }

    fn compute_digest(&self, mut spec: Value, is_owned: bool) -> u64 {
        spec.sort_all_objects();
        self.hasher.hash_one((spec.to_string(), is_owned))
    }

    fn get_digest(&self, key: &Key) -> Option<u64> {
        self.filters.get(key).map(|(_, digest)| *digest)
    }
}

/// A uid and a generation.
type Version = (Option<String>, Option<i64>);

impl Filters {
    pub fn new(owner: Option<OwnerReference>) -> Self {
        Self { owner, ..Self::default() }
    }

    pub fn observe(&mut self, seen: Seen) {
        self.scan_at = Some(Instant::now());
        match seen {
            Seen::Object(key, object) => self.hold(key, *object),
            Seen::Deleted(key) => _ = self.held.remove(&key),
            Seen::Listed(all) => self.held.retain(|key, _| all.contains(key)),
            Seen::Absent => self.held.clear(),
        }
    }

    fn hold(&mut self, key: Key, mut object: DynamicObject) {
        let version = (object.uid(), object.metadata.generation);
        // The watch may bring news that is older than the answer to a write.
        if self.held.get(&key).is_none_or(|(_, known)| known.0 != version.0 || known.1 <= version.1) {
            let is_owned = self.owner.iter().all(|owner| object.owner_references().contains(owner));
            self.held.insert(key, (self.desired.compute_digest(object.data["spec"].take(), is_owned), version));
        }
    }

    pub fn desired(&self) -> DesiredFilters {
        self.desired.clone()
    }

    pub fn set_desired(&mut self, desired: DesiredFilters) {
        self.failed.retain(|key, _| {
            let digest = desired.get_digest(key);
            digest == self.desired.get_digest(key) && (digest.is_some() || self.held.contains_key(key))
        });
        self.desired = desired;
        self.is_planned = true;
        self.scan_at = Some(Instant::now());
    }

    fn is_written(&self, key: &Key) -> bool {
        self.desired.get_digest(key) == self.held.get(key).map(|(digest, _)| *digest)
    }

    /// Whether this one waits for its first attempt.
    pub fn is_pending(&self, key: &Key) -> bool {
        !self.is_written(key) && !self.failed.contains_key(key)
    }

    /// Why the cluster does not hold this one as desired, if it does not.
    pub fn fault(&self, key: &Key) -> Option<String> {
        let cause = || self.failed.get(key).map_or("it is being written", |(cause, _)| cause);
        (!self.is_written(key)).then(|| format!("EnvoyFilter {}/{}: {}", key.0, key.1, cause()))
    }

    /// Starts one batch of the writes that are due, unless one is in progress. Pass its results to
    /// [`Self::complete_writes`]. A namespace's filters wait until `is_stored` says that the servers can have its policies.
    pub fn start_writes(
        &mut self,
        client: &Client,
        writes: &Writes,
        is_stored: &dyn Fn(&str) -> bool,
    ) -> Option<impl Future<Output = FilterResults> + use<>> {
        if !self.is_planned || self.writing.is_some() || self.scan_at? > Instant::now() {
            return None;
        }
        let (keys, deferred): (Vec<_>, Vec<_>) = self.list_due_keys().into_iter().partition(|key| is_stored(&key.0));
        let has_deferred = !deferred.is_empty();
        let batch = keys.into_iter().take(BATCH).cloned().map(|key| {
            let filter = self.desired.filters.get(&key).map(|(filter, _)| Arc::clone(filter));
            let writing = write_filter(client.clone(), key.clone(), filter, self.owner.clone());
            let writes = writes.clone();
            async move { (key, writes.run(writing).await) }
        });
        let batch: Vec<_> = batch.collect();
        self.writing = (!batch.is_empty()).then(|| self.desired.clone());
        let retry_delay = if has_deferred { RETRY / 20 } else { RETRY / 4 };
        self.scan_at = (has_deferred || !self.failed.is_empty()).then(|| Instant::now() + retry_delay);
        self.writing.is_some().then(|| join_all(batch))
    }

    /// The namespaces are served round-robin. Within each, HTTP filters go before the routes that enable them.
    fn list_due_keys(&self) -> Vec<&Key> {
        let now = Instant::now();
        let is_due = |key: &Key| !self.is_written(key) && self.failed.get(key).is_none_or(|(_, at)| *at <= now);
        let mut due: Vec<_> = self.desired.filters.iter().filter(|(key, _)| is_due(key)).collect();
        due.sort_by_key(|(key, (filter, _))| (&key.0, !filter.has_filters()));
        let shuffle = RandomState::new();
        let ranked = due.chunk_by(|a, b| a.0.0 == b.0.0).flat_map(|namespace| {
            let order = shuffle.hash_one(&namespace[0].0.0);
            namespace
                .iter()
                .enumerate()
                .map(move |(rank, (key, _))| (self.failed.contains_key(*key), rank, order, *key))
        });
        let mut ranked: Vec<_> = ranked.collect();
        // What is replaced goes last, so that no limit lapses in between.
        if ranked.iter().all(|(has_failed, ..)| *has_failed) {
            let unused = self.held.keys().filter(|&key| !self.desired.filters.contains_key(key) && is_due(key));
            ranked.extend(unused.map(|key| (self.failed.contains_key(key), 0, 0, key)));
        }
        ranked.sort_unstable();
        ranked.into_iter().map(|(.., key)| key).collect()
    }

    pub fn complete_writes(&mut self, results: FilterResults) {
        let written_from = self.writing.take().unwrap_or_default();
        self.scan_at = Some(Instant::now());
        for (key, result) in results {
            self.failed.remove(&key);
            let is_outdated = written_from.get_digest(&key) != self.desired.get_digest(&key);
            let cause = match result {
                Ok(written) => {
                    match written {
                        Some(object) => self.hold(key.clone(), object),
                        None => _ = self.held.remove(&key),
                    }
                    let is_altered = !is_outdated && !self.is_written(&key);
                    is_altered.then(|| "the API server stores something other than what was sent".into())
                }
                Err(_) if is_outdated => None,
                Err(error) if error.to_string().contains(EnvoyFilter::REPLACE_LIST) => {
                    self.failed.insert(key, (TOO_OLD.into(), Instant::now() + UPGRADE_RETRY));
                    continue;
                }
                Err(error) => Some(error.to_string()),
            };
            if let Some(cause) = cause {
                tracing::warn!(cause, namespace = key.0, name = key.1, "cannot write an EnvoyFilter; trying again");
                self.failed.insert(key, (cause, Instant::now() + RETRY));
            }
        }
    }
}

/// With no `filter`, the object is deleted.
async fn write_filter(
    client: Client,
    key: Key,
    filter: Option<Arc<EnvoyFilter>>,
    owner: Option<OwnerReference>,
) -> kube::Result<Option<DynamicObject>> {
    let api = Api::<DynamicObject>::namespaced_with(client, &key.0, &resource());
    let Some(filter) = filter else {
        return match api.delete(&key.1, &DeleteParams::default()).await {
            Err(kube::Error::Api(status)) if status.code == 404 => Ok(None),
            result => result.map(|_| None),
        };
    };
    let mut desired = filter.to_json();
    desired["metadata"]["ownerReferences"] = json!(owner.as_slice());
    let mut written = api.patch(&key.1, &PatchParams::apply(MANAGER).force(), &Patch::Apply(&desired)).await?;
    // Applying leaves the fields that somebody else has added, such as another label in the selector.
    if written.data["spec"] != desired["spec"] {
        written.data["spec"] = desired["spec"].take();
        let params = PostParams { field_manager: Some(MANAGER.into()), ..PostParams::default() };
        written = api.replace(&key.1, &params, &written).await?;
    }
    Ok(Some(written))
}
