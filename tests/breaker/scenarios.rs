//! The files in `docs/scenarios`.

use anyhow::Result;
use weir_tests::shop::{ECHO, PARROT};
use weir_tests::{checkout, until};

use crate::rig::Rig;

async fn scenario(name: &str) -> Result<Rig> {
    Rig::start(&std::fs::read_to_string(checkout(&format!("docs/scenarios/{name}.yaml")))?).await
}

#[tokio::test]
async fn a_rush_on_checkout_sheds_recommendations() -> Result<()> {
    let rig = scenario("flash-sale").await?;
    let suggest = |path| rig.call(0, path).host("recommendations");
    let before = suggest("/seen").text().await?;
    rig.crowd(200, |call| call.host("checkout")).await?;
    rig.until_level("sale-day", 1).await?;
    let hits = rig.shop.hits();
    assert_eq!([suggest("/seen").text().await?, suggest("/new").text().await?], [&before, r#"{"items": []}"#]);
    assert_eq!(rig.shop.hits(), hits);
    until(200, async || rig.call(1, "/").host("checkout").status().await).await
}

#[tokio::test]
async fn the_free_plan_runs_out_and_is_told_where_to_upgrade() -> Result<()> {
    let rig = scenario("open-api").await?;
    let call = rig.call(0, "/").host("catalog").header("x-api-key", "a");
    assert_eq!(call.passes(8).await?, 5);
    assert!(call.send().await?.body.contains("/pricing"));
    assert_eq!(call.header("x-plan", "pro").passes(20).await?, 20);
    Ok(())
}

#[tokio::test]
async fn a_failing_provider_serves_lookups_and_never_makes_up_a_charge() -> Result<()> {
    let rig = scenario("payment-provider").await?;
    let (lookup, charge) = (rig.call(0, "/methods").header(ECHO, "1"), rig.call(1, "/charge").post("{}"));
    let good = lookup.text().await?;
    until(1, async || rig.metric("weir_kept_replies_total", &[]).await).await?;
    rig.shop.answer_with(500);
    assert_eq!(charge.status().await?, 500);
    until("breaker", async || Ok(charge.send().await?.header("x-weir-refusal").to_owned())).await?;
    rig.until("open").await?;
    assert_eq!(lookup.text().await?, good);
    Ok(())
}

#[tokio::test]
async fn the_llm_gateway_keeps_its_budget_and_falls_back_to_a_smaller_model_a_cached_answer_and_busy() -> Result<()> {
    let rig = scenario("llm-gateway").await?;
    let call = |path, key| rig.call(0, path).host("llm").header("authorization", key);
    let models = call("/v1/models", "a").header(ECHO, "1");
    let listed = models.text().await?;
    rig.shop.answer_with(529);
    let chat = call("/v1/chat", "a").header(ECHO, "1").post(r#"{"model":"large"}"#);
    assert_eq!(chat.send().await?.body, r#"{"error": "busy"}"#);
    until(2, async || chat.send().await.and(rig.metric("weir_breaker_state", &["\"open\""]).await)).await?;
    rig.shop.answer_with(0);
    assert!(chat.text().await?.ends_with(r#"{"model":"small"}"#));
    assert_eq!(models.text().await?, listed);
    assert_eq!(call("/v1/files", "a").send().await?.body, r#"{"error": "busy"}"#);

    // The smaller model spends from the same budget.
    call("/v1/chat", "b").header(PARROT, "99").post(r#"{"usage":{"total_tokens":200000}}"#).text().await?;
    until(429, async || call("/v1/chat", "b").post("{}").header("x-shop-status", "400").status().await).await
}
