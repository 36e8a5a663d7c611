//! Keeps the snapshot's ConfigMaps equal to the desired shards: it writes, repairs and prunes them.

use std::collections::{BTreeMap, HashSet};

use futures::future::try_join_all;
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::ConfigMap;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::Api;
use kube::api::{DeleteParams, ObjectMeta, Patch, PatchParams, PostParams};
use tokio::time::Instant;
use weir_engine::snapshot::Snapshot;

use super::format::{CHUNK_KEY, Chunk, MANIFEST_KEY, MANIFEST_NAME, Manifest, Shard, VERSION_1_KEY};
use super::reader::{SnapshotReader, StoredObjects};
use super::{LABEL, SnapshotStore};
use crate::watch::Seen;
use crate::writes::{BATCH, WriteError, Writes};
use crate::{MANAGER, RETRY};

/// A batch ends with the chunk that reaches this size, so that one large namespace delays the others only briefly.
const MAX_BATCH_BYTES: usize = 500_000;

pub(crate) struct SnapshotWriter {
    api: Api<ConfigMap>,
    owner: Option<OwnerReference>,
    stored: StoredObjects,
    /// The shards that the manifest must list. All of their chunks have been stored.
    published: BTreeMap<String, Vec<Shard>>,
    /// The shards that replace a namespace's published ones once their chunks are stored.
    pending: BTreeMap<String, Vec<Shard>>,
    /// The namespaces whose published shards are not in the stored manifest yet.
    unconfirmed: HashSet<String>,
    /// False while `published` lacks some of the initial namespaces. Writing it then would clear their policies.
    is_complete: bool,
    may_have_writes: bool,
    is_writing: bool,
    retry_at: Instant,
}

/// One step towards the desired state.
pub(crate) enum StoreWrite {
    CreateChunks(Vec<(String, std::sync::Arc<[u8]>)>),
    Manifest(Vec<u8>),
    DeleteChunks(Vec<String>),
}

impl SnapshotWriter {
    pub fn new(store: SnapshotStore, owner: Option<OwnerReference>) -> Self {
        Self {
            api: store.0,
            owner,
            stored: StoredObjects::default(),
            published: BTreeMap::new(),
            pending: BTreeMap::new(),
            unconfirmed: HashSet::new(),
            is_complete: false,
            may_have_writes: true,
            is_writing: false,
            retry_at: Instant::now(),
        }
    }

    pub fn observe(&mut self, seen: Seen<ConfigMap>) {
        self.stored.observe(seen);
        self.may_have_writes = true;
    }

    pub fn is_listed(&self) -> bool {
        self.stored.is_listed
    }

    /// Returns the stored snapshot. If it has a complete manifest, its shards stay published until they are replaced.
    pub fn adopt_stored(&mut self) -> Option<Snapshot> {
        let snapshot = SnapshotReader::default().read(&self.stored, true)?;
        let adopt_shards = || {
            let namespaces = Manifest::decode(self.stored.manifest.as_ref()?).ok()?.namespaces.into_iter();
            let get_shards = |shards: Vec<Vec<String>>| {
                shards.iter().map(|names| self.stored.get_shard(names)).collect::<Option<_>>()
            };
            namespaces.map(|(namespace, shards)| Some((namespace, get_shards(shards)?))).collect()
        };
        if let Some(published) = adopt_shards() {
            self.published = published;
            self.is_complete = true;
        }
        Some(snapshot)
    }

    /// True if every namespace that has no desired shards yet keeps its stored ones.
    pub fn is_complete(&self) -> bool {
        self.is_complete
    }

    pub fn list_namespaces(&self) -> impl Iterator<Item = &String> {
        self.published.keys()
    }

    /// With no shards, the namespace is removed.
    pub fn set_desired(&mut self, namespace: &str, shards: Vec<Shard>) {
        if self.published.get(namespace).map_or(&[][..], Vec::as_slice) == shards {
            self.pending.remove(namespace);
        } else {
            self.pending.insert(namespace.into(), shards);
        }
        self.may_have_writes = true;
    }

    /// Whether the servers can read the namespace's desired shards.
    pub fn is_stored(&self, namespace: &str) -> bool {
        self.is_complete && !self.pending.contains_key(namespace) && !self.unconfirmed.contains(namespace)
    }

    pub fn is_idle(&self) -> bool {
        self.is_complete && !self.may_have_writes && !self.is_writing
    }

    /// Starts the most urgent write, unless one is in progress. Pass its result to [`Self::complete_write`].
    ///
    /// Call it only once every namespace has its desired shards, or [`Self::is_complete`].
    pub fn start_write(
        &mut self,
        writes: &Writes,
    ) -> Option<impl Future<Output = Result<StoreWrite, WriteError>> + use<>> {
        if self.is_writing || !self.may_have_writes || Instant::now() < self.retry_at {
            return None;
        }
        let write = self.select_write();
        self.is_writing = write.is_some();
        self.may_have_writes = write.is_some();
        Some(execute_write(self.api.clone(), self.owner.clone(), writes.clone(), write?))
    }

    pub fn complete_write(&mut self, result: Result<StoreWrite, WriteError>) {
        self.is_writing = false;
        match result {
            Ok(StoreWrite::CreateChunks(chunks)) => {
                self.stored.chunks.extend(chunks.into_iter().map(|(name, bytes)| (name, Some(bytes))));
            }
            Ok(StoreWrite::Manifest(bytes)) => {
                tracing::info!(namespaces = self.published.len(), "stored the snapshot");
                self.stored.manifest = Some(bytes);
                self.stored.version_1 = None;
                self.unconfirmed.clear();
            }
            Ok(StoreWrite::DeleteChunks(names)) => {
                for name in names {
                    self.stored.chunks.remove(&name);
                }
            }
            Err(error) => {
                tracing::error!(%error, "cannot store the snapshot; trying again");
                self.retry_at = Instant::now() + RETRY;
            }
        }
    }

    fn select_write(&mut self) -> Option<StoreWrite> {
        let corrupt = self.stored.chunks.iter().filter(|(_, bytes)| bytes.is_none()).map(|(name, _)| name.clone());
        let corrupt: Vec<_> = corrupt.take(BATCH).collect();
        if !corrupt.is_empty() {
            return Some(StoreWrite::DeleteChunks(corrupt));
        }
        let is_missing = |chunk: &&Chunk| !self.stored.chunks.contains_key(&chunk.name);
        for (namespace, shards) in
            self.pending.extract_if(.., |_, shards| !list_chunks(shards).any(|chunk| is_missing(&chunk)))
        {
            if shards.is_empty() {
                self.published.remove(&namespace);
            } else {
                self.published.insert(namespace.clone(), shards);
            }
            self.unconfirmed.insert(namespace);
        }
        self.is_complete |= self.pending.is_empty();
        if self.is_complete {
            let manifest = Manifest::new(&self.published).encode();
            if self.stored.manifest.as_ref() != Some(&manifest) || self.stored.version_1.is_some() {
                return Some(StoreWrite::Manifest(manifest));
            }
            self.unconfirmed.clear();
        }
        let required = || self.pending.values().chain(self.published.values()).flat_map(|shards| list_chunks(shards));
        let mut missing: Vec<_> = required().filter(is_missing).collect();
        missing.sort_by_key(|chunk| (chunk.bytes.len(), &chunk.name));
        missing.dedup_by_key(|chunk| &chunk.name);
        let required_names: HashSet<_> = required().map(|chunk| &chunk.name).collect();
        let unused: Vec<_> = self
            .stored
            .chunks
            .keys()
            .filter(|name| self.is_complete && !required_names.contains(name))
            .take(BATCH)
            .cloned()
            .collect();
        // A full batch of unused chunks goes first, so that constant edits cannot postpone pruning for ever.
        if unused.len() == BATCH || missing.is_empty() {
            return (!unused.is_empty()).then_some(StoreWrite::DeleteChunks(unused));
        }
        let mut batch_bytes = 0;
        let batch = missing.into_iter().take(BATCH).take_while(|chunk| {
            batch_bytes += chunk.bytes.len();
            batch_bytes - chunk.bytes.len() < MAX_BATCH_BYTES
        });
        Some(StoreWrite::CreateChunks(batch.map(|chunk| (chunk.name.clone(), chunk.bytes.clone())).collect()))
    }
}

fn list_chunks(shards: &[Shard]) -> impl Iterator<Item = &Chunk> {
    shards.iter().flat_map(|shard| &shard.0)
}

async fn execute_write(
    api: Api<ConfigMap>,
    owner: Option<OwnerReference>,
    writes: Writes,
    write: StoreWrite,
) -> Result<StoreWrite, WriteError> {
    let build_object = |name: &str, key: &str, bytes: &[u8]| ConfigMap {
        metadata: ObjectMeta {
            name: Some(name.into()),
            labels: Some([(LABEL.into(), MANAGER.into())].into()),
            owner_references: owner.clone().map(|owner| vec![owner]),
            ..ObjectMeta::default()
        },
        binary_data: Some([(key.into(), ByteString(bytes.into()))].into()),
        ..ConfigMap::default()
    };
    let ignore_status = |result: kube::Result<()>, code| match result {
        Err(kube::Error::Api(status)) if status.code == code => Ok(()),
        result => result,
    };
    match &write {
        StoreWrite::CreateChunks(chunks) => {
            let params = PostParams { field_manager: Some(MANAGER.into()), ..PostParams::default() };
            let create_chunk =
                async |object: ConfigMap| ignore_status(api.create(&params, &object).await.map(drop), 409);
            let objects = chunks
                .iter()
                .map(|(name, bytes)| ConfigMap { immutable: Some(true), ..build_object(name, CHUNK_KEY, bytes) });
            try_join_all(objects.map(|object| writes.run(create_chunk(object))).collect::<Vec<_>>()).await?;
        }
        StoreWrite::Manifest(bytes) => {
            let object = build_object(MANIFEST_NAME, MANIFEST_KEY, bytes);
            let params = PatchParams::apply(MANAGER).force();
            let written = writes.run(api.patch(MANIFEST_NAME, &params, &Patch::Apply(object))).await?;
            // Applying leaves a version 1 snapshot in place if it was restored under another field manager.
            if written.binary_data.is_some_and(|data| data.contains_key(VERSION_1_KEY)) {
                writes
                    .run(api.patch_metadata(
                        MANIFEST_NAME,
                        &PatchParams::default(),
                        &Patch::Merge(serde_json::json!({"binaryData": {VERSION_1_KEY: null}})),
                    ))
                    .await?;
            }
        }
        StoreWrite::DeleteChunks(names) => {
            let delete_chunk =
                async |name: String| ignore_status(api.delete(&name, &DeleteParams::default()).await.map(drop), 404);
            try_join_all(names.iter().map(|name| writes.run(delete_chunk(name.clone()))).collect::<Vec<_>>()).await?;
        }
    }
    Ok(write)
}
