//! Bodies that a fallback must hold, in a proxy with small buffers.

use anyhow::Result;
use weir_tests::envoy::{Config, Envoy};
use weir_tests::policy::degrade;
use weir_tests::shop::{ECHO, PARROT, Shop};
use weir_tests::weir::Folder;

/// Only Istios with a newer Envoy than the oldest have this profile.
#[tokio::test]
async fn a_large_prompt_is_rerouted_and_a_large_error_covered_under_istios_edge_profile() -> Result<()> {
    let small = "level: 1, rules: [{name: a, when: {levelAtLeast: 1}, fallback: [{reroute: {service: catalog, port: 80, model: mini}}]}]";
    let cover =
        "rules: [{name: a, when: {events: [UpstreamError]}, fallback: [{respond: {status: 429, body: later}}]}]";
    let policies = degrade("small", "Service/llm", small) + &degrade("cover", "Service/checkout", cover);
    let (folder, shop) = (Folder::with(&policies)?, Shop::start().await?);
    let server = folder.serve(&[]).await?;
    let backends = (["checkout", "catalog", "llm"].as_slice(), shop.address);
    let mut config = Config::render(folder.0.path(), server.grpc, backends, &[]).await?;
    config.edit(|it| it["static_resources"]["listeners"][0]["per_connection_buffer_limit_bytes"] = 32_768.into())?;
    let envoy = Envoy::start("envoy", &config).await?;

    let body = format!(r#"{{"model": "large", "prompt": "{}"}}"#, "a".repeat(900_000));
    let rerouted = envoy.get("/").host("llm").header(ECHO, "1").post(body.clone()).send().await?;
    assert!(rerouted.body.ends_with(&body.replace("large", "mini")), "{}", rerouted.status);
    shop.answer_with(503);
    let covered = envoy.get("/").header(PARROT, "9999").post(body).send().await?;
    assert_eq!((covered.status, &*covered.body), (429, "later"));
    Ok(())
}
