//! Rules that Envoy counts by itself. `bypass` and `replies` cover them too.

use anyhow::Result;
use weir_tests::policy::{allow, named, on};

use crate::stack::each;

#[tokio::test]
async fn a_per_proxy_rule_holds_with_no_server_at_all() -> Result<()> {
    let rule = format!("{{name: guard, scope: PerProxy, cost: {{fixed: 2}}, {}}}", allow(6));
    each(&on("checkout", &rule), async |stack| {
        stack.server.daemon.process.kill();
        assert_eq!(stack.get("/").passes(5).await?, 3);
        assert_eq!(stack.get("/").send().await?.header("retry-after"), "28800");
        assert_eq!(stack.get("/").host("catalog").passes(9).await?, 9);
        assert_eq!(stack.envoy.stat("weir.checks.upstream_cx_total").await?, 0);
        Ok(())
    })
    .await
}

#[tokio::test]
async fn what_envoy_sheds_never_reaches_the_server() -> Result<()> {
    let rules = format!("{{name: exact, {}}}, {{name: guard, scope: PerProxy, {}}}", allow(2), allow(4));
    each(&on("checkout", &rules), async |stack| {
        assert_eq!(stack.get("/").passes(10).await?, 2);
        assert_eq!(stack.metric("weir_checks_total", &[]).await?, 4);
        Ok(())
    })
    .await
}

#[tokio::test]
async fn one_callers_refusals_do_not_drain_the_bucket_that_all_share() -> Result<()> {
    let user = format!("{{name: user, scope: PerProxy, key: [{{header: user}}], onMissingKey: Skip, {}}}", allow(5));
    let targets = "[{kind: Service, name: checkout}, {kind: Service, name: catalog}]";
    let fields = format!("targetRefs: {targets}, rules: [{{name: site, scope: PerProxy, {}}}, {user}]", allow(18));
    each(&named("both", &fields), async |stack| {
        assert_eq!(stack.get("/").header("user", "a").passes(30).await?, 5);
        assert_eq!(stack.get("/").header("user", "b").passes(30).await?, 5);
        assert_eq!(stack.get("/").host("catalog").passes(30).await?, 8);
        Ok(())
    })
    .await
}

#[tokio::test]
async fn methods_and_grpc_services_are_matched_and_shadow_mode_only_counts() -> Result<()> {
    let items = "[{methods: [POST], path: {exact: /orders}}, {grpc: {service: shop.v1.Cart}}]";
    let policies = on("checkout", &format!("{{name: a, scope: PerProxy, match: {items}, {}}}", allow(1)))
        + &on("catalog", &format!("{{name: trial, scope: PerProxy, mode: Shadow, {}}}", allow(1)));
    each(&policies, async |stack| {
        assert_eq!(stack.get("/orders").post("").passes(2).await?, 1);
        assert_eq!(stack.get("/orders").passes(2).await?, 2);
        assert_eq!(stack.get("/shop.v1.Cart/Add").passes(2).await?, 0);
        assert_eq!(stack.get("/").host("catalog").passes(4).await?, 4);
        assert_eq!(stack.envoy.stat("catalog.trial.*rate_limited").await?, 3);
        Ok(())
    })
    .await
}
