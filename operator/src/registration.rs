//! How a server replica tells the operator where it is.

use std::net::SocketAddr;
use std::time::Duration;

use futures::StreamExt;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::api::{DeleteParams, ObjectMeta, PostParams};
use kube::runtime::watcher::watch_object;
use kube::{Api, Client, ResourceExt};
use tokio::time::timeout;

use crate::RETRY;
use crate::contact::{ADDRESS, LABEL, PASS};
use crate::watch::retrying;

const PATIENCE: Duration = Duration::from_secs(2);

/// One replica's own Lease.
pub struct Registration {
    api: Api<Lease>,
    lease: Lease,
}

impl Registration {
    /// With its pod as the owner, the Lease goes when the pod does.
    pub fn new(
        client: Client,
        namespace: &str,
        name: &str,
        (admin, pass): (SocketAddr, String),
        pod: Option<(String, String)>,
    ) -> Self {
        let owner = |(name, uid)| OwnerReference {
            api_version: "v1".into(),
            kind: "Pod".into(),
            name,
            uid,
            ..OwnerReference::default()
        };
        let metadata = ObjectMeta {
            name: Some(name.into()),
            labels: Some([(LABEL.into(), "server".into())].into()),
            annotations: Some([(ADDRESS.into(), admin.to_string()), (PASS.into(), pass)].into()),
            owner_references: pod.map(|pod| vec![owner(pod)]),
            ..ObjectMeta::default()
        };
        Self { api: Api::namespaced(client, namespace), lease: Lease { metadata, spec: None } }
    }

    /// Signs in, and does so again whenever the leader has given this replica up.
    pub async fn keep(&self) {
        let mut seen = retrying("this replica's Lease", watch_object(self.api.clone(), &self.lease.name_any())).boxed();
        while let Some(lease) = seen.next().await {
            while lease.is_none()
                && let Err(error) = self.api.create(&PostParams::default(), &self.lease).await
                && !matches!(&error, kube::Error::Api(status) if status.code == 409)
            {
                tracing::warn!(%error, "cannot sign in with the operator; trying again");
                tokio::time::sleep(RETRY).await;
            }
        }
    }

    /// If this fails, the leader finds out by asking.
    pub async fn leave(&self) {
        _ = timeout(PATIENCE, self.api.delete(&self.lease.name_any(), &DeleteParams::default())).await;
    }
}
