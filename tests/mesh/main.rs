//! The operator and the chart, on a real API server with the real CRDs of Istio and Gateway API: `make test-mesh`.
#![cfg(test)]

mod chart;
mod filters;
mod import;
mod kubelet;
mod status;

use anyhow::Result;
use serde_json::Value;
use weir_tests::cluster::{Cluster, GATEWAY_API_CRDS, ISTIO_CRDS};
use weir_tests::istio::fixture;

/// Adds both sets of CRDs, and the objects of `fixtures/mesh.yaml`.
async fn add_mesh(cluster: &Cluster) -> Result<()> {
    cluster.install_crds(ISTIO_CRDS).await?;
    cluster.install_crds(GATEWAY_API_CRDS).await?;
    cluster.apply(&fixture("mesh.yaml")?).await
}

async fn envoy_filters(cluster: &Cluster) -> Result<Vec<Value>> {
    let mut list: Value = serde_json::from_str(&cluster.kubectl(&["get", "envoyfilters", "-A", "-o", "json"]).await?)?;
    Ok(serde_json::from_value(list["items"].take())?)
}
