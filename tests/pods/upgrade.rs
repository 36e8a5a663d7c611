//! Rolling upgrades from the released commit, behind an Envoy with the config that it rendered.

use anyhow::{Context, Result};
use tokio::process::Command;
use weir_tests::checkout;

use crate::installation::*;
use crate::traffic::{Proxy, QUOTA};

async fn install_released(values: &str) -> Result<Proxy> {
    let flags = ["--wait", "--set=image.tag=released", &format!("--set={values}")];
    run_helm("install", &get_released_path("charts/weir")?, &flags).await?;
    Proxy::start(Command::new(get_released_path("weir")?)).await
}

#[tokio::test(flavor = "multi_thread")]
async fn default_values_without_a_storage_class_fail_no_request() -> Result<()> {
    reset_cluster().await?;
    let proxy = install_released("").await?;
    let traffic = proxy.start_traffic(None);
    let notes = run_helm("upgrade", &checkout("charts/weir"), &["--reset-values", "--wait"]).await?;
    assert!(notes.contains("Valkey has no persistent volume"), "{notes}");
    wait_for_rollout().await?;
    wait_for_store().await?;
    traffic.verify_outcomes("upgrade")?;
    assert_eq!(proxy.build_quota_call("new").passes(20).await?, QUOTA);
    assert!(run_doctor().await?.success()?.contains("Valkey has no persistent volume"));
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn the_changelogs_commands_carry_the_counters_of_a_diskless_valkey_over() -> Result<()> {
    reset_cluster().await?;
    create_storage_class(true).await?;
    let proxy = install_released("valkey.enabled=true,server.replicas=2").await?;
    wait_for_store().await?;
    proxy.spend_quota("spent").await?;
    proxy.spend_quota("idle").await?;
    let traffic = proxy.start_traffic(Some("spent"));

    let changelog = std::fs::read_to_string(checkout("CHANGELOG.md"))?;
    let commands =
        changelog.split("```").find_map(|block| block.strip_prefix("sh").filter(|it| it.contains("REPLICAOF")));
    let commands = commands.context("CHANGELOG.md has no commands with REPLICAOF")?;
    run_shell(&commands.replace("helm upgrade", "helm upgrade --set image.tag=next")).await?;
    wait_for_rollout().await?;
    wait_for_store().await?;
    traffic.verify_outcomes("upgrade")?;

    evict_pod(&list_pods("valkey").await?[0]).await?;
    wait_for_rollout().await?;
    wait_for_store().await?;
    assert_eq!(proxy.build_quota_call("idle").passes(QUOTA).await?, 0);
    traffic.verify_outcomes("eviction of valkey")
}
