//! Each kind of target, proved with traffic.

use anyhow::{Result, ensure};
use weir_tests::policy::{allow, targeting};
use weir_tests::{QUIET, eventually, until};

use crate::mesh::{CALLER, EDGE, INGRESS, Mesh};

const CHECKOUT: (u8, &str) = (CALLER, "checkout.shop/");
const PAY: (u8, &str) = (CALLER, "checkout.shop/pay");
const CART: (u8, &str) = (CALLER, "cart.shop/");
const LLM: (u8, &str) = (CALLER, "llm.example/");
const STATIC: (u8, &str) = (CALLER, "static.example/");
const ORDERS: (u8, &str) = (INGRESS, "www.shop.example/orders");
const HOME: (u8, &str) = (INGRESS, "www.shop.example/");
const ADMIN: (u8, &str) = (INGRESS, "admin.shop.example:18082/");
const OTHER: (u8, &str) = (INGRESS, "other.example/");
const SEARCH: (u8, &str) = (EDGE, "catalog.example/search");
const ITEMS: (u8, &str) = (EDGE, "items.example/items");
const INTERNAL: (u8, &str) = (EDGE, "items.example:18082/search");
const BLOG: (u8, &str) = (EDGE, "catalog.example/blog");
const STOCK: (u8, &str) = (EDGE, "stock.example/shop.v1.Stock/Get");

#[tokio::test]
async fn a_service_is_limited_in_its_own_sidecars_whoever_calls() -> Result<()> {
    let mesh = Mesh::start().await?;
    mesh.prove("Service/checkout", &[CHECKOUT, ORDERS], &[CART, HOME]).await?;
    mesh.prove("Service/cart", &[CART], &[CHECKOUT]).await?;
    mesh.prove("Service/checkout/http", &[CHECKOUT], &[CART]).await?;
    mesh.prove("Service/web", &[CHECKOUT], &[CART]).await
}

#[tokio::test]
async fn a_service_entry_is_limited_in_callers_and_on_gateway_routes() -> Result<()> {
    let mesh = Mesh::start().await?;
    mesh.prove(
        "ServiceEntry/llm",
        &[LLM, (INGRESS, "www.shop.example/assistant"), (INGRESS, "www.shop.example/alias")],
        &[STATIC, HOME, CHECKOUT],
    )
    .await?;
    mesh.prove("ServiceEntry/llm/http", &[LLM], &[STATIC]).await?;

    // The gateway's rule to this host has no name, so its whole virtual host is checked, and only this rule limited.
    mesh.prove("ServiceEntry/static", &[STATIC, HOME, SEARCH], &[LLM]).await?;
    assert_eq!(mesh.call(ORDERS.0, ORDERS.1).passes(5).await?, 5);
    Ok(())
}

#[tokio::test]
async fn an_istio_gateway_and_its_virtual_services_are_limited_and_its_neighbour_is_not() -> Result<()> {
    let mesh = Mesh::start().await?;
    mesh.prove("IstioGateway/ingress", &[ORDERS, HOME, ADMIN], &[OTHER, CHECKOUT, SEARCH]).await?;
    mesh.prove("IstioGateway/ingress/admin", &[ADMIN], &[HOME, (INGRESS, "admin.shop.example/")]).await?;
    mesh.prove("VirtualService/storefront", &[ORDERS, HOME, ADMIN, (INGRESS, "admin.shop.example/")], &[OTHER]).await?;
    mesh.prove("VirtualService/storefront/orders", &[ORDERS, (INGRESS, "admin.shop.example/buy")], &[HOME]).await?;
    mesh.prove("VirtualService/cart", &[CART, (CALLER, "basket.example/")], &[CHECKOUT, ORDERS]).await
}

#[tokio::test]
async fn a_gateway_and_its_routes_are_limited() -> Result<()> {
    let mesh = Mesh::start().await?;
    mesh.prove("Gateway/edge", &[SEARCH, INTERNAL, BLOG, STOCK], &[HOME]).await?;
    mesh.prove("Gateway/edge/internal", &[INTERNAL], &[SEARCH, ITEMS]).await?;
    mesh.prove("HTTPRoute/catalog", &[SEARCH, ITEMS, INTERNAL], &[BLOG, STOCK]).await?;
    mesh.prove("HTTPRoute/catalog/search", &[SEARCH, INTERNAL], &[ITEMS, BLOG]).await?;
    mesh.prove("HTTPRoute/checkout/pay", &[PAY], &[CHECKOUT, SEARCH]).await?;
    mesh.prove("GRPCRoute/stock", &[STOCK], &[SEARCH]).await?;
    until("8", async || Ok(mesh.call(STOCK.0, STOCK.1).grpc().send().await?.header("grpc-status").to_owned())).await
}

#[tokio::test]
async fn a_request_is_charged_once_however_many_targets_and_proxies_it_passes() -> Result<()> {
    let mesh = Mesh::start().await?;
    mesh.prove("Gateway/edge HTTPRoute/catalog HTTPRoute/catalog/search", &[SEARCH, ITEMS, BLOG], &[]).await?;
    mesh.prove("Service/checkout Service/web", &[CHECKOUT], &[]).await?;
    mesh.prove("IstioGateway/ingress Service/checkout", &[ORDERS, HOME, CHECKOUT], &[OTHER]).await?;
    mesh.prove("HTTPRoute/checkout Service/checkout", &[PAY, ORDERS], &[HOME]).await?;
    mesh.prove("VirtualService/storefront Service/checkout", &[(INGRESS, "www.shop.example/canary"), HOME], &[])
        .await?;
    let through_egress = [(CALLER, "paid.example/"), (INGRESS, "paid.example/")];
    mesh.prove("ServiceEntry/paid", &through_egress, &[CHECKOUT]).await?;
    mesh.prove("ServiceEntry/paid/http", &through_egress, &[CHECKOUT]).await?;
    mesh.prove("VirtualService/paid/to-gateway", &through_egress[..1], &through_egress[1..]).await?;
    mesh.prove("VirtualService/paid", &through_egress, &[CHECKOUT]).await
}

#[tokio::test]
async fn policies_on_a_gateway_and_on_its_route_make_one_check_and_refuse_together() -> Result<()> {
    let mesh = Mesh::start().await?;
    let rule = "{name: a, key: [{header: key}], limits: [{tokenBucket: {rate: 10/day}}, {concurrency: {max: 50}}]}";
    mesh.cluster.apply(&targeting("wide", "Gateway/edge", rule)).await?;
    mesh.prove("HTTPRoute/catalog/search", &[SEARCH], &[]).await?;
    eventually(async || {
        let (key, before) = (rand::random::<u64>().to_string(), mesh.checks().await?);
        let passes = async |(proxy, url)| mesh.call(proxy, url).header("key", &key).passes(10).await;
        let found = (passes(SEARCH).await?, passes(ITEMS).await?, mesh.checks().await? - before);
        ensure!(found == (3, 7, 20), "{found:?}");
        Ok(())
    })
    .await?;
    assert!(mesh.servers[0].daemon.metric("weir_reports_total", &[]).await? > 0);
    Ok(())
}

#[tokio::test]
async fn a_new_number_or_path_causes_no_push_and_a_deleted_policy_leaves_nothing() -> Result<()> {
    let mesh = Mesh::start().await?;
    let targets = "Service/checkout ServiceEntry/llm HTTPRoute/catalog";
    let rule = |path, count| {
        format!("{{name: a, match: [{{path: {{prefix: {path}}}}}], response: {{status: 503}}, {}}}", allow(count))
    };
    let limit =
        async |(proxy, url)| anyhow::Ok(mesh.call(proxy, url).send().await?.header("x-ratelimit-limit").to_owned());
    mesh.apply(targets, &rule("/", 500)).await?;
    for call in [PAY, LLM, SEARCH] {
        until("500", async || limit(call).await).await?;
    }
    tokio::time::sleep(QUIET).await;
    let pushes = mesh.stat("[lrc]ds.*update_attempt").await?;
    mesh.apply(targets, &rule("/pay", 1)).await?;
    assert_eq!((limit(PAY).await?, limit(LLM).await?), ("1".into(), String::new()));
    assert_eq!(mesh.call(PAY.0, PAY.1).status().await?, 503);
    tokio::time::sleep(QUIET).await;
    assert_eq!(mesh.stat("[lrc]ds.*update_attempt").await?, pushes);

    mesh.cluster.kubectl(&["delete", "-n", "shop", "wrl/test"]).await?;
    for proxy in &mesh.proxies {
        let dump = weir_tests::client::Call::get(proxy.admin, "/config_dump?resource=dynamic_active_clusters");
        until(false, async || Ok(dump.text().await?.contains("weir.checks"))).await?;
    }
    assert_eq!(mesh.call(PAY.0, PAY.1).passes(3).await?, 3);
    mesh.assert_nothing_rejected().await
}
