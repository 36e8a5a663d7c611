//! Weir's Helm release on the node. A cluster has only one, so the tests run in sequence.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tokio::process::Command;
use weir_tests::cluster::NAMESPACE;
use weir_tests::process::{Finished, run, tool};
use weir_tests::{checkout, until, weir};

const TIMEOUT: &str = "--timeout=3m";

/// A file of the released commit, or its binary `weir`.
pub fn get_released_path(path: &str) -> Result<PathBuf> {
    Ok(Path::new(&std::env::var("RELEASED").context("RELEASED is not set; run `make test-cluster`")?).join(path))
}

/// The words of `line` are the arguments. The default namespace is Weir's.
pub async fn run_kubectl(line: &str) -> Result<String> {
    run_kubectl_with_input(line, "").await
}

pub async fn run_kubectl_with_input(line: &str, input: &str) -> Result<String> {
    let finished = run(tool("kubectl")?.args(["-n", NAMESPACE]).args(line.split(' ')), input).await?;
    finished.success().with_context(|| format!("kubectl {line}"))
}

pub async fn run_helm(verb: &str, chart: &Path, flags: &[&str]) -> Result<String> {
    run(tool("helm")?.args(["-n", NAMESPACE, verb, "weir"]).arg(chart).args(flags), "").await?.success()
}

pub async fn run_doctor() -> Result<Finished> {
    run(weir::command()?.env("KUBECONFIG", std::env::var("KUBECONFIG")?).args(["doctor", "-A"]), "").await
}

pub async fn run_shell(script: &str) -> Result<String> {
    let mut command = Command::new("bash");
    run(command.current_dir(checkout("")).args(["-euo", "pipefail", "-c", script]), "").await?.success()
}

/// Removes what the previous test left, and creates Weir's namespace with the restricted Pod Security profile.
pub async fn reset_cluster() -> Result<()> {
    let api_server = run_kubectl("config view -o jsonpath={.clusters[*].cluster.server}").await?;
    ensure!(
        api_server == "https://10.244.0.1:6443" && Path::new("/run/node").exists(),
        "this suite deletes namespaces, so it runs only on its own node; run `make test-cluster`"
    );
    run(tool("helm")?.args(["-n", NAMESPACE, "uninstall", "weir", "--ignore-not-found"]), "").await?.success()?;
    for namespace in [NAMESPACE, "shop"] {
        run_kubectl(&format!("delete -n {namespace} deployments,statefulsets,replicasets,pods --all --now")).await?;
    }
    run_kubectl(&format!("delete namespace {NAMESPACE} shop --ignore-not-found")).await?;
    run_kubectl("delete persistentvolumes,storageclasses --all").await?;
    run_kubectl("uncordon node").await?;
    run_kubectl("create namespace shop").await?;
    run_kubectl(&format!("create namespace {NAMESPACE}")).await?;
    run_kubectl(&format!("label namespace {NAMESPACE} pod-security.kubernetes.io/enforce=restricted")).await.map(drop)
}

/// Creates the storage class `local`, with one empty volume.
pub async fn create_storage_class(is_default: bool) -> Result<()> {
    let directory = format!("/run/node/volumes/{}", rand::random::<u32>());
    std::fs::create_dir(&directory)?;
    let objects = format!(
        "apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata: {{name: local, annotations: {{storageclass.kubernetes.io/is-default-class: '{is_default}'}}}}
provisioner: kubernetes.io/no-provisioner
volumeBindingMode: WaitForFirstConsumer
---
apiVersion: v1
kind: PersistentVolume
metadata: {{name: local}}
spec:
  storageClassName: local
  accessModes: [ReadWriteOnce]
  capacity: {{storage: 4Gi}}
  local: {{path: {directory}}}
  nodeAffinity:
    required: {{nodeSelectorTerms: [{{matchExpressions: [{{key: kubernetes.io/hostname, operator: Exists}}]}}]}}"
    );
    run_kubectl_with_input("create -f -", &objects).await.map(drop)
}

/// Includes the pods that are terminating.
pub async fn list_pods(component: &str) -> Result<Vec<Value>> {
    let text = run_kubectl(&format!("get pods -l app.kubernetes.io/component={component} -o json")).await?;
    Ok(serde_json::from_value(serde_json::from_str::<Value>(&text)?["items"].take())?)
}

pub fn get_name(pod: &Value) -> &str {
    pod["metadata"]["name"].as_str().unwrap_or_default()
}

/// Returns when the pod has stopped. The Eviction API respects disruption budgets, as a drain does.
pub async fn evict_pod(pod: &Value) -> Result<()> {
    let name = get_name(pod);
    let eviction = format!(r#"{{"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {{"name": "{name}"}}}}"#);
    let request = format!("create --raw /api/v1/namespaces/{NAMESPACE}/pods/{name}/eviction -f -");
    weir_tests::eventually(async || run_kubectl_with_input(&request, &eviction).await).await?;
    let uid = pod["metadata"]["uid"].as_str().context("the pod has no uid")?;
    until(false, async || Ok(run_kubectl("get pods -o jsonpath={..uid}").await?.contains(uid))).await
}

/// Returns when every workload is up to date and ready, and no pod is terminating.
pub async fn wait_for_rollout() -> Result<()> {
    run_kubectl(&format!("rollout status deployments,statefulsets {TIMEOUT}")).await?;
    until("", async || run_kubectl("get pods -o jsonpath={..deletionTimestamp}").await).await?;
    run_kubectl(&format!("wait pods --all --for=condition=Ready {TIMEOUT}")).await.map(drop)
}

/// Returns when every server replica counts in Valkey.
pub async fn wait_for_store() -> Result<()> {
    weir_tests::eventually(async || {
        let report = run_doctor().await?.stdout;
        ensure!(report.contains("Every replica counts in Redis"), "{report}");
        Ok(())
    })
    .await
}
