//! From `kubectl apply` to a 429.

use std::time::{Duration, Instant};

use anyhow::Result;
use weir_tests::cluster::{Cluster, NAMESPACE};
use weir_tests::envoy::{Config, Envoy};
use weir_tests::policy::{allow, on};
use weir_tests::shop::Shop;
use weir_tests::until;
use weir_tests::weir::{Daemon, Folder, Server};

use crate::ONE_AT_A_TIME;

fn per_key(count: u32) -> String {
    on("checkout", &format!("{{name: per-key, key: [{{header: key}}], {}}}", allow(count)))
}

/// Everything running, with a limit of 5 for each key in force.
struct Running {
    envoy: Envoy,
    server: Server,
    operator: Daemon,
    cluster: Cluster,
    _shop: Shop,
}

impl Running {
    async fn start() -> Result<Self> {
        let (cluster, shop) = (Cluster::start().await?, Shop::start().await?);
        let (operator, server) = (cluster.operator().await?, cluster.server().await?);
        let files = Folder::with(&per_key(1))?;
        let config = Config::render(files.0.path(), server.grpc, (&["checkout"], shop.address), &[]).await?;
        let running = Self { envoy: Envoy::start("envoy", &config).await?, server, operator, cluster, _shop: shop };
        assert_eq!(running.passes("before").await?, 10);
        running.cluster.apply(&per_key(5)).await?;
        running.until_limit("5").await?;
        Ok(running)
    }

    /// How many of 10 requests pass.
    async fn passes(&self, key: &str) -> Result<usize> {
        self.envoy.get("/").header("key", key).passes(10).await
    }

    async fn until_limit(&self, limit: &str) -> Result<()> {
        until(limit, async || Ok(self.envoy.get("/").send().await?.header("x-ratelimit-limit").to_owned())).await
    }
}

#[tokio::test]
async fn an_applied_policy_gives_a_429_and_an_edit_is_live_in_a_second_and_keeps_what_was_used() -> Result<()> {
    let _turn = ONE_AT_A_TIME.lock().await;
    let running = Running::start().await?;
    assert_eq!(running.passes("a").await?, 5);

    running.cluster.apply(&per_key(8)).await?;
    let applied = Instant::now();
    running.until_limit("8").await?;
    assert!(applied.elapsed() < Duration::from_secs(1), "{:?}", applied.elapsed());
    assert_eq!(running.passes("a").await?, 3);

    until(
        true,
        async || Ok(running.cluster.get("shop", "wrl/checkout").await?["status"]["lastCalledTime"].is_string()),
    )
    .await?;

    running.cluster.kubectl(&["delete", "-n", "shop", "wrl", "checkout"]).await?;
    running.until_limit("").await?;
    assert_eq!(running.passes("a").await?, 10);
    Ok(())
}

#[tokio::test]
async fn the_server_restarts_with_the_operator_down() -> Result<()> {
    let _turn = ONE_AT_A_TIME.lock().await;
    let mut running = Running::start().await?;
    running.operator.process.kill();
    running.cluster.apply(&per_key(8)).await?;
    running.server.daemon.restart().await?;
    running.until_limit("5").await?;
    assert_eq!(running.passes("a").await?, 5);

    running.operator.restart().await?;
    running.until_limit("8").await
}

#[tokio::test]
async fn a_corrupt_or_deleted_snapshot_clears_no_policy_and_is_repaired() -> Result<()> {
    let _turn = ONE_AT_A_TIME.lock().await;
    let mut running = Running::start().await?;
    let stored =
        async |cluster: &Cluster| anyhow::Ok(cluster.get(NAMESPACE, "cm/weir-snapshot").await?["binaryData"].take());
    let whole = stored(&running.cluster).await?;
    let corrupt = ["patch", "-n", NAMESPACE, "cm/weir-snapshot", "-p", r#"{"binaryData":{"snapshot.json.gz":"AAAA"}}"#];
    let delete = ["delete", "-n", NAMESPACE, "cm/weir-snapshot"];
    for harm in [corrupt.as_slice(), &delete] {
        running.cluster.kubectl(harm).await?;
        until(whole.clone(), async || stored(&running.cluster).await).await?;
    }

    running.operator.process.kill();
    for harm in [corrupt.as_slice(), &delete] {
        running.cluster.kubectl(harm).await?;
        assert_eq!(running.passes(harm[0]).await?, 5);
    }
    running.server.daemon.process.wait_for_log("the snapshot is not whole gzip data").await?;
    running.operator.restart().await?;
    assert_eq!(stored(&running.cluster).await?, whole);
    Ok(())
}

#[tokio::test]
async fn losing_the_api_server_fails_no_request_and_no_probe() -> Result<()> {
    let _turn = ONE_AT_A_TIME.lock().await;
    let mut running = Running::start().await?;
    running.cluster.api_server.kill();
    running.server.daemon.process.wait_for_log("cannot watch").await?;
    assert_eq!(running.passes("a").await?, 5);
    for daemon in [&running.server.daemon, &running.operator] {
        assert_eq!(daemon.get("/readyz").status().await?, 200);
    }

    running.cluster.api_server.restart()?;
    running.cluster.ready().await?;
    running.cluster.apply(&per_key(8)).await?;
    running.until_limit("8").await?;
    assert_eq!(running.passes("a").await?, 3);
    running.cluster.condition(("shop", "checkout"), "Ready", "Ready").await.map(drop)
}
