//! The EnvoyFilters that the operator keeps.

use std::collections::BTreeMap;

use anyhow::Result;
use serde_json::Value;
use weir_tests::cluster::Cluster;
use weir_tests::istio::{fixture, render};
use weir_tests::{QUIET, until};

use crate::{add_mesh, envoy_filters};

const KINDS: &str = "wrl,wcb,services,pods,serviceentries,virtualservices,httproutes,grpcroutes,\
                     gateways.networking.istio.io,gateways.gateway.networking.k8s.io";

/// One field of each object, by the object's name.
fn by_name(objects: &[Value], field: &str) -> BTreeMap<String, Value> {
    objects.iter().map(|it| (it["metadata"]["name"].to_string(), it.pointer(field).unwrap().clone())).collect()
}

async fn apply_fixtures(cluster: &Cluster) -> Result<()> {
    add_mesh(cluster).await?;
    cluster.apply(&fixture("policies.yaml")?).await
}

#[tokio::test]
async fn the_operator_writes_what_render_prints_repairs_drift_and_prunes_only_its_own() -> Result<()> {
    let cluster = Cluster::start().await?;
    apply_fixtures(&cluster).await?;
    let dump = async || cluster.kubectl(&["get", KINDS, "-A", "-o", "yaml"]).await;
    let users = async || cluster.kubectl(&["get", &KINDS[8..], "-A", "-o", "yaml"]).await;
    let untouched = users().await?;
    let _operator = cluster.operator().await?;
    let wanted = by_name(&render(&dump().await?, &[]).await?.0, "/spec");
    let specs = async || Ok(by_name(&envoy_filters(&cluster).await?, "/spec"));
    assert!(wanted.len() > 3);
    until(wanted.clone(), specs).await?;

    let cart =
        format!("envoyfilter/{}", wanted.keys().find(|name| name.contains("inbound-cart")).unwrap().trim_matches('"'));
    for harm in [
        ["patch", "--type=merge", r#"-p={"spec":{"configPatches":[]}}"#].as_slice(),
        &["patch", "--type=merge", r#"-p={"spec":{"workloadSelector":{"labels":{"never":"true"}}}}"#],
        &["label", "weir.dev/installation-"],
        &["delete"],
    ] {
        cluster.kubectl(&[&["-n", "shop", harm[0], &cart], &harm[1..]].concat()).await?;
        until(wanted.clone(), specs).await?;
    }
    cluster
        .apply("{apiVersion: networking.istio.io/v1alpha3, kind: EnvoyFilter, metadata: {name: mine}, spec: {}}")
        .await?;
    cluster.kubectl(&["delete", "weir", "-n", "shop", "--all"]).await?;
    until(vec!["\"mine\""], async || Ok(specs().await?.into_keys().collect::<Vec<_>>())).await?;
    assert_eq!(users().await?, untouched);
    Ok(())
}

#[tokio::test]
async fn filters_follow_an_owner_that_is_replaced_and_none_is_written_to_a_namespace_that_is_not_there() -> Result<()> {
    let cluster = Cluster::start().await?;
    apply_fixtures(&cluster).await?;
    let export = r#"-p={"spec":{"exportTo":[".","absent"]}}"#;
    cluster.kubectl(&["patch", "-n", "shop", "serviceentry/llm", "--type=merge", export]).await?;
    let role = "{apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRole, metadata: {name: owner}}";
    cluster.apply(role).await?;
    let _operator = cluster.operator_with(&["--owner=owner"]).await?;
    cluster.condition(("shop", "callers"), "Programmed", "Programmed").await?;

    cluster.try_kubectl(&["replace", "--force", "-f", "-"], role).await?.success()?;
    let uid = cluster.get("default", "clusterrole/owner").await?["metadata"]["uid"].take();
    let is_owned = |filter: &Value| {
        filter["metadata"]["ownerReferences"].as_array().unwrap().iter().map(|it| &it["uid"]).eq([&uid])
    };
    until(true, async || Ok(envoy_filters(&cluster).await?.iter().all(is_owned))).await
}

#[tokio::test]
async fn nothing_is_written_when_nothing_has_changed_and_an_api_server_restart_loses_nothing() -> Result<()> {
    let mut cluster = Cluster::start().await?;
    apply_fixtures(&cluster).await?;
    let (mut operator, _server) = (cluster.operator().await?, cluster.server().await?);
    cluster.kubectl(&["wait", "-n", "shop", "--for=condition=Ready", "wrl", "--all"]).await?;
    let versions =
        async |cluster: &Cluster| anyhow::Ok(by_name(&envoy_filters(cluster).await?, "/metadata/resourceVersion"));
    let before = versions(&cluster).await?;

    operator.restart().await?;
    cluster.api_server.restart()?;
    cluster.ready().await?;
    cluster.kubectl(&["annotate", "-n", "shop", "service/cart", "note=unread"]).await?;
    tokio::time::sleep(QUIET).await;
    assert_eq!(operator.metric("weir_operator_writes_total", &[]).await?, 0);

    cluster.apply(&fixture("policies.yaml")?.replace("3/day", "30/day")).await?;
    cluster.condition(("shop", "callers"), "Ready", "Ready").await?;
    assert_eq!(versions(&cluster).await?, before);
    Ok(())
}
