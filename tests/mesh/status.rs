//! What status says of targets, and who may speak for one.

use anyhow::Result;
use serde_json::{Value, json};
use weir_tests::cluster::{Cluster, GATEWAY_API_CRDS, ISTIO_CRDS};
use weir_tests::policy::{allow, breaker, targeting};
use weir_tests::{rls, until};

use crate::{add_mesh, envoy_filters};

const TEST: (&str, &str) = ("shop", "test");
const CART: &str = "{apiVersion: v1, kind: Service, metadata: {name: cart, namespace: shop}, spec: {selector: {app: cart}, ports: [{port: 80}]}}";

async fn apply(cluster: &Cluster, targets: &str) -> Result<()> {
    cluster.apply(&targeting("test", targets, &format!("{{name: a, {}}}", allow(5)))).await
}

async fn ready_is(cluster: &Cluster, reason: &str) -> Result<()> {
    let condition = cluster.condition(TEST, "Ready", reason).await?;
    assert_eq!(condition["status"], if reason == "Ready" { "True" } else { "False" });
    Ok(())
}

#[tokio::test]
async fn a_policy_heals_as_istio_its_crds_and_its_targets_appear_and_says_so_when_they_go() -> Result<()> {
    let cluster = Cluster::start().await?;
    let _running = (cluster.operator().await?, cluster.server().await?);
    apply(&cluster, "Service/cart").await?;
    cluster.condition(TEST, "Programmed", "NoMesh").await?;
    cluster.install_crds(ISTIO_CRDS).await?;
    ready_is(&cluster, "TargetNotFound").await?;
    cluster.apply(CART).await?;
    ready_is(&cluster, "Ready").await?;

    apply(&cluster, "Service/cart Gateway/edge").await?;
    ready_is(&cluster, "PartiallyProgrammed").await?;
    let ancestors = cluster.get("shop", "wrl/test").await?["status"]["ancestors"].take();
    let told = ancestors
        .as_array()
        .unwrap()
        .iter()
        .map(|it| json!([it["ancestorRef"]["name"], it["conditions"][1]["reason"]]));
    assert_eq!(told.collect::<Value>(), json!([["cart", "Programmed"], ["edge", "TargetNotFound"]]));

    cluster.install_crds(GATEWAY_API_CRDS).await?;
    let gateway = "{apiVersion: gateway.networking.k8s.io/v1, kind: Gateway, metadata: {name: edge, namespace: shop},
        spec: {gatewayClassName: istio, listeners: [{name: web, port: 80, protocol: HTTP}]}}";
    cluster.apply(gateway).await?;
    ready_is(&cluster, "Ready").await?;

    apply(&cluster, "Service/cart").await?;
    let pod = "{apiVersion: v1, kind: Pod, metadata: {name: bare, namespace: shop, labels: {app: cart}},
        spec: {containers: [{name: app, image: shop}]}}";
    cluster.apply(pod).await?;
    ready_is(&cluster, "Unsupported").await?;
    cluster.kubectl(&["delete", "-n", "shop", "service/cart"]).await?;
    ready_is(&cluster, "TargetNotFound").await?;
    assert_eq!(envoy_filters(&cluster).await?, [Value::Null; 0]);
    until(true, async || {
        Ok(cluster.kubectl(&["events", "-n", "shop", "--types=Warning"]).await?.contains("no Istio sidecar"))
    })
    .await
}

#[tokio::test]
async fn a_filter_that_cannot_be_written_is_not_called_programmed_and_holds_up_no_other() -> Result<()> {
    let cluster = Cluster::start().await?;
    add_mesh(&cluster).await?;
    let _running = (cluster.operator_with(&["--istio-namespace=absent"]).await?, cluster.server().await?);
    apply(&cluster, "ServiceEntry/llm").await?;
    let message = cluster.condition(TEST, "Ready", "WriteFailed").await?["message"].to_string();
    assert!(message.contains(r#"namespaces \"absent\" not found"#), "{message}");
    cluster.apply(&targeting("second", "Service/cart", &format!("{{name: a, {}}}", allow(5)))).await?;
    cluster.condition(("shop", "second"), "Ready", "Ready").await?;
    cluster.kubectl(&["create", "namespace", "absent"]).await?;
    ready_is(&cluster, "Ready").await
}

#[tokio::test]
async fn a_proxy_cannot_speak_for_a_target_by_guessing_its_name() -> Result<()> {
    let cluster = Cluster::start().await?;
    add_mesh(&cluster).await?;
    let (_operator, server) = (cluster.operator().await?, cluster.server().await?);
    apply(&cluster, "Service/cart").await?;
    cluster.apply(&targeting("second", "Service/checkout", &format!("{{name: a, {}}}", allow(9)))).await?;
    ready_is(&cluster, "Ready").await?;
    cluster.condition(("shop", "second"), "Ready", "Ready").await?;
    let written = Value::from(envoy_filters(&cluster).await?).to_string();
    let token = |name| written.split_once(&format!("shop/Service/{name}@")).unwrap().1[..32].to_owned();

    let channel = rls::connect(&server).await?;
    let remaining = async |token: &str| {
        let call = rls::call("weir.dev/check", &[&format!("target=shop/Service/cart{token}")]);
        let mut reply = rls::send(&channel, call).await?;
        anyhow::Ok(Some(reply.statuses.remove(0)).filter(|it| it.current_limit.is_some()).map(|it| it.limit_remaining))
    };
    for guess in [String::new(), "@".into(), format!("@{}", token("checkout"))] {
        assert_eq!(remaining(&guess).await?, None);
    }
    assert_eq!(remaining(&format!("@{}", token("cart"))).await?, Some(4));
    Ok(())
}

#[tokio::test]
async fn an_istio_that_cannot_take_a_connection_pool_says_so_and_keeps_the_breaker() -> Result<()> {
    let cluster = Cluster::start().await?;
    add_mesh(&cluster).await?;
    // The schema as it was before 1.31.
    let crd = cluster.get("default", "crd/envoyfilters.networking.istio.io").await?.to_string();
    cluster.try_kubectl(&["replace", "-f", "-"], &crd.replace(",\"MERGE_AND_REPLACE_LIST\"", "")).await?.success()?;
    let _running = (cluster.operator().await?, cluster.server().await?);
    cluster.apply(&breaker("test", "Service/cart", "outlierDetection: {}, connectionPool: {maxRequests: 5}")).await?;
    until(true, async || {
        let condition = cluster.condition(("shop", "wcb/test"), "Programmed", "PartiallyProgrammed").await?;
        Ok(condition["message"].as_str().unwrap().contains("connectionPool needs Istio 1.31"))
    })
    .await?;
    let filters = Value::from(envoy_filters(&cluster).await?).to_string();
    assert!(filters.contains("outlier_detection") && filters.contains("cart>callers@"));

    cluster.apply(&breaker("test", "Service/cart", "outlierDetection: {}")).await?;
    cluster.condition(("shop", "wcb/test"), "Ready", "Ready").await.map(drop)
}
