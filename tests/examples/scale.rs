//! Measures the operator with 1,000 policies: half on Services, and half on the routes of one gateway.
//!
//! docs/performance.md has the command.

use std::time::{Duration, Instant};

use anyhow::Result;
use serde_json::Value;
use weir_tests::cluster::{Cluster, GATEWAY_API_CRDS, ISTIO_CRDS};
use weir_tests::policy::{allow, targeting};
use weir_tests::weir::{Daemon, Server};
use weir_tests::{QUIET, until};

const POLICIES: usize = 1000;
const EDITS: usize = 20;
const GATEWAY: &str =
    "{apiVersion: gateway.networking.k8s.io/v1, kind: Gateway, metadata: {name: edge, namespace: shop},
    spec: {gatewayClassName: istio, listeners: [{name: web, port: 80, protocol: HTTP}]}}\n";

/// A Service, its pod and a route to it.
fn application(index: usize) -> String {
    let metadata = format!("metadata: {{name: a{index}, namespace: shop, labels: {{app: a{index}}}}}");
    format!(
        "---\n{{apiVersion: v1, kind: Service, {metadata}, spec: {{selector: {{app: a{index}}}, ports: [{{port: 80}}]}}}}\n\
         ---\n{{apiVersion: v1, kind: Pod, {metadata}, spec: {{containers: [{{name: istio-proxy, image: proxy}}]}}}}\n\
         ---\n{{apiVersion: gateway.networking.k8s.io/v1, kind: HTTPRoute, {metadata}, spec: {{parentRefs: [{{name: edge}}],
           rules: [{{matches: [{{path: {{value: /a{index}}}}}], backendRefs: [{{name: a{index}, port: 80}}]}}]}}}}\n"
    )
}

fn policy(index: usize, header: &str, count: u32) -> String {
    let target = format!("{}/a{index}", ["Service", "HTTPRoute"][index % 2]);
    targeting(&format!("p{index}"), &target, &format!("{{name: a, key: [{{header: {header}}}], {}}}", allow(count)))
}

/// From when kubectl starts until the server has the change, the part of that after kubectl ends, and until it is ready.
async fn edit(cluster: &Cluster, server: &Server, index: usize, text: &str) -> Result<[Duration; 3]> {
    let reloads = async || server.daemon.get("/serving").text().await;
    let revision = async || {
        Ok(serde_json::from_str::<Value>(&reloads().await?)?["policies"][format!("RateLimitPolicy/shop/p{index}")]["revision"].clone())
    };
    let (before, started) = (revision().await?, Instant::now());
    cluster.apply(text).await?;
    let applied = Instant::now();
    until(true, async || revision().await.map(|now: Value| now != before)).await?;
    let (live, after_kubectl) = (started.elapsed(), applied.elapsed());
    cluster.condition(("shop", &format!("p{index}")), "Ready", "Ready").await?;
    Ok([live, after_kubectl, started.elapsed()])
}

fn peak_mebibytes(operator: &Daemon) -> Result<u64> {
    Ok(operator.process.memory("VmHWM")? / 1024)
}

#[tokio::main]
async fn main() -> Result<()> {
    let cluster = Cluster::start().await?;
    cluster.install_crds(ISTIO_CRDS).await?;
    cluster.install_crds(GATEWAY_API_CRDS).await?;
    cluster
        .create_objects(&[GATEWAY.into()].into_iter().chain((0..POLICIES).map(application)).collect::<String>())
        .await?;
    cluster.create_objects(&(0..POLICIES).map(|index| policy(index, "key", 1)).collect::<String>()).await?;

    let started = Instant::now();
    let (mut operator, server) = (cluster.operator().await?, cluster.server().await?);
    println!("First start until all are in force in the server: {:.1?}", started.elapsed());
    let last = cluster.kubectl(&["wait", "-n", "shop", "--for=condition=Ready", "--timeout=5m", "wrl/p999"]);
    last.await?;
    println!("First start until all are ready: {:.1?}", started.elapsed());
    tokio::time::sleep(QUIET).await;

    for (change, header, count) in [("A new number", "key", 2), ("A new key, and so a new EnvoyFilter", "other", 2)] {
        let mut times = Vec::new();
        for index in 0..EDITS {
            times.push(edit(&cluster, &server, index, &policy(index, header, count)).await?);
        }
        for (column, end) in ["live in the server", "of which after kubectl", "ready"].into_iter().enumerate() {
            times.sort_by_key(|time| time[column]);
            println!(
                "{change}, {end}: median {:.0?}, worst {:.2?}",
                times[EDITS / 2][column],
                times[EDITS - 1][column]
            );
        }
    }
    let (all, started) = ((0..POLICIES).map(|index| policy(index, "key", 3)).collect::<String>(), Instant::now());
    cluster.try_kubectl(&["apply", "--server-side", "--force-conflicts", "-f", "-"], &all).await?.success()?;
    let applied = started.elapsed();
    cluster.condition(("shop", &format!("p{}", POLICIES - 1)), "Ready", "Ready").await?;
    println!("All are edited at once: kubectl takes {applied:.1?}, and the last is ready at {:.1?}", started.elapsed());
    for line in ["status -n shop", "doctor -n shop", "pause p1 -n shop", "pause --all -A", "pause --all -A --end"] {
        let started = Instant::now();
        weir_tests::process::run(&mut cluster.weir(&line.split(' ').collect::<Vec<_>>())?, "").await?.success()?;
        println!("weir {line}: {:.1?}", started.elapsed());
    }
    println!("The operator's peak memory: {} MiB", peak_mebibytes(&operator)?);
    operator.restart().await?;
    tokio::time::sleep(QUIET).await;
    let writes = operator.metric("weir_operator_writes_total", &[]).await?;
    println!("After a restart: {} MiB, and {writes} writes", peak_mebibytes(&operator)?);
    Ok(())
}
