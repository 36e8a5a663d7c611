//! With the chart's defaults, no request goes unchecked and no count is lost.

use std::time::Duration;

use anyhow::Result;
use serde_json::json;
use weir_tests::{checkout, until, weir};

use crate::installation::*;
use crate::traffic::{Proxy, QUOTA, Traffic};

/// Runs one disruption under traffic. A quota that was spent before it must be spent afterwards.
async fn run_step(proxy: &Proxy, traffic: &Traffic, name: &str, step: impl AsyncFnOnce() -> Result<()>) -> Result<()> {
    proxy.spend_quota(name).await?;
    step().await?;
    wait_for_rollout().await?;
    wait_for_store().await?;
    assert_eq!(proxy.build_quota_call(name).passes(QUOTA).await?, 0, "{name}");
    traffic.verify_outcomes(name)
}

async fn install_under_traffic() -> Result<(Proxy, Traffic)> {
    reset_cluster().await?;
    create_storage_class(true).await?;
    let notes = run_helm("install", &checkout("charts/weir"), &["--wait"]).await?;
    assert!(!notes.contains("WARNING"), "{notes}");
    assert_eq!(list_pods("server").await?.len(), 2);
    wait_for_store().await?;
    let proxy = Proxy::start(weir::command()?).await?;
    proxy.spend_quota("spent").await?;
    // Each replica must have denied the key once, to go on denying it while Valkey is down.
    assert_eq!(proxy.build_quota_call("spent").passes(20).await?, 0);
    let traffic = proxy.start_traffic(Some("spent"));
    Ok((proxy, traffic))
}

async fn get_valkey_uid() -> Result<String> {
    run_kubectl("get pod/weir-valkey-0 -o jsonpath={.metadata.uid}").await
}

async fn wait_for_valkey_password(password: &str) -> Result<()> {
    let command = format!("exec weir-valkey-0 -- valkey-cli AUTH {password}");
    until("OK\n", async || run_kubectl(&command).await).await
}

#[tokio::test(flavor = "multi_thread")]
async fn upgrade_evictions_and_valkey_crash_keep_every_check_and_quota() -> Result<()> {
    let (proxy, traffic) = install_under_traffic().await?;

    run_step(&proxy, &traffic, "upgrade", async || {
        let valkey_uid = get_valkey_uid().await?;
        run_shell("helm package charts/weir --version 9.9.9 --app-version next --destination /run/node").await?;
        run_helm("upgrade", "/run/node/weir-9.9.9.tgz".as_ref(), &["--wait"]).await?;
        assert_eq!(get_valkey_uid().await?, valkey_uid);
        Ok(())
    })
    .await?;

    for component in ["server", "operator", "valkey"] {
        for (index, pod) in list_pods(component).await?.iter().enumerate() {
            run_step(&proxy, &traffic, &format!("eviction of {component} {index}"), async || {
                // The replacement of each component's first pod is 8 s late.
                run_kubectl(if index == 0 { "cordon node" } else { "uncordon node" }).await?;
                evict_pod(pod).await?;
                tokio::time::sleep(Duration::from_secs(if index == 0 { 8 } else { 0 })).await;
                run_kubectl("uncordon node").await.map(drop)
            })
            .await?;
        }
    }

    run_step(&proxy, &traffic, "crash of valkey", async || {
        // A crash may lose the last second.
        tokio::time::sleep(Duration::from_secs(1)).await;
        let container = run_kubectl("get pod/weir-valkey-0 -o jsonpath={..containerID}").await?;
        let id = container.trim_start_matches("containerd://");
        run_shell(&format!("ctr --namespace k8s.io tasks kill --signal SIGKILL {id}")).await?;
        until("1", async || run_kubectl("get pod/weir-valkey-0 -o jsonpath={..restartCount}").await).await
    })
    .await
}

#[tokio::test(flavor = "multi_thread")]
async fn argo_cd_syncs_and_password_rotations_keep_every_check_and_quota() -> Result<()> {
    let (proxy, traffic) = install_under_traffic().await?;

    // Argo CD renders without access to the cluster, so each sync generates another password.
    run_step(&proxy, &traffic, "sync", async || {
        let valkey_uid = get_valkey_uid().await?;
        let objects = run_helm("template", &checkout("charts/weir"), &[]).await?;
        run_kubectl_with_input("apply --server-side --force-conflicts --field-manager=argocd -f -", &objects).await?;
        let password = run_kubectl("get secret/weir-valkey -o go-template={{.data.password|base64decode}}").await?;
        wait_for_valkey_password(&password).await?;
        assert_eq!(get_valkey_uid().await?, valkey_uid);
        Ok(())
    })
    .await?;

    run_step(&proxy, &traffic, "password with a final newline", async || {
        run_kubectl(&format!("patch secret/weir-valkey -p {}", json!({"stringData": {"password": "rotated\n"}})))
            .await?;
        wait_for_valkey_password("rotated").await?;
        evict_pod(&list_pods("valkey").await?[0]).await?;
        wait_for_valkey_password("rotated").await
    })
    .await?;

    run_step(&proxy, &traffic, "new replica", async || {
        run_kubectl("scale deployment/weir-server --replicas=3").await.map(drop)
    })
    .await
}

#[tokio::test(flavor = "multi_thread")]
async fn without_a_storage_class_limits_hold_locally_and_notes_status_and_doctor_name_the_fix() -> Result<()> {
    const FIX: &str = "valkey.persistence.storageClass";
    reset_cluster().await?;
    let notes = run_helm("install", &checkout("charts/weir"), &[]).await?;
    assert!(notes.contains("no StorageClass") && notes.contains(FIX), "{notes}");
    run_kubectl("rollout status deployments --timeout=2m").await?;
    let proxy = Proxy::start(weir::command()?).await?;
    let admitted = proxy.build_quota_call("local").passes(40).await?;
    assert!((QUOTA / 2..=QUOTA).contains(&admitted), "{admitted}");

    let condition = r#"get -n shop wrl/checkout -o jsonpath={.status.conditions[?(@.type=="StoreReady")].message}"#;
    until(true, async || Ok(run_kubectl(condition).await?.contains(FIX))).await?;
    let report = run_doctor().await?;
    assert!(report.code == Some(1) && report.stdout.contains("weir-valkey is Pending"), "{report:?}");

    create_storage_class(false).await?;
    run_helm("upgrade", &checkout("charts/weir"), &[&format!("--set={FIX}=local"), "--wait"]).await?;
    wait_for_store().await?;
    assert!(run_doctor().await?.success()?.contains("on a persistent volume"));
    assert_eq!(proxy.build_quota_call("shared").passes(40).await?, QUOTA);
    Ok(())
}
