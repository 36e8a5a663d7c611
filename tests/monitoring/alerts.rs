//! The chart's alert rules.

use anyhow::{Context, Result};
use tokio::process::Command;
use weir_tests::checkout;
use weir_tests::process::run;

#[tokio::test]
async fn promtool_passes_the_alert_rules_and_each_fires_when_it_should() -> Result<()> {
    for (verb, file) in [("check", "charts/weir/files/alerts.yaml"), ("test", "tests/fixtures/alerts-test.yaml")] {
        let ended = run(Command::new("promtool").args([verb, "rules"]).arg(checkout(file)), "").await;
        let said = ended.context("cannot run promtool; it comes with Prometheus, and must be on PATH")?.success()?;
        assert!(said.contains("SUCCESS"), "{said}");
    }
    Ok(())
}
