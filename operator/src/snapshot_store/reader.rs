//! Assembles a snapshot from the ConfigMaps that a watch reports.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use k8s_openapi::api::core::v1::ConfigMap;
use weir_engine::snapshot::Snapshot;

use super::format::{
    CHUNK_KEY, CHUNK_NAME_PREFIX, Chunk, ChunkNames, MANIFEST_KEY, MANIFEST_NAME, Manifest, Shard, VERSION_1_KEY,
};
use crate::watch::Seen;

/// The snapshot's ConfigMaps, as the cluster has them.
#[derive(Default)]
pub(super) struct StoredObjects {
    pub is_listed: bool,
    pub manifest: Option<Vec<u8>>,
    pub version_1: Option<Vec<u8>>,
    /// By name. It is `None` if the content does not have the digest in the name.
    pub chunks: HashMap<String, Option<Arc<[u8]>>>,
}

/// Remembers the decoded shards, so that a change decodes only its own.
#[derive(Default)]
pub(super) struct SnapshotReader {
    namespaces: BTreeMap<String, Vec<(ChunkNames, Arc<Snapshot>)>>,
    /// The manifest or the version 1 snapshot that was last read completely.
    last_read: Option<Vec<u8>>,
    has_snapshot: bool,
}

impl StoredObjects {
    pub fn observe(&mut self, seen: Seen<ConfigMap>) {
        match seen {
            Seen::Object((_, name), object) => {
                let mut data = object.binary_data.unwrap_or_default();
                let mut take_bytes = |key| data.remove(key).map(|bytes| bytes.0);
                if name == MANIFEST_NAME {
                    self.manifest = take_bytes(MANIFEST_KEY);
                    self.version_1 = take_bytes(VERSION_1_KEY);
                } else if name.starts_with(CHUNK_NAME_PREFIX) {
                    let chunk =
                        take_bytes(CHUNK_KEY).map(|bytes| Chunk::new(&bytes)).filter(|chunk| chunk.name == name);
                    self.chunks.insert(name, chunk.map(|chunk| chunk.bytes));
                }
            }
            Seen::Deleted((_, name)) if name == MANIFEST_NAME => (self.manifest, self.version_1) = (None, None),
            Seen::Deleted((_, name)) => _ = self.chunks.remove(&name),
            Seen::Listed(keys) => {
                let names: std::collections::HashSet<_> = keys.into_iter().map(|(_, name)| name).collect();
                self.chunks.retain(|name, _| names.contains(name));
                if !names.contains(MANIFEST_NAME) {
                    (self.manifest, self.version_1) = (None, None);
                }
                self.is_listed = true;
            }
            Seen::Absent => {}
        }
    }

    /// Returns `None` if a chunk is missing or corrupt.
    pub fn get_shard(&self, names: &[String]) -> Option<Shard> {
        let get_chunk = |name: &String| Some(Chunk { name: name.clone(), bytes: self.chunks.get(name)?.clone()? });
        names.iter().map(get_chunk).collect::<Option<_>>().map(Shard)
    }
}

impl SnapshotReader {
    /// Returns `None` if nothing has changed, or if there is no usable snapshot, so that a fault never clears policies.
    ///
    /// A namespace whose shards cannot be read keeps its previous content. Before the first complete snapshot there is
    /// none, so that snapshot is returned only if `accepts_incomplete`.
    pub fn read(&mut self, objects: &StoredObjects, accepts_incomplete: bool) -> Option<Snapshot> {
        let Some(root) = objects.version_1.as_ref().or(objects.manifest.as_ref()) else {
            tracing::info!("ConfigMap {MANIFEST_NAME} holds no snapshot; the operator will write one");
            return None;
        };
        if self.last_read.as_ref() == Some(root) {
            return None;
        }
        let log_error = |error: &dyn std::fmt::Display| tracing::error!(%error, "skipping ConfigMap {MANIFEST_NAME}");
        if objects.version_1.is_some() {
            self.last_read = Some(root.clone());
            return Snapshot::decode(root).inspect_err(|error| log_error(error)).ok();
        }
        let manifest = Manifest::decode(root).inspect_err(|error| log_error(error)).ok()?;
        let mut previous = std::mem::take(&mut self.namespaces);
        let mut is_complete = true;
        for (namespace, shards) in manifest.namespaces {
            let existing = previous.remove(&namespace).unwrap_or_default();
            let read_shard = |names: ChunkNames| {
                let cached =
                    existing.iter().find(|(cached, _)| *cached == names).map(|(_, content)| Arc::clone(content));
                let content = cached.map_or_else(|| decode_shard(objects, &names), Ok)?;
                Ok((names, content))
            };
            let decoded = shards.into_iter().map(read_shard).collect::<Result<_, String>>();
            if let Err(cause) = &decoded {
                tracing::error!(namespace, cause, "cannot read the namespace's part of the snapshot");
                is_complete = false;
            }
            self.namespaces.insert(namespace, decoded.unwrap_or(existing));
        }
        self.last_read = is_complete.then(|| root.clone());
        self.has_snapshot |= is_complete || accepts_incomplete;
        let shards = self.namespaces.values().flatten().map(|(_, content)| &**content);
        self.has_snapshot.then(|| Snapshot::from_shards(shards))
    }
}

fn decode_shard(objects: &StoredObjects, names: &[String]) -> Result<Arc<Snapshot>, String> {
    let shard =
        objects.get_shard(names).ok_or_else(|| format!("one of the ConfigMaps {names:?} is missing or corrupt"))?;
    let bytes: Vec<_> = shard.0.iter().map(|chunk| &*chunk.bytes).collect();
    Snapshot::decode(&bytes.concat()).map(Arc::new).map_err(|error| error.to_string())
}
