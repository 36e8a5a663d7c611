//! Measures the operator and a server with many namespaces of 40 policies each.
//!
//! The argument is the number of policies. With `MESH_CRDS`, each has a Service and an EnvoyFilter too.
//! docs/performance.md has the command.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures::future::try_join_all;
use weir_tests::QUIET;
use weir_tests::cluster::{Cluster, ISTIO_CRDS};
use weir_tests::policy::{allow, domain, on};
use weir_tests::process::run;
use weir_tests::rls::{self, call};
use weir_tests::store::Node;
use weir_tests::weir::Daemon;

const POLICIES_PER_NAMESPACE: usize = 40;
const SAMPLE_COUNT: usize = 20;

fn build_namespace(index: usize, has_mesh: bool) -> String {
    let limits = "[{tokenBucket: {rate: 100/s}}, {fixedWindow: {rate: 1000000/month}}]";
    let build_application = |application| {
        let name = format!("a{application}");
        let rules = format!(
            "{{name: key, match: [{{path: {{prefix: /{index}/{name}}}}}], key: [{{header: key}}], limits: {limits}}},
            {{name: address, key: [{{request: ClientIP}}], {}}}",
            allow(1000)
        );
        let service = format!(
            "---\n{{apiVersion: v1, kind: Service, metadata: {{name: {name}, namespace: shop}},
              spec: {{clusterIP: None, selector: {{app: {name}}}, ports: [{{name: http, port: 80}}]}}}}\n"
        );
        on(&name, &rules) + if has_mesh { &service } else { "" }
    };
    let objects: String = (1..POLICIES_PER_NAMESPACE).map(build_application).collect();
    format!("---\n{{apiVersion: v1, kind: Namespace, metadata: {{name: n{index}}}}}\n")
        + &objects.replace("namespace: shop", &format!("namespace: n{index}"))
        + &build_probed_policy(index, 1)
}

/// Its limit shows in the server's replies.
fn build_probed_policy(index: usize, count: u32) -> String {
    domain(&format!("d{index}"), &format!("{{name: a, descriptor: [{{key: k}}], {}}}", allow(count)))
        .replace("namespace: shop", &format!("namespace: n{index}"))
}

fn print_durations(name: &str, mut durations: Vec<Duration>) {
    durations.sort();
    println!("{name}: median {:.0?}, maximum {:.0?}", durations[durations.len() / 2], durations[durations.len() - 1]);
}

fn print_memory(stage: &str, operator: &Daemon, server: &Daemon) -> Result<()> {
    let [operator, server] = [operator, server].map(|daemon| daemon.process.memory("VmHWM"));
    println!("Peak memory {stage}: operator {} MiB, server {} MiB", operator? / 1024, server? / 1024);
    Ok(())
}

async fn wait_until_idle(operator: &Daemon) -> Result<()> {
    let mut write_count = 0;
    loop {
        tokio::time::sleep(QUIET).await;
        let current = operator.metric("weir_operator_writes_total", &[]).await?;
        if std::mem::replace(&mut write_count, current) == current {
            return Ok(());
        }
    }
}

#[tokio::main]
async fn main() -> Result<()> {
    let policy_count: usize = std::env::args().nth(1).context("give the number of policies")?.parse()?;
    let (namespace_count, has_mesh) = (policy_count / POLICIES_PER_NAMESPACE, std::env::var_os("MESH_CRDS").is_some());
    let (cluster, store) = (Cluster::start().await?, Node::start().await?);
    if has_mesh {
        cluster.install_crds(ISTIO_CRDS).await?;
    }
    let create_objects = async |first| {
        let objects: String = (first..namespace_count).step_by(4).map(|it| build_namespace(it, has_mesh)).collect();
        cluster.create_objects(&objects).await
    };
    try_join_all((0..4).map(create_objects)).await?;

    let started = Instant::now();
    let mut operator = cluster.operator().await?;
    let server = cluster.server_with(&["--redis", &store.url()]).await?;
    println!("First start until the server has every policy: {:.1?}", started.elapsed());
    let channel = rls::connect(&server).await?;
    let measure_edits = async |count| {
        let mut durations = Vec::new();
        for index in (0..SAMPLE_COUNT).map(|sample| sample * namespace_count / SAMPLE_COUNT) {
            let (started, probe) = (Instant::now(), call(&format!("d{index}"), &["k=a"]));
            cluster.apply(&build_probed_policy(index, count)).await?;
            while rls::send(&channel, probe.clone()).await?.statuses[0]
                .current_limit
                .as_ref()
                .map(|it| it.requests_per_unit)
                != Some(count)
            {
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
            durations.push(started.elapsed());
        }
        anyhow::Ok(durations)
    };
    print_durations("An edit during the first start, from kubectl's start until it is live", measure_edits(2).await?);
    wait_until_idle(&operator).await?;
    println!("First start until every status is written: {:.1?}", started.elapsed().saturating_sub(QUIET));
    print_durations("An edit, from kubectl's start until it is live", measure_edits(3).await?);

    let mut durations = Vec::new();
    for index in (0..SAMPLE_COUNT).map(|sample| sample * namespace_count / SAMPLE_COUNT) {
        let started = Instant::now();
        run(&mut cluster.weir(&["pause", &format!("d{index}"), "-n", &format!("n{index}")])?, "").await?.success()?;
        durations.push(started.elapsed());
    }
    print_durations("weir pause, until the server has confirmed it", durations);
    print_memory("after the first start", &operator, &server.daemon)?;

    let started = Instant::now();
    operator.restart().await?;
    cluster.apply(&build_probed_policy(1, 4)).await?;
    cluster.condition(("n1", "d1"), "Ready", "Ready").await?;
    println!("A restart of the operator, until an edit is ready: {:.1?}", started.elapsed());
    wait_until_idle(&operator).await?;
    print_memory("after the restart", &operator, &server.daemon)
}
