//! Metrics and logs.

use anyhow::Result;
use weir_tests::policy::{allow, domain, on};
use weir_tests::until;

use weir_tests::rls::{Rls, call};

fn per_user(name: &str) -> String {
    domain("edge", &format!("{{name: {name}, descriptor: [{{key: user}}], {}}}", allow(2)))
}

#[tokio::test]
async fn metrics_count_each_rule_and_forget_one_that_has_gone() -> Result<()> {
    let rls = Rls::serve(&per_user("old"), &[]).await?;
    rls.passes(&call("edge", &["user=a"]), 5).await?;
    for (result, count) in [("allowed", 2), ("refused", 3)] {
        let series = format!(r#"{{namespace="shop",policy="edge",rule="old",result="{result}"}}"#);
        assert_eq!(rls.metric("weir_rule_decisions_total", &[&series]).await?, count);
        assert_eq!(rls.metric("weir_checks_total", &[result]).await?, count);
    }
    assert_eq!(rls.metric("weir_check_duration_seconds_count", &[]).await?, 5);
    rls.folder.edit(&rls.server, &per_user("new")).await?;
    assert!(!rls.server.daemon.get("/metrics").text().await?.contains(r#"rule="old""#));
    Ok(())
}

#[tokio::test]
async fn a_flood_of_keys_adds_no_series_stops_at_max_keys_and_frees_nobody() -> Result<()> {
    let rls = Rls::serve(&per_user("user"), &["--max-keys=1000"]).await?;
    let series = async || anyhow::Ok(rls.server.daemon.get("/metrics").text().await?.lines().count());
    let (before, spent) = (series().await?, call("edge", &["user=spent"]));
    assert_eq!(rls.passes(&spent, 3).await?, 2);
    for batch in 0..2000 {
        let keys: Vec<_> = (0..10).map(|key| format!("user={batch}-{key}")).collect();
        rls.send(call("edge", &keys.iter().map(String::as_str).collect::<Vec<_>>())).await?;
    }
    until(true, async || Ok(rls.metric("weir_keys", &[]).await? >= 1000)).await?;
    // Each of the store's 1,024 tables may add one counter that its new keys share.
    assert!(rls.metric("weir_keys", &[]).await? <= 1010 + 1024);
    assert!(rls.metric("weir_evaluation_errors_total", &["store_full"]).await? > 0);
    assert_eq!((series().await?, rls.passes(&spent, 1).await?), (before, 0));
    Ok(())
}

#[tokio::test]
async fn key_values_appear_in_no_log_metric_or_answer() -> Result<()> {
    const SECRET: &str = "sk-live-4242424242";
    let keyed = "{name: a, key: [{header: key}], cost: {header: key}, limits: [{concurrency: {max: 1}}]}";
    let rls = Rls::serve(&(per_user("user") + &on("checkout", keyed)), &["--log-level=debug"]).await?;
    let mut seen = Vec::new();
    for (domain, descriptor) in [
        ("edge", format!("user={SECRET}")),
        ("weir.dev/check", format!("target=shop/Service/checkout h:key={SECRET}")),
        ("weir.dev/check", format!("target={SECRET}")),
        ("weir.dev/report", format!("lease={SECRET}")),
        (SECRET, format!("{SECRET}={SECRET}")),
    ] {
        for _ in 0..3 {
            seen.push(format!("{:?}", rls.send(call(domain, &[&descriptor])).await));
        }
    }
    assert_eq!(rls.metric("weir_checks_total", &["refused"]).await?, 3);
    seen.extend([rls.server.daemon.get("/metrics").text().await?, rls.server.daemon.process.log()]);
    assert_eq!(seen.iter().find(|text| text.contains("4242424242")), None);
    Ok(())
}

#[tokio::test]
async fn json_logs_are_one_object_to_a_line() -> Result<()> {
    let rls = Rls::serve(&per_user("user"), &["--log-format=json"]).await?;
    rls.server.daemon.process.wait_for_log("in force").await?;
    let lines = rls
        .server
        .daemon
        .process
        .log()
        .lines()
        .map(serde_json::from_str)
        .collect::<Result<Vec<serde_json::Value>, _>>()?;
    assert!(lines.iter().any(|line| line["level"] == "INFO" && line["policies"] == 1), "{lines:?}");
    Ok(())
}
