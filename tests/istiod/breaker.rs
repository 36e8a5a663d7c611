//! Breakers and their settings, proved with traffic from a caller's sidecar and from gateways.

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use weir_tests::client::Call;
use weir_tests::policy::breaker;
use weir_tests::shop::{DELAY, STATUS, STREAM};
use weir_tests::{eventually, until};

use crate::mesh::{CALLER, EDGE, INGRESS, Mesh};

const CHECKOUT: (u8, &str) = (CALLER, "checkout.shop/");
const ORDERS: (u8, &str) = (INGRESS, "www.shop.example/orders");
const LLM: (u8, &str) = (CALLER, "llm.example/");
const ASSISTANT: (u8, &str) = (INGRESS, "www.shop.example/assistant");
const STATIC: (u8, &str) = (CALLER, "static.example/");
const HOME: (u8, &str) = (INGRESS, "www.shop.example/");
const SEARCH: (u8, &str) = (EDGE, "catalog.example/search");
const ITEMS: (u8, &str) = (EDGE, "items.example/items");

impl Mesh {
    fn at(&self, (proxy, url): (u8, &str)) -> Call {
        self.call(proxy, url)
    }

    /// Replaces the breaker `shop/test`, and waits until it is ready.
    async fn apply_breaker(&self, targets: &str, fields: &str) -> Result<()> {
        self.cluster.apply(&breaker("test", targets, fields)).await?;
        self.cluster.condition(("shop", "wcb/test"), "Ready", "Ready").await.map(drop)
    }

    async fn refusal(&self, place: (u8, &str)) -> Result<String> {
        Ok(self.at(place).send().await?.header("x-weir-refusal").into())
    }

    /// One `bad` call at each of `places` trips the breaker for all of them, and for none of `free`.
    async fn prove_breaker(
        &self,
        targets: &str,
        bad: fn(Call) -> Call,
        places: &[(u8, &str)],
        free: (u8, &str),
    ) -> Result<()> {
        self.apply_breaker(targets, "state: ForcedOpen").await?;
        for &place in places {
            until("breaker", async || self.refusal(place).await).await?;
        }
        until("", async || self.refusal(free).await).await?;
        let fields = format!("trip: {{errorCount: {}}}, open: {{duration: 3s}}, halfOpen: {{probes: 1}}", places.len());
        self.apply_breaker(targets, &fields).await?;
        for &place in places {
            assert_eq!(bad(self.at(place)).send().await?.header("x-weir-refusal"), "", "{place:?}");
        }
        until("Open", async || Ok(self.cluster.get("shop", "wcb/test").await?["status"]["state"].take())).await?;
        let hits = self.shop.hits();
        for &place in places {
            assert_eq!(self.refusal(place).await?, "breaker");
        }
        assert_eq!(self.shop.hits(), hits);
        assert_eq!(self.at(free).status().await?, 200);
        self.assert_nothing_rejected().await
    }

    async fn heals(&self, place: (u8, &str)) -> Result<()> {
        until(200, async || self.at(place).status().await).await?;
        until("Closed", async || Ok(self.cluster.get("shop", "wcb/test").await?["status"]["state"].take())).await
    }
}

#[tokio::test]
async fn failures_at_a_sidecar_and_at_a_gateway_trip_one_breaker_for_both() -> Result<()> {
    let mesh = Mesh::start().await?;
    let http = |call: Call| call.header(STATUS, "500");
    for (targets, places, free) in [
        ("Service/checkout", [CHECKOUT, ORDERS], HOME),
        ("ServiceEntry/llm", [LLM, ASSISTANT], ORDERS),
        ("HTTPRoute/catalog", [SEARCH, ITEMS], STATIC),
    ] {
        mesh.prove_breaker(targets, http, &places, free).await?;
        mesh.heals(places[1]).await?;
    }
    mesh.prove_breaker("ServiceEntry/static", |call| call.grpc().header(STATUS, "13"), &[STATIC, HOME], ORDERS).await?;
    assert_eq!(mesh.at(STATIC).grpc().send().await?.header("grpc-status"), "14");
    mesh.heals(STATIC).await?;

    mesh.cluster.kubectl(&["delete", "-n", "shop", "workloadentry/checkout", "pod/checkout-1"]).await?;
    until(503, async || mesh.at(CHECKOUT).status().await).await?;
    until(503, async || mesh.at(ORDERS).status().await).await?;
    mesh.prove_breaker("Service/checkout", |call| call, &[CHECKOUT, ORDERS], HOME).await
}

#[tokio::test]
async fn a_stream_that_has_begun_is_heard_of_over_mtls() -> Result<()> {
    let mesh = Mesh::start().await?;
    mesh.prove_breaker("ServiceEntry/llm", |call| call.header(STATUS, "500"), &[LLM], STATIC).await?;
    mesh.apply_breaker("ServiceEntry/llm", "open: {duration: 1s}, halfOpen: {probes: 1, timeout: 1s}").await?;
    let state = async || anyhow::Ok(mesh.cluster.get("shop", "wcb/test").await?["status"]["state"].take());
    until("HalfOpen", state).await?;
    let watch = async { until("Closed", state).await.map(|()| mesh.shop.release()) };
    let stream = mesh.at(LLM).header(STREAM, "1");
    tokio::try_join!(stream.text(), watch).map(drop)
}

#[tokio::test]
async fn a_timeout_cuts_off_the_targets_calls_and_no_others() -> Result<()> {
    let mut mesh = Mesh::start().await?;
    let slow = async |mesh: &Mesh, place| mesh.at(place).header(DELAY, "700").status().await;
    // The gateway's rule for `static` has no name, and so cannot be patched.
    mesh.apply_breaker("Service/checkout ServiceEntry/static", "timeout: 300ms, minimumCalls: 1000").await?;
    for place in [CHECKOUT, ORDERS, STATIC, HOME] {
        until(504, async || slow(&mesh, place).await).await?;
    }
    assert_ne!(mesh.at(STATIC).grpc().header(DELAY, "700").send().await?.header("grpc-status"), "0");
    assert_eq!([slow(&mesh, LLM).await?, slow(&mesh, ASSISTANT).await?], [200; 2]);
    mesh.servers.clear();
    assert_eq!([slow(&mesh, CHECKOUT).await?, slow(&mesh, ORDERS).await?, slow(&mesh, STATIC).await?], [504; 3]);
    mesh.assert_nothing_rejected().await
}

/// The rule turns the shop's calls into HTTP/2, which only a cluster that still has it can do to gRPC's trailers.
const USERS_RULE: &str =
    "{apiVersion: networking.istio.io/v1, kind: DestinationRule, metadata: {name: llm, namespace: shop},
  spec: {host: llm.example, trafficPolicy: {connectionPool: {http: {h2UpgradePolicy: UPGRADE}}}}}";

async fn keeps_users_rule(mesh: &Mesh) -> Result<()> {
    until("0", async || Ok(mesh.at(LLM).grpc().send().await?.header("grpc-status").to_owned())).await
}

#[tokio::test]
async fn outlier_detection_ejects_in_sidecars_and_gateways_beside_the_users_rule() -> Result<()> {
    let mesh = Mesh::start().await?;
    mesh.cluster.apply(USERS_RULE).await?;
    let fields = "minimumCalls: 100000, outlierDetection: {consecutiveErrors: 2, ejectFor: 2s, maxEjectedPercent: 100}";
    mesh.apply_breaker("ServiceEntry/llm", fields).await?;
    for place in [LLM, ASSISTANT] {
        until("no healthy upstream", async || Ok(mesh.at(place).header(STATUS, "500").send().await?.body)).await?;
        until(200, async || mesh.at(place).status().await).await?;
    }
    keeps_users_rule(&mesh).await?;
    mesh.assert_nothing_rejected().await
}

/// Needs Istio 1.31 or later.
#[tokio::test]
async fn a_connection_pool_limits_sidecars_and_gateways_beside_the_users_rule() -> Result<()> {
    let mesh = Mesh::start().await?;
    mesh.cluster.apply(USERS_RULE).await?;
    mesh.apply_breaker("ServiceEntry/llm", "connectionPool: {maxRequests: 2}").await?;
    for (place, passing) in [(LLM, 2), (ASSISTANT, 2), (STATIC, 5)] {
        eventually(async || {
            let call = mesh.at(place).header(DELAY, "400");
            let statuses = try_join_all([&call; 5].map(Call::status)).await?;
            ensure!(statuses.iter().filter(|&&status| status == 200).count() == passing, "{place:?}: {statuses:?}");
            Ok(())
        })
        .await?;
    }
    keeps_users_rule(&mesh).await?;
    mesh.assert_nothing_rejected().await
}
