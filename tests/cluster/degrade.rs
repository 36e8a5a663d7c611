//! A DegradePolicy's status, Events and ConfigMaps.

use anyhow::Result;
use weir_tests::cluster::Cluster;
use weir_tests::envoy::{Config, Envoy};
use weir_tests::policy::degrade;
use weir_tests::shop::Shop;
use weir_tests::weir::Folder;
use weir_tests::{QUIET, until};

use crate::ONE_AT_A_TIME;

fn policy(level: u8) -> String {
    let rule = "{name: a, when: {levelAtLeast: 1}, fallback: [{respond: {bodyFrom: {configMap: pages, key: a}}}]}";
    degrade("soft", "Service/payments", &format!("level: {level}, rules: [{rule}]"))
}

fn pages(text: &str) -> String {
    let metadata = "{name: pages, namespace: shop, labels: {weir.dev/fallback: 'true'}}";
    format!("---\napiVersion: v1\nkind: ConfigMap\nmetadata: {metadata}\ndata: {{a: {text}}}\n")
}

#[tokio::test]
async fn kubectl_shows_the_level_its_age_and_cause_and_a_body_follows_its_config_map() -> Result<()> {
    let _turn = ONE_AT_A_TIME.lock().await;
    let (cluster, shop, files) =
        (Cluster::start().await?, Shop::start().await?, Folder::with(&(policy(0) + &pages("a")))?);
    let (mut operator, server) = (cluster.operator().await?, cluster.server().await?);
    let config = Config::render(files.0.path(), server.grpc, (&["payments"], shop.address), &[]).await?;
    let envoy = Envoy::start("envoy", &config).await?;
    cluster.apply(&policy(2)).await?;
    let refusal = cluster.condition(("shop", "wdp/soft"), "Accepted", "Invalid").await?;
    assert!(refusal["message"].as_str().unwrap().contains("no ConfigMap pages with the label"), "{refusal}");
    for text in ["first", "second"] {
        cluster.apply(&pages(text)).await?;
        until(text, async || Ok(envoy.get("/").send().await?.body)).await?;
    }
    cluster.condition(("shop", "wdp/soft"), "Ready", "Ready").await?;
    let table = cluster.kubectl(&["get", "-n", "shop", "wdp", "--no-headers"]).await?;
    let row: Vec<_> = table.split_whitespace().collect();
    assert_eq!((row[3], row[4].ends_with('s'), row[5]), ("2", true, "manual"), "{table}");

    cluster.apply(&policy(0)).await?;
    until(0, async || Ok(cluster.get("shop", "wdp/soft").await?["status"]["level"].take())).await?;
    assert_eq!(envoy.get("/").status().await?, 200);
    tokio::time::sleep(QUIET * 2).await;
    operator.restart().await?;
    tokio::time::sleep(QUIET).await;
    assert_eq!(operator.metric("weir_operator_writes_total", &[]).await?, 0);
    let events = cluster.kubectl(&["get", "-n", "shop", "events"]).await?;
    assert!(events.contains("from 0 to 2. The cause is manual") && events.contains("LevelLowered"), "{events}");
    Ok(())
}

#[tokio::test]
async fn the_api_server_refuses_what_envoy_cannot_deliver_with_the_reason() -> Result<()> {
    let _turn = ONE_AT_A_TIME.lock().await;
    let cluster = Cluster::start().await?;
    for (rule, cause) in [
        (
            "when: {events: [UpstreamError]}, fallback: [{reroute: {service: b, port: 80}}]",
            "has sent the request's body",
        ),
        ("when: {events: [RateLimited]}, fallback: [{signal: {}}]", "signal passes the request on"),
        ("when: {}, fallback: [{signal: {}}]", "set levelAtLeast or events"),
        ("when: {levelAtLeast: 1}, fallback: [{signal: {}, stale: {}}]", "set exactly one of"),
    ] {
        let policy = degrade("a", "Service/a", &format!("rules: [{{name: a, {rule}}}]"));
        let error = cluster.apply(&policy).await.unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
        let mut validate = weir_tests::weir::command()?;
        let folder = Folder::with(&policy)?;
        let said = weir_tests::process::run(validate.arg("validate").arg(folder.0.path()), "").await?;
        assert!((said.stdout + &said.stderr).contains(cause), "{rule}");
    }
    Ok(())
}
