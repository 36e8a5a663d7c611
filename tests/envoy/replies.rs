//! What clients and access logs are told.

use anyhow::Result;
use serde_json::json;
use weir_tests::client::Reply;
use weir_tests::envoy::Config;
use weir_tests::policy::{allow, on};

use crate::stack::{each, each_with, manager};

fn standing(reply: &Reply) -> [&str; 4] {
    ["x-ratelimit-limit", "x-ratelimit-remaining", "x-ratelimit-reset", "retry-after"].map(|name| reply.header(name))
}

#[tokio::test]
async fn replies_say_where_the_client_stands_and_a_refusal_says_when_to_return() -> Result<()> {
    let limits = "[{tokenBucket: {rate: 2/h}}, {slidingWindow: {rate: 100/36h}}]";
    each(&on("checkout", &format!("{{name: a, limits: {limits}}}")), async |stack| {
        let first = stack.get("/").send().await?;
        assert_eq!(standing(&first), ["2", "1", "1800", ""]);
        assert_eq!(first.headers.get_all("content-type").iter().count(), 1);
        assert_eq!(stack.get("/").status().await?, 200);

        let refusal = stack.get("/").send().await?;
        let [limit, remaining, reset, retry_after] = standing(&refusal).map(|text| text.parse::<u32>().unwrap());
        assert_eq!((refusal.status, limit, remaining, reset - retry_after), (429, 2, 0, 1800));
        assert!((1700..=1800).contains(&retry_after), "{refusal:?}");
        assert_eq!(refusal.header("content-type"), "application/json");
        assert_eq!(refusal.body, r#"{"error":"Too many requests"}"#);
        Ok(())
    })
    .await
}

#[tokio::test]
async fn a_custom_response_reaches_the_client_whole() -> Result<()> {
    let response = "{status: 503, body: '<p>Später</p>', contentType: text/html, ruleHeader: x-limit,
        headers: [{name: Cache-Control, value: no-store}]}";
    for scope in ["Global", "PerProxy"] {
        let rule = format!("{{name: busy, scope: {scope}, response: {response}, {}}}", allow(1));
        let plain = format!("{{name: plain, scope: {scope}, {}}}", allow(1));
        each(&(on("checkout", &rule) + &on("catalog", &plain)), async |stack| {
            let allowed = stack.get("/").send().await?;
            assert_eq!((allowed.status, allowed.header("x-limit"), allowed.header("cache-control")), (200, "", ""));
            let refusal = stack.get("/").send().await?;
            assert_eq!((refusal.status, &*refusal.body), (503, "<p>Später</p>"), "{scope}");
            let headers = ["content-type", "x-limit", "cache-control"].map(|name| refusal.header(name));
            assert_eq!(headers, ["text/html", "checkout/busy", "no-store"]);
            assert_eq!(stack.get("/").host("catalog").passes(2).await?, 1);
            Ok(())
        })
        .await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_grpc_caller_gets_resource_exhausted() -> Result<()> {
    for fields in
        ["scope: Global", "scope: PerProxy", "response: {status: 503}", "scope: PerProxy, response: {status: 503}"]
    {
        each(&on("checkout", &format!("{{name: a, {fields}, {}}}", allow(1))), async |stack| {
            let call = stack.get("/shop.v1.Cart/Add").grpc();
            assert_eq!(call.send().await?.header("grpc-status"), "0");
            let refusal = call.send().await?;
            assert_eq!((refusal.status, refusal.header("grpc-status")), (200, "8"), "{fields}: {refusal:?}");
            let types: Vec<_> = refusal.headers.get_all("content-type").iter().collect();
            assert_eq!(types, ["application/grpc"], "{fields}");
            Ok(())
        })
        .await?;
    }
    Ok(())
}

#[tokio::test]
async fn an_access_log_can_name_the_policy_and_rule() -> Result<()> {
    let fields =
        ["policy", "rule", "shadow_rule"].map(|key| format!("%DYNAMIC_METADATA(envoy.filters.http.ratelimit:{key})%"));
    let log = json!([{"name": "stdout", "typed_config": {
        "@type": "type.googleapis.com/envoy.extensions.access_loggers.stream.v3.StdoutAccessLog",
        "log_format": {"text_format_source": {"inline_string": format!("%RESPONSE_CODE% {}\n", fields.join(" "))}},
    }}]);
    let add_log = |config: &mut Config| config.edit(|config| manager(config)["access_log"] = log.clone());
    let rules = format!("{{name: firm, {}}}, {{name: trial, mode: Shadow, {}}}", allow(2), allow(1));
    each_with(&on("checkout", &rules), &[], add_log, async |stack| {
        assert_eq!(stack.get("/").passes(3).await?, 2);
        let lines = "200 shop/checkout firm -\n200 shop/checkout firm trial\n429 shop/checkout firm trial\n";
        stack.envoy.process.wait_for_log(lines).await
    })
    .await
}
