//! One namespace cannot exhaust the operator or the snapshot, and there is one leader.

use std::net::{SocketAddr, TcpListener};

use anyhow::Result;
use base64::prelude::*;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use serde_json::{Value, json};
use weir_tests::cluster::{Cluster, NAMESPACE};
use weir_tests::policy::{allow, degrade, domain};
use weir_tests::process::run;
use weir_tests::rls::{self, call};
use weir_tests::until;
use weir_tests::weir::Daemon;

use crate::{SERIAL_LOCK, set_namespace};

async fn run_weir(cluster: &Cluster, line: &str) -> Result<String> {
    run(&mut cluster.weir(&line.split(' ').collect::<Vec<_>>())?, "").await?.success()
}

fn build_small_policy(count: u32) -> String {
    domain("small", &format!("{{name: a, descriptor: [{{key: k}}], {}}}", allow(count)))
}

/// A ConfigMap in `default` with one body that does not compress.
fn build_body(name: &str, byte_count: usize, random: &mut StdRng) -> String {
    let mut bytes = vec![0; byte_count / 4 * 3];
    random.fill_bytes(&mut bytes);
    let metadata = json!({"name": name, "namespace": "default", "labels": {"weir.dev/fallback": "true"}});
    let data = json!({"body": BASE64_STANDARD.encode(bytes)});
    format!("---\n{}\n", json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data}))
}

/// A DegradePolicy in `default` whose fallbacks all name the ConfigMap of the same name.
fn build_degrade_policy(name: &str, rule_count: usize, fallback_count: usize) -> String {
    let fallbacks = vec![format!("{{respond: {{bodyFrom: {{configMap: {name}, key: body}}}}}}"); fallback_count];
    let build_rule =
        |index| format!("{{name: r{index}, when: {{levelAtLeast: 1}}, fallback: [{}]}}", fallbacks.join(", "));
    let rules: Vec<_> = (0..rule_count).map(build_rule).collect();
    set_namespace(&degrade(name, &format!("Service/{name}"), &format!("rules: [{}]", rules.join(", "))), "default")
}

#[tokio::test]
async fn a_body_that_2048_fallbacks_name_neither_inflates_nor_stalls_the_operator() -> Result<()> {
    let _guard = SERIAL_LOCK.lock().await;
    let cluster = Cluster::start().await?;
    let (operator, _server) = (cluster.operator().await?, cluster.server().await?);
    cluster.apply(&build_small_policy(1)).await?;
    cluster.condition(("shop", "small"), "Ready", "Ready").await?;
    let body = build_body("large", 255_000, &mut StdRng::seed_from_u64(1));
    cluster.create_objects(&(body + &build_degrade_policy("large", 256, 8))).await?;
    // It fails unless every replica confirms the switch.
    run_weir(&cluster, "pause small -n shop").await?;
    let condition = cluster.condition(("default", "wdp/large"), "Accepted", "Invalid").await?;
    assert!(condition["message"].to_string().contains("16 MiB"), "{condition}");
    let peak_mebibytes = operator.process.memory("VmHWM")? / 1024;
    assert!(peak_mebibytes < 200, "{peak_mebibytes} MiB");
    Ok(())
}

#[tokio::test]
async fn only_the_namespace_over_its_budget_is_refused_and_no_live_switch_is_dropped() -> Result<()> {
    let _guard = SERIAL_LOCK.lock().await;
    let cluster = Cluster::start().await?;
    let mut command = cluster.weir(&["operator", "--namespace", NAMESPACE, "--pod-name=only"])?;
    command.env("WEIR_NAMESPACE_BUDGET", "32Mi");
    let (mut operator, server) = (Daemon::start(command).await?, cluster.server().await?);
    cluster.apply(&build_small_policy(1)).await?;
    cluster.condition(("shop", "small"), "Ready", "Ready").await?;
    let block_key =
        async |key| run_weir(&cluster, &format!("override small -n shop --rule a --key {key} --block")).await;
    for key in 0..5 {
        block_key(key).await?;
    }

    // The first 8 take twice what one ConfigMap holds.
    let mut random = StdRng::seed_from_u64(1);
    for indices in [0..8, 8..11] {
        let build_objects = |index| {
            let name = format!("p{index:02}");
            build_body(&name, 255_000, &mut random) + &build_degrade_policy(&name, if index < 8 { 1 } else { 16 }, 1)
        };
        cluster.create_objects(&indices.map(build_objects).collect::<String>()).await?;
        cluster.condition(("default", "wdp/p07"), "Ready", "Ready").await?;
    }
    let condition = cluster.condition(("default", "wdp/p10"), "Accepted", "TooLarge").await?;
    let message = condition["message"].to_string();
    assert!(message.contains("namespace default use") && message.contains("its budget is"), "{message}");

    cluster.apply(&build_small_policy(2)).await?;
    cluster.condition(("shop", "small"), "Ready", "Ready").await?;
    block_key(5).await?;
    run_weir(&cluster, "degrade p00 -n default --level 1").await?;
    operator.restart().await?;
    for server in [server, cluster.server().await?] {
        let channel = rls::connect(&server).await?;
        for key in 0..=6 {
            let expected = if key == 6 { 2 } else { 0 };
            assert_eq!(rls::passes(&channel, &call("small", &[&format!("k={key}")]), 3).await?, expected);
        }
    }

    // The chunks that are no longer needed are deleted.
    cluster.kubectl(&["delete", "-n", "default", "wdp", "--all"]).await?;
    let count_objects = async || Ok(cluster.kubectl(&["get", "-n", NAMESPACE, "cm", "-o=name"]).await?.lines().count());
    until(true, async || count_objects().await.map(|count: usize| count <= 3)).await
}

/// Sends one user's updates of Leases to a webhook at `address`, and no other request.
fn build_lease_webhook(user: &str, address: SocketAddr) -> Value {
    json!({
        "apiVersion": "admissionregistration.k8s.io/v1", "kind": "ValidatingWebhookConfiguration",
        "metadata": {"name": "stall"},
        "webhooks": [{
            "name": "stall.weir.dev", "admissionReviewVersions": ["v1"], "sideEffects": "None", "timeoutSeconds": 30,
            "clientConfig": {"url": format!("https://{address}")},
            "rules": [{"apiGroups": ["*"], "apiVersions": ["*"], "operations": ["UPDATE"], "resources": ["leases"]}],
            "matchConditions": [{"name": "user", "expression": format!("request.userInfo.username == '{user}'")}],
        }],
    })
}

#[tokio::test]
async fn a_leader_that_cannot_renew_its_lease_stops_before_another_starts() -> Result<()> {
    let _guard = SERIAL_LOCK.lock().await;
    let cluster = Cluster::start().await?;
    let is_leader = async |operator: &Daemon| anyhow::Ok(operator.metric("weir_operator_leader", &[]).await? == 1);
    let mut kubeconfig: Value = serde_json::from_slice(&std::fs::read(cluster.kubeconfig())?)?;
    let user = &mut kubeconfig["users"][0]["user"];
    (user["as"], user["as-groups"]) = ("first".into(), json!(["system:masters"]));
    let kubeconfig_file = cluster.kubeconfig().with_extension("first");
    std::fs::write(&kubeconfig_file, kubeconfig.to_string())?;
    let mut command = cluster.weir(&["operator", "--namespace", NAMESPACE])?;
    command.env("KUBECONFIG", kubeconfig_file);
    let first = Daemon::start(command).await?;
    until(true, async || is_leader(&first).await).await?;
    let second = cluster.operator().await?;
    let unresponsive_webhook = TcpListener::bind("127.0.0.1:0")?;
    cluster.apply(&build_lease_webhook("first", unresponsive_webhook.local_addr()?).to_string()).await?;
    until(true, async || is_leader(&second).await).await?;
    assert!(!is_leader(&first).await?);
    Ok(())
}
