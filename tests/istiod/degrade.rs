//! Every trigger and fallback, from a caller's sidecar and from a gateway.

use anyhow::{Result, ensure};
use weir_tests::client::Call;
use weir_tests::policy::{allow, breaker, degrade};
use weir_tests::shop::{ECHO, PARROT};
use weir_tests::{eventually, until};

use crate::mesh::{CALLER, INGRESS, Mesh};

impl Mesh {
    fn to_checkout(&self) -> [Call; 2] {
        [self.call(CALLER, "checkout.shop/"), self.call(INGRESS, "www.shop.example/orders")]
    }

    /// Replaces the policy `shop/soft` with one that has this rule, and waits until it is ready.
    async fn apply_rule(&self, fields: &str, rule: &str) -> Result<()> {
        self.cluster
            .apply(&degrade("soft", "Service/checkout", &format!("rules: [{{name: a, {rule}}}], {fields}")))
            .await?;
        self.cluster.condition(("shop", "wdp/soft"), "Ready", "Ready").await.map(drop)
    }
}

async fn until_it_says(call: &Call, text: &str) -> Result<()> {
    eventually(async || {
        let reply = call.send().await?;
        ensure!(reply.body.contains(text), "{call:?} got {reply:?}");
        Ok(())
    })
    .await
}

#[tokio::test]
async fn a_level_and_an_upstream_error_are_answered_signalled_and_served_stale() -> Result<()> {
    let mesh = Mesh::start().await?;
    let fallback = "fallback: [{respond: {status: 200, body: shed}}]";
    mesh.apply_rule("level: 1, protect: [{methods: [HEAD]}]", &format!("when: {{levelAtLeast: 1}}, {fallback}"))
        .await?;
    for call in mesh.to_checkout() {
        until_it_says(&call, "shed").await?;
        assert_eq!(call.method("HEAD").send().await?.header("x-weir-degraded"), "");
    }
    assert_eq!(mesh.call(INGRESS, "www.shop.example/").send().await?.header("x-weir-degraded"), "");

    let rules = format!("rules: [{{name: a, when: {{levelAtLeast: 1}}, {fallback}}}]");
    let by_claim = format!("protect: [{{jwtClaims: [{{name: tier, exact: gold}}]}}], level: 1, {rules}");
    mesh.cluster.apply(&degrade("soft", "Service/checkout", &by_claim)).await?;
    mesh.cluster.condition(("shop", "wdp/soft"), "Programmed", "PartiallyProgrammed").await?;
    let [sidecar, gateway] = mesh.to_checkout();
    until_it_says(&gateway, "shed").await?;
    until_it_says(&sidecar, "ok").await?;

    let echoes = mesh.to_checkout().map(|call| call.header(ECHO, "1"));
    mesh.apply_rule("level: 2", "when: {levelAtLeast: 1}, fallback: [{signal: {}}]").await?;
    for call in &echoes {
        until_it_says(call, "\"x-weir-degrade-level\": \"2\"").await?;
    }

    mesh.apply_rule("", "when: {events: [UpstreamError]}, fallback: [{stale: {}}]").await?;
    for (call, kept) in echoes.iter().zip(1..) {
        let count = async || mesh.servers[0].daemon.metric("weir_kept_replies_total", &[]).await;
        until(kept, async || call.send().await.and(count().await)).await?;
    }
    mesh.shop.answer_with(500);
    for call in echoes {
        assert!(call.text().await?.contains(" GET "));
        assert_eq!(call.header("cookie", "a").status().await?, 500);
    }
    mesh.assert_nothing_rejected().await
}

#[tokio::test]
async fn an_open_breaker_reroutes_and_a_spent_token_budget_is_answered() -> Result<()> {
    let mesh = Mesh::start().await?;
    let reroute = |to| format!("when: {{events: [BreakerOpen]}}, fallback: [{{reroute: {{{to}, model: small}}}}]");
    mesh.cluster.apply(&breaker("test", "Service/checkout", "state: ForcedOpen")).await?;
    mesh.apply_rule("", &reroute("service: cart, port: 18080")).await?;
    for call in mesh.to_checkout() {
        until_it_says(&call.header(ECHO, "1").post(r#"{"model":"large"}"#), r#"{"model":"small"}"#).await?;
    }
    // The caller's Sidecar has only one port.
    let hidden = format!("rules: [{{name: a, {}}}]", reroute("service: web, port: 18083"));
    mesh.cluster.apply(&degrade("soft", "Service/checkout", &hidden)).await?;
    let partly = mesh.cluster.condition(("shop", "wdp/soft"), "Programmed", "PartiallyProgrammed").await?;
    assert!(partly["message"].to_string().contains("Sidecar other/caller"), "{partly}");
    let [sidecar, _] = mesh.to_checkout().map(|call| call.post("{}"));
    until(true, async || Ok(sidecar.status().await? == 503 && mesh.stat("no_cluster").await? > 0)).await?;
    let nowhere = format!("rules: [{{name: a, {}}}]", reroute("service: web, port: 1"));
    mesh.cluster.apply(&degrade("soft", "Service/checkout", &nowhere)).await?;
    mesh.cluster.condition(("shop", "wdp/soft"), "Programmed", "PartiallyProgrammed").await?;
    mesh.cluster.kubectl(&["delete", "-n", "shop", "wcb/test"]).await?;

    mesh.apply("Service/checkout", &format!("{{name: a, cost: {{llmTokens: Total, estimate: 1}}, {}}}", allow(1000)))
        .await?;
    mesh.apply_rule("", "when: {events: [RateLimited]}, fallback: [{respond: {status: 402, body: spent}}]").await?;
    for call in mesh.to_checkout() {
        until_it_says(&call.header(PARROT, "9").post(r#"{"usage":{"total_tokens":5000}}"#), "spent").await?;
    }
    mesh.assert_nothing_rejected().await
}
