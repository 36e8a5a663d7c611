//! How soon a change of level is live on three replicas, for `docs/performance.md`.

use std::time::{Duration, Instant};

use anyhow::Result;
use futures::future::try_join_all;
use weir_tests::cluster::Cluster;
use weir_tests::envoy::{Config, Envoy};
use weir_tests::policy::degrade;
use weir_tests::shop::Shop;
use weir_tests::store::Node;
use weir_tests::until;
use weir_tests::weir::Folder;

const ROUNDS: usize = 10;

fn policy(level: u8) -> String {
    let fields = format!("level: {level}, escalate: [{{level: 1, requestRateAbove: 10/s}}], recoverAfter: 1s");
    degrade("soft", "Service/payments", &fields)
}

fn row(name: &str, mut times: Vec<Duration>) {
    times.sort_unstable();
    println!("| {name} | {} ms | {} ms |", times[ROUNDS / 2].as_millis(), times[ROUNDS - 1].as_millis());
}

#[tokio::main]
async fn main() -> Result<()> {
    let (cluster, redis, shop) = (Cluster::start().await?, Node::start().await?, Shop::start().await?);
    let (_operator, files, flags) = (cluster.operator().await?, Folder::with(&policy(0))?, ["--redis", &redis.url()]);
    let servers = try_join_all((0..3).map(|_| cluster.server_with(&flags))).await?;
    let config = Config::render(files.0.path(), servers[0].grpc, (&["payments"], shop.address), &[]).await?;
    let call = Envoy::start("envoy", &config).await.map(|envoy| (envoy.get("/"), envoy))?;
    let all_at = async |level| {
        let each = servers.iter().map(|it| until(level, async || it.daemon.metric("weir_degrade_level", &[]).await));
        try_join_all(each).await
    };
    let (mut manual, mut raised) = (Vec::new(), Vec::new());
    cluster.apply(&policy(0)).await?;
    cluster.condition(("shop", "wdp/soft"), "Ready", "Ready").await?;
    for _ in 0..ROUNDS {
        let started = Instant::now();
        cluster.apply(&policy(3)).await?;
        all_at(3).await?;
        manual.push(started.elapsed());
        cluster.apply(&policy(0)).await?;
        all_at(0).await?;
    }
    for _ in 0..ROUNDS {
        call.0.passes(21).await?;
        let started = Instant::now();
        all_at(1).await?;
        raised.push(started.elapsed());
        all_at(0).await?;
        // Long enough that the next round is no relapse.
        tokio::time::sleep(Duration::from_millis(1200)).await;
    }
    println!("| Until every replica has the level | Median | Worst |\n|---|--:|--:|");
    row("From when `kubectl apply` starts", manual);
    row("From the request that passes `requestRateAbove`", raised);
    Ok(())
}
