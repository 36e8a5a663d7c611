//! The ConfigMaps through which the operator hands policies to the servers.

mod format;
mod reader;
mod writer;

use futures::{Stream, StreamExt, stream};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{Api, Client};
use weir_engine::snapshot::Snapshot;

pub(crate) use self::format::Shard;
use self::reader::{SnapshotReader, StoredObjects};
pub(crate) use self::writer::{SnapshotWriter, StoreWrite};
use crate::MANAGER;
use crate::watch::{self, Seen};

const LABEL: &str = "app.kubernetes.io/managed-by";
const MAX_EVENTS_PER_READ: usize = 1024;

#[derive(Clone)]
pub struct SnapshotStore(Api<ConfigMap>);

impl SnapshotStore {
    pub fn new(client: Client, namespace: &str) -> Self {
        Self(Api::namespaced(client, namespace))
    }

    /// Each snapshot that is stored. One that is missing or corrupt is passed over, so it never clears policy.
    pub fn snapshots(&self) -> impl Stream<Item = Snapshot> + use<> {
        let batches = self.watch_objects().boxed().ready_chunks(MAX_EVENTS_PER_READ);
        let state = (batches, StoredObjects::default(), SnapshotReader::default());
        let results = stream::unfold(state, async |(mut batches, mut objects, mut reader)| {
            let events = batches.next().await?;
            let reading = tokio::task::spawn_blocking(move || {
                for event in events {
                    objects.observe(event);
                }
                let snapshot = if objects.is_listed { reader.read(&objects, false) } else { None };
                (snapshot, (batches, objects, reader))
            });
            reading.await.ok()
        });
        results.filter_map(std::future::ready)
    }

    pub(crate) fn watch_objects(&self) -> impl Stream<Item = Seen<ConfigMap>> + use<> {
        watch::watch_api(self.0.clone(), "the snapshot".into(), &format!("{LABEL}={MANAGER}"))
    }
}
