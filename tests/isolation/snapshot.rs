//! Snapshots that another release has written, or that do not load.

use std::io::Write;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::Result;
use base64::prelude::*;
use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::{Value, json};
use weir_tests::cluster::{Cluster, NAMESPACE};
use weir_tests::policy::{allow, domain};
use weir_tests::process::Signal;
use weir_tests::rls::{self, call};
use weir_tests::weir::Server;
use weir_tests::{checkout, until};

use crate::SERIAL_LOCK;

/// In the stored format, version 1.
const POLICY: &str = r#"{
    "origin": {"namespace": "shop", "name": "", "uid": "", "generation": 1},
    "attachment": {"domain": ""}, "failureMode": "Local",
    "rules": [{
        "name": "a", "mode": "Enforce", "scope": "Global", "matches": [], "except": [], "key": [],
        "descriptor": [{"key": "k", "value": null}], "onMissingKey": "Shared", "cost": {"fixed": 1},
        "limits": [{"tokenBucket": {"rate": {"count": 1, "period": {"micros": 86400000000}}, "burst": 1}}],
        "response": {"status": null, "body": null, "contentType": null, "headers": []}}]}"#;

fn read_stored(name: &str) -> Result<String> {
    Ok(std::fs::read_to_string(checkout("policy/tests/stored").join(name))?)
}

/// Writes the ConfigMap as the operator of snapshot format 1 did.
async fn store_version_1(cluster: &Cluster, snapshot: &Value) -> Result<()> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(snapshot.to_string().as_bytes())?;
    let labels = json!({"app.kubernetes.io/managed-by": "weir"});
    let config_map = json!({
        "apiVersion": "v1", "kind": "ConfigMap",
        "metadata": {"name": "weir-snapshot", "namespace": NAMESPACE, "labels": labels},
        "binaryData": {"snapshot.json.gz": BASE64_STANDARD.encode(encoder.finish()?)},
    });
    cluster.apply(&config_map.to_string()).await
}

/// A policy for the domain `name` that admits `count` calls for each key.
fn build_policy(name: &str, count: u32) -> Result<Value> {
    let mut policy: Value = serde_json::from_str(POLICY)?;
    (policy["origin"]["name"], policy["attachment"]["domain"]) = (name.into(), name.into());
    policy["rules"][0]["limits"][0]["tokenBucket"]["burst"] = count.into();
    Ok(policy)
}

async fn count_admitted(server: &Server, domain: &str, key: &str) -> Result<usize> {
    rls::passes(&rls::connect(server).await?, &call(domain, &[&format!("k={key}")]), 9).await
}

async fn get_served(server: &Server, name: &str) -> Result<Value> {
    let mut serving: Value = serde_json::from_str(&server.daemon.get("/serving").text().await?)?;
    Ok(serving["policies"][format!("RateLimitPolicy/shop/{name}")].take())
}

#[tokio::test]
async fn a_policy_with_an_unknown_feature_is_not_confirmed_and_blocks_no_other() -> Result<()> {
    let _guard = SERIAL_LOCK.lock().await;
    let cluster = Cluster::start().await?;
    let names = ["field", "variant", "feature", "known"];
    let build_snapshot = |count| {
        let policies: Result<Vec<_>> = names.iter().map(|name| build_policy(name, count)).collect();
        anyhow::Ok(json!({"version": 1, "policies": policies?}))
    };
    store_version_1(&cluster, &build_snapshot(1)?).await?;
    let server = cluster.server().await?;

    let mut snapshot = build_snapshot(2)?;
    snapshot["policies"][0]["rules"][0]["plan"] = "gold".into();
    snapshot["policies"][1]["rules"][0]["limits"][0] = json!({"adaptive": {}});
    snapshot["policies"][2]["requiredFeatures"] = json!(["grants"]);
    let reload_count = server.daemon.metric("weir_reloads_total", &[]).await?;
    store_version_1(&cluster, &snapshot).await?;
    until(true, async || Ok(server.daemon.metric("weir_reloads_total", &[]).await? > reload_count)).await?;
    assert_eq!(count_admitted(&server, "known", "a").await?, 2);
    for (name, cause) in names.into_iter().zip(["plan", "adaptive", "grants"]) {
        let status = get_served(&server, name).await?;
        assert!(status["revision"] == "" && status["unsupported"].to_string().contains(cause), "{status}");
        assert_eq!(count_admitted(&server, name, "a").await?, 1, "the previous version of {name} is enforced");
    }
    Ok(())
}

#[tokio::test]
async fn a_pause_ends_on_time_though_the_next_snapshot_does_not_load() -> Result<()> {
    let _guard = SERIAL_LOCK.lock().await;
    let cluster = Cluster::start().await?;
    let mut broken = build_policy("broken", 1)?;
    broken["rules"][0]["matches"] = json!([[{"text": ["path", {"regex": "("}]}]]);
    let policy = build_policy("paused", 1)?;
    for next in [json!({"version": 1, "policies": [policy, broken]}), json!({"version": 99})] {
        let until_micros = u64::try_from((UNIX_EPOCH.elapsed()? + Duration::from_secs(6)).as_micros())?;
        let switches = json!({"RateLimitPolicy/shop/paused": [{"effect": "pause", "since": 1, "until": until_micros}]});
        store_version_1(&cluster, &json!({"version": 1, "policies": [policy], "switches": switches})).await?;
        let server = cluster.server().await?;
        assert_eq!(count_admitted(&server, "paused", "a").await?, 9);
        store_version_1(&cluster, &next).await?;
        until(0, async || count_admitted(&server, "paused", "a").await).await?;
    }
    Ok(())
}

#[tokio::test]
async fn stored_snapshots_of_formats_1_and_2_are_served_and_format_1_is_migrated() -> Result<()> {
    let _guard = SERIAL_LOCK.lock().await;
    let cluster = Cluster::start().await?;
    cluster.apply(&read_stored("snapshot-v2.yaml")?).await?;
    assert_eq!(count_admitted(&cluster.server().await?, "stored", "a").await?, 3);

    // The policy's edit is invalid, so the operator has only the stored version to go by.
    cluster.kubectl(&["delete", "-n", NAMESPACE, "configmaps", "--all"]).await?;
    let limit = allow(0).replace("0/day", "1/0s");
    cluster.apply(&domain("kept", &format!("{{name: a, descriptor: [{{key: k}}], {limit}}}"))).await?;
    let mut policy = build_policy("kept", 4)?;
    policy["origin"]["uid"] = cluster.get("shop", "wrl/kept").await?["metadata"]["uid"].take();
    store_version_1(&cluster, &json!({"version": 1, "policies": [policy]})).await?;
    assert_eq!(count_admitted(&cluster.server().await?, "kept", "a").await?, 4);
    let operator = cluster.operator().await?;
    let is_migrated = async || Ok(cluster.get(NAMESPACE, "cm/weir-snapshot").await?.to_string().contains("manifest"));
    until(true, is_migrated).await?;
    operator.process.signal(Signal::KILL)?;
    assert_eq!(count_admitted(&cluster.server().await?, "kept", "a").await?, 4);
    Ok(())
}
