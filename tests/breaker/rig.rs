//! An Envoy of each version. Each checks with its own replica, and reports to the other.

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use tokio::sync::MutexGuard;
use weir_tests::client::Call;
use weir_tests::envoy::{Config, Envoy, VERSIONS};
use weir_tests::policy::breaker;
use weir_tests::shop::{STATUS, Shop};
use weir_tests::store::Node;
use weir_tests::until;
use weir_tests::weir::{Folder, Server};

use crate::ONE_AT_A_TIME;

const SERVICES: [&str; 6] = ["payments", "catalog", "checkout", "recommendations", "llm", "llm-small"];

pub struct Rig {
    pub envoys: Vec<Envoy>,
    pub servers: Vec<Server>,
    pub redis: Node,
    pub shop: Shop,
    pub folder: Folder,
    _turn: MutexGuard<'static, ()>,
}

pub fn on_payments(fields: &str) -> String {
    breaker("payments", "Service/payments", fields)
}

impl Rig {
    pub async fn start(policies: &str) -> Result<Self> {
        let turn = ONE_AT_A_TIME.lock().await;
        let (redis, shop, folder) = (Node::start().await?, Shop::start().await?, Folder::with(policies)?);
        let mut rig = Self { envoys: Vec::new(), servers: Vec::new(), redis, shop, folder, _turn: turn };
        rig.servers = try_join_all([rig.replica(), rig.replica()]).await?;
        // Nothing listens there.
        let gone = format!("--backend=gone={}", weir_tests::process::free_address());
        let start = async |(index, version): (usize, &str)| {
            let (weir, backends) = (rig.servers[index].grpc, (SERVICES.as_slice(), rig.shop.address));
            let mut config = Config::render(rig.folder.0.path(), weir, backends, &[&gone]).await?;
            config.edit(|config| {
                let endpoint = &mut config["static_resources"]["clusters"][1]["load_assignment"]["endpoints"][0];
                let address = &mut endpoint["lb_endpoints"][0]["endpoint"]["address"]["socket_address"];
                address["port_value"] = rig.servers[1 - index].grpc.port().into();
            })?;
            Envoy::start(version, &config).await
        };
        rig.envoys = try_join_all(VERSIONS.into_iter().enumerate().map(start)).await?;
        Ok(rig)
    }

    pub async fn replica(&self) -> Result<Server> {
        self.folder.serve(&["--redis", &self.redis.url(), "--redis-timeout=1s"]).await
    }

    pub async fn edit(&self, policies: &str) -> Result<()> {
        let before = self.metric("weir_reloads_total", &[]).await?;
        self.folder.write(Folder::FILE, policies)?;
        until(before + 2, async || self.metric("weir_reloads_total", &[]).await).await
    }

    /// A call to `payments`, through the Envoy whose turn it is.
    pub fn call(&self, turn: usize, path: &str) -> Call {
        self.envoys[turn % 2].get(path).host("payments")
    }

    /// The same call through each Envoy.
    pub fn both(&self, path: &str) -> [Call; 2] {
        [0, 1].map(|turn| self.call(turn, path))
    }

    /// Waits until every replica has this level, and returns the cause.
    pub async fn until_level(&self, policy: &str, level: u64) -> Result<String> {
        let view = async |server: &Server| {
            let mut serving: serde_json::Value = serde_json::from_str(&server.daemon.get("/serving").text().await?)?;
            anyhow::Ok(serving["policies"][format!("DegradePolicy/shop/{policy}")]["level"].take())
        };
        for server in &self.servers {
            until(level, async || Ok(view(server).await?["level"].take())).await?;
        }
        Ok(view(&self.servers[0]).await?["cause"].as_str().unwrap_or_default().into())
    }

    /// Makes so many calls in a row, and waits until each has been counted with this result.
    pub async fn send(&self, times: usize, result: &str, shape: impl Fn(Call) -> Call) -> Result<()> {
        for turn in 0..times {
            let before = self.counted(result).await?;
            // A call whose answer is cut short is an error here.
            if let Ok(reply) = shape(self.call(turn, "/")).send().await {
                ensure!(reply.header("x-weir-refusal").is_empty(), "call {turn} was refused");
            }
            until(before + 1, async || self.counted(result).await).await?;
        }
        Ok(())
    }

    pub async fn fail(&self, times: usize) -> Result<()> {
        self.send(times, "error", |call| call.header(STATUS, "500")).await
    }

    pub async fn succeed(&self, times: usize) -> Result<()> {
        self.send(times, "success", |call| call).await
    }

    pub async fn counted(&self, result: &str) -> Result<u64> {
        self.metric("weir_breaker_calls_total", &[&format!("\"{result}\"")]).await
    }

    /// The sum over the replicas.
    pub async fn metric(&self, name: &str, labels: &[&str]) -> Result<u64> {
        Ok(try_join_all(self.servers.iter().map(|it| it.daemon.metric(name, labels))).await?.into_iter().sum())
    }

    /// Waits until every replica has the breaker `payments` in this state.
    pub async fn until(&self, state: &str) -> Result<()> {
        let labels = ["\"payments\"", &format!("\"{state}\"")];
        until(self.servers.len() as u64, async || self.metric("weir_breaker_state", &labels).await).await
    }

    /// How often the first replica has seen any breaker open, once the news of the last call has had time to spread.
    pub async fn trips(&self) -> Result<u64> {
        tokio::time::sleep(weir_tests::QUIET / 5).await;
        self.servers[0].daemon.metric("weir_breaker_transitions_total", &["\"open\""]).await
    }

    /// The first replica's account of the last change of state.
    pub async fn last_cause(&self) -> Result<String> {
        let serving: serde_json::Value = serde_json::from_str(&self.servers[0].daemon.get("/serving").text().await?)?;
        let transitions =
            serving["policies"]["CircuitBreakerPolicy/shop/payments"]["breaker"]["transitions"].as_array();
        let last = transitions.into_iter().flatten().rfind(|it| it["cause"] != "OpenTimeOver");
        Ok(last.and_then(|it| it["cause"].as_str()).unwrap_or_default().into())
    }

    /// So many calls at once. Returns how many were not refused.
    pub async fn crowd(&self, calls: usize, shape: impl Fn(Call) -> Call) -> Result<usize> {
        let calls: Vec<_> = (0..calls).map(|turn| shape(self.call(turn, "/"))).collect();
        let replies = try_join_all(calls.iter().map(Call::send)).await?;
        Ok(replies.iter().filter(|reply| reply.header("x-weir-refusal").is_empty()).count())
    }
}
