//! The operator's life: it waits to lead, and works for as long as it does.

use std::time::Duration;

use k8s_openapi::api::rbac::v1::ClusterRole;
use kube::{Api, Client, Resource};
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use weir_policy::admit::Budgets;

use crate::election::Election;
use crate::gauges::Gauges;
use crate::mesh::MeshConfig;
use crate::writes::Writes;
use crate::{RETRY, controller};

const OWNER_POLL: Duration = Duration::from_secs(3);

pub struct Config {
    pub namespace: String,
    /// Unique among the operator's replicas.
    pub identity: String,
    /// The ClusterRole that owns what the operator writes, so that deleting it takes all of that away.
    pub owner: Option<String>,
    pub mesh: Option<MeshConfig>,
    pub budgets: Budgets,
}

pub struct Operator {
    client: Client,
    config: Config,
    writes: Writes,
    gauges: Gauges,
    leading: Gauge,
}

impl Operator {
    pub fn new(client: Client, config: Config, registry: &mut Registry) -> Self {
        let leading = Gauge::default();
        registry.register("operator_leader", "1 while this replica leads", leading.clone());
        Self { client, config, writes: Writes::new(registry), gauges: Gauges::new(registry), leading }
    }

    /// Runs until `stop`, and then hands over. It calls `ready` once it stands by, or leads and has stored the snapshot.
    pub async fn run(self, ready: impl Fn(), stop: impl Future) {
        let mut election = Election::new(self.client.clone(), &self.config.namespace, self.config.identity.clone());
        let running = async {
            loop {
                let acquired_at = election.acquire_lease(&ready).await;
                self.leading.set(1);
                tokio::select! {
                    biased;
                    () = election.renew_until_lost(acquired_at) => tracing::warn!("lost the Lease; no longer leading"),
                    () = async { loop { self.work(&ready).await } } => {}
                }
                self.leading.set(0);
            }
        };
        tokio::select! {
            biased;
            _ = stop => {}
            () = running => {}
        }
        election.release_lease().await;
    }

    /// Each term starts from what the cluster holds, since another leader may have changed it.
    async fn work(&self, ready: impl Fn()) {
        tracing::info!("leading");
        let roles = Api::<ClusterRole>::all(self.client.clone());
        let read_owner = async || {
            let name = self.config.owner.as_ref()?;
            insist("read the ClusterRole that --owner names", async || roles.get(name).await).await.owner_ref(&())
        };
        let owner = read_owner().await;
        // Kubernetes would delete each write for the old role at once, for ever.
        let owner_replaced = async {
            while read_owner().await == owner {
                tokio::time::sleep(OWNER_POLL).await;
            }
        };
        let controlling = controller::run(
            self.client.clone(),
            &self.config,
            owner.clone(),
            self.writes.clone(),
            self.gauges.show(),
            ready,
        );
        tokio::select! {
            () = controlling => {}
            () = owner_replaced => tracing::info!("the owner has been replaced; starting again"),
        }
    }
}

async fn insist<T, E: std::fmt::Display>(what: &str, attempt: impl AsyncFn() -> Result<T, E>) -> T {
    loop {
        match attempt().await {
            Ok(done) => return done,
            Err(error) => tracing::warn!(%error, "cannot {what}; trying again"),
        }
        tokio::time::sleep(RETRY).await;
    }
}
