//! The example policies in a cluster, with two replicas on Valkey behind one Envoy.

use anyhow::Result;
use serde_json::Value;
use weir_tests::checkout;
use weir_tests::client::Call;
use weir_tests::cluster::Cluster;
use weir_tests::envoy::{Config, Envoy};
use weir_tests::process::{Finished, run};
use weir_tests::shop::Shop;
use weir_tests::store::Node;
use weir_tests::weir::{Daemon, Server};

const SERVICES: [&str; 4] = ["checkout", "bank", "recommendations", "catalog"];

pub struct Site {
    /// One for each server.
    pub envoys: Vec<Envoy>,
    pub servers: Vec<Server>,
    pub operator: Daemon,
    pub store: Node,
    pub cluster: Cluster,
    _shop: Shop,
}

impl Site {
    pub async fn start() -> Result<Self> {
        let (cluster, store, shop) = (Cluster::start().await?, Node::start().await?, Shop::start().await?);
        let (operator, mut servers, mut envoys) = (cluster.operator().await?, Vec::new(), Vec::new());
        for _ in 0..2 {
            let server = cluster.server_with(&["--redis", &store.url(), "--redis-timeout=1s"]).await?;
            let config = Config::render(&checkout("examples"), server.grpc, (&SERVICES, shop.address), &[]).await?;
            envoys.push(Envoy::start("envoy", &config).await?);
            servers.push(server);
        }
        let site = Self { envoys, servers, operator, store, cluster, _shop: shop };
        site.apply_examples(&[]).await?;
        site.cluster.kubectl(&["wait", "-n", "shop", "--for=condition=Ready", "weir", "--all"]).await?;
        Ok(site)
    }

    pub async fn apply_examples(&self, flags: &[&str]) -> Result<()> {
        let folder = checkout("examples").display().to_string();
        self.cluster.kubectl(&[&["apply", "-f", &folder], flags].concat()).await.map(drop)
    }

    /// Each key may place 5 a minute.
    pub fn order(&self, replica: usize, key: &str) -> Call {
        self.envoys[replica].get("/orders").method("POST").header("x-api-key", key)
    }

    /// The words of `line` are its arguments.
    pub async fn try_weir(&self, line: &str) -> Result<Finished> {
        run(&mut self.cluster.weir(&line.split(' ').collect::<Vec<_>>())?, "").await
    }

    pub async fn weir(&self, line: &str) -> Result<String> {
        self.try_weir(line).await?.success()
    }

    pub async fn json(&self, line: &str) -> Result<Value> {
        Ok(serde_json::from_str(&self.try_weir(&format!("{line} -o json")).await?.stdout)?)
    }

    /// Its row in `weir status`.
    pub async fn status(&self, policy: &str) -> Result<Value> {
        let all = self.json("status -A").await?;
        Ok(items(&all["policies"]).find(|it| it["name"] == policy).cloned().unwrap_or_default())
    }

    pub async fn events(&self, reason: &str) -> Result<String> {
        let (selector, form) = (format!("--field-selector=reason={reason}"), "-o=custom-columns=:.message");
        self.cluster.kubectl(&["get", "-n", "shop", "events", &selector, form]).await
    }
}

pub fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}
