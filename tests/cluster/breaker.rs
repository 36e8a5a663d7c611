//! A CircuitBreakerPolicy's status and Events.

use anyhow::Result;
use weir_tests::cluster::Cluster;
use weir_tests::envoy::{Config, Envoy};
use weir_tests::policy::{allow, breaker, on};
use weir_tests::shop::{STATUS, Shop};
use weir_tests::weir::Folder;
use weir_tests::{QUIET, until};

use crate::ONE_AT_A_TIME;

fn policy(state: &str) -> String {
    breaker(
        "payments",
        "Service/payments",
        &format!("minimumCalls: 4, window: 1m, open: {{duration: 4s}}, state: {state}"),
    )
}

#[tokio::test]
async fn kubectl_shows_the_state_the_failure_rate_and_the_next_probe_and_each_transition_is_an_event() -> Result<()> {
    let _turn = ONE_AT_A_TIME.lock().await;
    let (cluster, shop, files) = (Cluster::start().await?, Shop::start().await?, Folder::with(&policy("Auto"))?);
    let (mut operator, server) = (cluster.operator().await?, cluster.server().await?);
    let config = Config::render(files.0.path(), server.grpc, (&["payments"], shop.address), &[]).await?;
    let envoy = Envoy::start("envoy", &config).await?;
    cluster.apply(&(policy("Auto") + &on("payments", &format!("{{name: a, {}}}", allow(9))))).await?;
    for kind in ["wcb/payments", "wrl/payments"] {
        cluster.condition(("shop", kind), "Ready", "Ready").await?;
    }
    let row = async || {
        let table = cluster.kubectl(&["get", "-n", "shop", "wcb", "--no-headers"]).await?;
        anyhow::Ok(table.split_whitespace().skip(3).take(3).map(String::from).collect::<Vec<_>>())
    };

    for status in ["200", "200", "500"] {
        envoy.get("/").header(STATUS, status).send().await?;
    }
    until(["Closed", "33%", "True"], row).await?;
    envoy.get("/").header(STATUS, "500").send().await?;
    until(true, async || Ok(row().await?.join(" ").starts_with("Open 50% 20"))).await?;
    until(true, async || Ok(row().await?[0] == "HalfOpen")).await?;
    assert_eq!(envoy.get("/").passes(3).await?, 3);
    until(true, async || Ok(row().await?[0] == "Closed")).await?;
    cluster.apply(&policy("ForcedOpen")).await?;
    until(true, async || Ok(row().await?[0] == "ForcedOpen")).await?;
    assert_eq!(envoy.get("/").status().await?, 503);

    tokio::time::sleep(QUIET * 2).await;
    operator.restart().await?;
    tokio::time::sleep(QUIET).await;
    assert_eq!(operator.metric("weir_operator_writes_total", &[]).await?, 0);
    let columns = "-o=custom-columns=:.type,:.reason";
    let events =
        cluster.kubectl(&["get", "-n", "shop", "events", "--sort-by=.eventTime", "--no-headers", columns]).await?;
    let events: Vec<_> =
        events.lines().filter(|line| !line.contains("Accepted")).flat_map(str::split_whitespace).collect();
    assert_eq!(events, ["Warning", "Open", "Normal", "HalfOpen", "Normal", "Closed", "Warning", "ForcedOpen"]);
    Ok(())
}

#[tokio::test]
async fn the_api_server_refuses_what_its_schema_can_tell_and_status_names_the_rest() -> Result<()> {
    let _turn = ONE_AT_A_TIME.lock().await;
    let cluster = Cluster::start().await?;
    let _operator = cluster.operator().await?;
    for (targets, fields, cause) in [
        ("Service/a", "trip: {errorPercent: 101}", "less than or equal to 100"),
        ("Service/a", "state: Open", "ForcedOpen"),
        ("Service/a", "window: soon", "spec.window"),
        ("Service/a", "connectionPool: {}", "set maxConnections"),
        ("HTTPRoute/a", "outlierDetection: {}", "must be a Service or a ServiceEntry"),
    ] {
        let error = cluster.apply(&breaker("a", targets, fields)).await.unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    cluster.apply(&breaker("a", "Service/a", "failures: {statuses: [503, 5xx, teapot], grpcCodes: [14]}")).await?;
    let condition = cluster.condition(("shop", "wcb/a"), "Accepted", "Invalid").await?;
    assert!(condition["message"].as_str().unwrap().starts_with("spec.failures.statuses[2]: \"teapot\""), "{condition}");
    Ok(())
}
