//! Status and Events.

use anyhow::Result;
use weir_tests::cluster::{Cluster, NAMESPACE};
use weir_tests::policy::{allow, domain, on, targeting};
use weir_tests::process::Signal;
use weir_tests::store::Node;
use weir_tests::{QUIET, until};

use crate::ONE_AT_A_TIME;

const CHECKOUT: (&str, &str) = ("shop", "checkout");

#[tokio::test]
async fn a_bad_edit_is_explained_keeps_its_last_good_form_across_restarts_and_blocks_no_other() -> Result<()> {
    let _turn = ONE_AT_A_TIME.lock().await;
    let cluster = Cluster::start().await?;
    let (mut operator, mut server) = (cluster.operator().await?, cluster.server().await?);
    let policy =
        |name, regex| on(name, &format!("{{name: same, match: [{{path: {{regex: '{regex}'}}}}], {}}}", allow(1)));
    cluster.apply(&policy("checkout", "/a")).await?;
    cluster.condition(CHECKOUT, "Accepted", "Accepted").await?;

    cluster.apply(&(policy("checkout", "(") + &policy("never", "(") + &policy("catalog", "/b"))).await?;
    let condition = cluster.condition(CHECKOUT, "Accepted", "Invalid").await?;
    let message =
        "spec.rules[0].match[0].path.regex: \"(\" is not a usable regex: unclosed group. Generation 1 stays in force.";
    assert_eq!([&condition["status"], &condition["reason"], &condition["message"]], ["False", "Invalid", message]);
    let never = cluster.condition(("shop", "never"), "Accepted", "Invalid").await?;
    assert!(never["message"].as_str().unwrap().ends_with("Nothing of this policy is in force."));
    cluster.condition(("shop", "catalog"), "Ready", "Ready").await?;
    until(true, async || {
        Ok(cluster.kubectl(&["describe", "-n", "shop", "wrl/checkout"]).await?.contains("Warning  Invalid"))
    })
    .await?;

    let table = cluster.kubectl(&["get", "-n", "shop", "weir"]).await?.replace("ratelimitpolicy.weir.dev/", "");
    let rows: Vec<Vec<_>> = table.lines().map(|row| row.split_whitespace().take(6).collect()).collect();
    assert_eq!(rows[0], ["NAME", "TARGET", "MODE", "ACCEPTED", "READY", "REASON"]);
    assert_eq!(rows[2], ["checkout", "Service/checkout", "Enforce", "False", "False", "NotAccepted"]);

    operator.restart().await?;
    tokio::time::sleep(QUIET).await;
    assert_eq!(operator.metric("weir_operator_writes_total", &[]).await?, 0);
    server.daemon.restart().await?;
    assert_eq!(server.daemon.metric("weir_policies", &[]).await?, 2);
    assert_eq!(cluster.get("shop", "wrl/checkout").await?["status"]["acceptedGeneration"], 1);
    Ok(())
}

#[tokio::test]
async fn a_policy_with_the_longest_name_gets_its_events() -> Result<()> {
    let _turn = ONE_AT_A_TIME.lock().await;
    let (cluster, name) = (Cluster::start().await?, "n".repeat(253));
    let _operator = cluster.operator().await?;
    cluster.apply(&targeting(&name, "Service/checkout", &format!("{{name: a, {}}}", allow(1)))).await?;
    let describe = async || cluster.kubectl(&["describe", "-n", "shop", "wrl", &name]).await;
    until(true, async || Ok(describe().await?.contains("Normal  Accepted"))).await
}

#[tokio::test]
async fn a_domain_belongs_to_the_namespace_that_claimed_it_first_until_it_lets_go() -> Result<()> {
    let _turn = ONE_AT_A_TIME.lock().await;
    let cluster = Cluster::start().await?;
    let _operator = cluster.operator().await?;
    let policy = domain("edge", &format!("{{name: a, descriptor: [{{key: user}}], {}}}", allow(1)));
    cluster.apply(&policy).await?;
    cluster.condition(("shop", "edge"), "Accepted", "Accepted").await?;
    cluster.apply(&policy.replace("namespace: shop", "namespace: default")).await?;
    cluster.condition(("default", "edge"), "Accepted", "Conflicted").await?;

    cluster.kubectl(&["delete", "-n", "shop", "wrl/edge"]).await?;
    cluster.kubectl(&["wait", "-n", "default", "--for=condition=Accepted", "wrl/edge"]).await?;
    Ok(())
}

#[tokio::test]
async fn ready_is_true_only_while_every_replica_confirms_this_generation() -> Result<()> {
    let _turn = ONE_AT_A_TIME.lock().await;
    let cluster = Cluster::start().await?;
    let _operator = cluster.operator().await?;
    let policy = |count| on("checkout", &format!("{{name: a, {}}}", allow(count)));
    let is = async |reason| anyhow::Ok(cluster.condition(CHECKOUT, "Ready", reason).await?["status"].clone());
    cluster.apply(&policy(1)).await?;
    assert_eq!(is("NoReplicas").await?, "False");
    assert_eq!(cluster.condition(CHECKOUT, "Programmed", "NoMesh").await?["status"], "False");

    let (mut first, mut second) = (cluster.server().await?, cluster.server().await?);
    assert_eq!(is("Ready").await?, "True");
    second.daemon.process.signal(Signal::STOP)?;
    assert_eq!(is("ReplicaUnresponsive").await?, "False");
    cluster.apply(&policy(2)).await?;
    assert_eq!(is("ReplicaUnresponsive").await?, "False");
    second.daemon.process.signal(Signal::CONT)?;
    assert_eq!(is("Ready").await?, "True");

    second.daemon.process.kill();
    cluster.apply(&policy(3)).await?;
    assert_eq!(is("Ready").await?, "True");
    first.daemon.process.kill();
    assert_eq!(is("NoReplicas").await?, "False");
    Ok(())
}

#[tokio::test]
async fn only_the_leader_writes_and_a_killed_one_is_replaced() -> Result<()> {
    let _turn = ONE_AT_A_TIME.lock().await;
    let cluster = Cluster::start().await?;
    let mut leader = cluster.operator_with(&["--mesh=istio"]).await?;
    until(1, async || leader.metric("weir_operator_leader", &[]).await).await?;
    let standby = cluster.operator_with(&["--mesh=istio"]).await?;
    cluster.apply(&on("checkout", &format!("{{name: a, {}}}", allow(1)))).await?;
    assert_eq!(cluster.condition(CHECKOUT, "Ready", "MeshNotFound").await?["status"], "False");
    assert_eq!(standby.metric("weir_operator_writes_total", &[]).await?, 0);
    let managers = ["get", "-n", NAMESPACE, "lease/weir-operator", "-o=jsonpath={.metadata.managedFields[*].manager}"];
    let first = cluster.kubectl(&managers).await?;

    leader.process.kill();
    cluster.apply(&on("checkout", &format!("{{name: a, match: [{{path: {{regex: '('}}}}], {}}}", allow(1)))).await?;
    let message = cluster.condition(CHECKOUT, "Accepted", "Invalid").await?["message"].to_string();
    assert!(message.contains("Generation 1 stays in force"), "{message}");
    assert_eq!(standby.metric("weir_operator_leader", &[]).await?, 1);
    assert_ne!(
        cluster.kubectl(&managers).await?,
        first,
        "under one field manager, two replicas can both take the Lease"
    );
    Ok(())
}

#[tokio::test]
async fn status_says_what_each_policy_does_while_redis_is_gone() -> Result<()> {
    let _turn = ONE_AT_A_TIME.lock().await;
    let (cluster, mut redis) = (Cluster::start().await?, Node::start().await?);
    let (_operator, _server) = (cluster.operator().await?, cluster.server_with(&["--redis", &redis.url()]).await?);
    let modes = [("Local", "LocalShares"), ("Allow", "AllowingAll"), ("Deny", "DenyingAll")];
    for (mode, _) in modes {
        let policy = on(&mode.to_lowercase(), &format!("{{name: a, {}}}", allow(1)));
        cluster.apply(&policy.replace("rules:", &format!("failureMode: {mode}, rules:"))).await?;
    }
    assert_eq!(cluster.condition(("shop", "local"), "StoreReady", "Redis").await?["status"], "True");

    redis.process.kill();
    for (mode, reason) in modes {
        let condition = cluster.condition(("shop", &mode.to_lowercase()), "StoreReady", reason).await?;
        assert_eq!(condition["status"], "False");
        assert!(condition["message"].as_str().unwrap().contains(&redis.address.to_string()), "{condition}");
    }
    assert!(cluster.kubectl(&["get", "-n", "shop", "wrl/local"]).await?.contains("LocalShares"));

    redis.restart().await?;
    cluster.condition(("shop", "deny"), "StoreReady", "Redis").await?;
    let _alone = cluster.server().await?;
    cluster.condition(("shop", "deny"), "StoreReady", "Memory").await.map(drop)
}
