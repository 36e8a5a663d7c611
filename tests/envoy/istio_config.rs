//! The filters, clusters and routes of Weir's EnvoyFilters, run in Envoy with no istiod.

use anyhow::Result;
use serde_json::Value;
use weir_tests::envoy::{Config, Envoy, VERSIONS};
use weir_tests::istio::{patches, render, whole_fixture};
use weir_tests::shop::Shop;
use weir_tests::weir::Folder;

use crate::stack::manager;

/// The name that Istio gives the cluster of the fixture's ServiceEntry.
const LLM: &str = "outbound|18080||llm.example";

/// Applies the patches as istiod would, if all of them matched the one virtual host.
fn apply(config: &mut Value, filters: &[Value]) {
    let push = |list: &mut Value, item: &Value| list.as_array_mut().unwrap().push(item.clone());
    let router = manager(config)["http_filters"].as_array_mut().unwrap().remove(0);
    // As in a sidecar.
    manager(config)["use_remote_address"] = false.into();
    for patch in patches(filters).filter(|patch| patch["patch"]["operation"] != "REMOVE") {
        let value = &patch["patch"]["value"];
        match patch["applyTo"].as_str().unwrap() {
            "CLUSTER" if patch["patch"]["operation"] != "ADD" => {
                let mut clusters = config["static_resources"]["clusters"].as_array_mut().unwrap().iter_mut();
                let cluster = clusters.find(|cluster| cluster["name"] == LLM).unwrap();
                cluster.as_object_mut().unwrap().extend(value.as_object().unwrap().clone());
            }
            "CLUSTER" => push(&mut config["static_resources"]["clusters"], value),
            "HTTP_FILTER" => push(&mut manager(config)["http_filters"], value),
            "NETWORK_FILTER" => {
                manager(config)["local_reply_config"] = value["typed_config"]["local_reply_config"].clone();
            }
            "HTTP_ROUTE" if value.get("route").is_some() => {
                let route = &mut manager(config)["route_config"]["virtual_hosts"][0]["routes"][1]["route"];
                route.as_object_mut().unwrap().extend(value["route"].as_object().unwrap().clone());
            }
            _ => manager(config)["route_config"]["virtual_hosts"][0]
                .as_object_mut()
                .unwrap()
                .extend(value.as_object().unwrap().clone()),
        }
    }
    push(&mut manager(config)["http_filters"], &router);
}

#[tokio::test]
async fn each_sides_config_limits_traffic_on_every_envoy() -> Result<()> {
    let (shop, nothing) = (Shop::start().await?, Folder::with("")?);
    for (selector, wanted) in [
        ("SIDECAR_INBOUND", [200, 200, 200, 429, 429, 429]),
        ("SIDECAR_OUTBOUND", [200, 200, 200, 429, 429, 429]),
        (r#"gateway-name":"edge"#, [200, 200, 200, 200, 503, 503]),
    ] {
        for version in VERSIONS {
            let folder = Folder::with(&whole_fixture()?)?;
            let server = folder.serve(&[]).await?;
            let (mut filters, _) = render(&whole_fixture()?, &[&format!("--weir={}", server.grpc)]).await?;
            filters.retain(|filter| filter.to_string().contains(selector));
            let mut config = Config::render(nothing.0.path(), server.grpc, (&["shop"], shop.address), &[]).await?;
            config.text = config.text.replace("http/shop", LLM);
            config.edit(|config| apply(config, &filters))?;
            let envoy = Envoy::start(version, &config).await?;
            for (index, status) in wanted.into_iter().enumerate() {
                let forged = envoy.get("/").header("x-forwarded-for", format!("192.0.2.{index}"));
                assert_eq!(forged.status().await?, status, "{selector} on {version}, request {index}");
            }
        }
    }
    Ok(())
}
