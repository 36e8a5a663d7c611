//! The chart's dashboard and alert rules, against real Prometheus.

use anyhow::{Result, ensure};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};
use weir_tests::client::Call;
use weir_tests::istio::documents;
use weir_tests::process::{Process, free_address, tool};
use weir_tests::weir::Folder;
use weir_tests::{checkout, eventually};

use crate::ONE_AT_A_TIME;
use crate::site::{Site, items};

#[tokio::test]
async fn prometheus_answers_every_query_of_the_dashboard_and_has_every_metric_of_the_alerts() -> Result<()> {
    let _turn = ONE_AT_A_TIME.lock().await;
    let (site, folder, address) = (Site::start().await?, Folder::with("")?, free_address());
    let (chart, values) = (checkout("charts/weir"), "--set=dashboard.enabled=true,prometheusRule.enabled=true");
    let objects = documents(&site.cluster.helm(&["template", &chart.to_string_lossy(), values]).await?.success()?)?;
    let find = |kind: &str| objects.iter().find(|it| it["kind"] == kind).unwrap();
    let dashboard: Value = serde_json::from_str(find("ConfigMap")["data"]["weir.json"].as_str().unwrap())?;

    let targets: Vec<_> = site.servers.iter().map(|it| it.daemon.admin).chain([site.operator.admin]).collect();
    let job = json!({"job_name": "weir", "scrape_interval": "500ms", "static_configs": [{"targets": targets}]});
    folder.write("config.json", json!({"scrape_configs": [job]}).to_string())?;
    let mut command = tool("prometheus")?;
    command
        .current_dir(folder.0.path())
        .args(["--config.file=config.json", &format!("--web.listen-address={address}")]);
    let _prometheus = Process::start(command)?;

    let panels = items(&dashboard["panels"]).flat_map(|panel| items(&panel["targets"]));
    let mut queries: Vec<_> = panels.map(|it| it["expr"].as_str().unwrap()).collect();
    let alerts = items(&find("PrometheusRule")["spec"]["groups"][0]["rules"]).map(|it| it["expr"].as_str().unwrap());
    let others = alerts.chain(dashboard["templating"]["list"][1]["query"].as_str());
    let words = others.flat_map(|text| text.split(|it: char| !it.is_alphanumeric() && it != '_'));
    queries.extend(words.filter(|word| word.starts_with("weir_")));
    assert!(queries.len() > 25);
    for query in queries {
        let query = query.replace("$namespace", "shop").replace("$__rate_interval", "1m");
        let path = format!("/api/v1/query?query={}", utf8_percent_encode(&query, NON_ALPHANUMERIC));
        eventually(async || {
            site.order(0, &rand::random::<u32>().to_string()).send().await?;
            let answer: Value = serde_json::from_str(&Call::get(address, &path).text().await?)?;
            let value = answer["data"]["result"][0]["value"][1].as_str();
            ensure!(value.is_some_and(|it| it != "NaN"), "{query} gives {answer}");
            Ok(())
        })
        .await?;
    }
    let ready = async |policy| site.operator.metric("weir_policy_ready", &[policy]).await;
    assert_eq!(ready("checkout").await?, 1);
    site.cluster.kubectl(&["delete", "-n", "shop", "wrl/checkout"]).await?;
    weir_tests::until(0, async || ready("checkout").await).await
}
