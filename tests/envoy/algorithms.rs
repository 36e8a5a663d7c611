//! The five limits, and several at once.

use std::time::{Duration, Instant};

use anyhow::Result;
use futures::future::try_join_all;
use tokio::task::JoinHandle;
use weir_tests::client::Call;
use weir_tests::policy::{allow, named, on};
use weir_tests::shop::HOLD;
use weir_tests::until;

use crate::stack::{Stack, each};

#[tokio::test]
async fn the_upstream_sees_exactly_the_limit_however_many_post_at_once() -> Result<()> {
    for limit in
        ["tokenBucket: {rate: 1/day, burst: 20}", "fixedWindow: {rate: 20/year}", "slidingWindow: {rate: 20/h}"]
    {
        each(&on("checkout", &format!("{{name: all, limits: [{{{limit}}}]}}")), async |stack| {
            let order = stack.get("/orders").post(vec![b'x'; 100_000]).http2();
            let passed = try_join_all((0..32).map(|_| order.passes(2))).await?;
            assert_eq!((passed.iter().sum::<usize>(), stack.shop.hits()), (20, 20), "{limit}");
            Ok(())
        })
        .await?;
    }
    Ok(())
}

#[tokio::test]
async fn one_callers_refusals_do_not_drain_the_limit_that_all_share() -> Result<()> {
    let rules = format!("{{name: user, key: [{{header: user}}], {}}}, {{name: site, {}}}", allow(5), allow(10));
    each(&on("checkout", &rules), async |stack| {
        assert_eq!(stack.get("/").header("user", "a").passes(100).await?, 5);
        assert_eq!(stack.get("/").header("user", "b").passes(10).await?, 5);
        assert_eq!(stack.get("/").header("user", "c").passes(1).await?, 0);
        Ok(())
    })
    .await
}

#[tokio::test]
async fn refusals_by_one_policy_spend_nothing_of_anothers() -> Result<()> {
    let group = format!("targetRefs: [{{kind: Gateway, name: edge}}], rules: [{{name: all, {}}}]", allow(10));
    let policies = named("group", &group) + &on("checkout", &format!("{{name: all, {}}}", allow(3)));
    each(&policies, async |stack| {
        assert_eq!(stack.get("/").host("checkout").passes(5).await?, 3);
        assert_eq!(stack.get("/").host("catalog").passes(10).await?, 7);
        Ok(())
    })
    .await
}

#[tokio::test]
async fn a_caller_who_waits_retry_after_gets_in() -> Result<()> {
    let limits = ["tokenBucket: {rate: 2/3s}", "slidingWindow: {rate: 2/1500ms}", "fixedWindow: {rate: 2/2s}"];
    let rules = limits.iter().enumerate().map(|(index, limit)| {
        format!("{{name: r{index}, match: [{{path: {{exact: /{index}}}}}], limits: [{{{limit}}}]}}")
    });
    each(&on("checkout", &rules.collect::<Vec<_>>().join(", ")), async |stack| {
        let wait_and_return = async |index| {
            let call = stack.get(&format!("/{index}"));
            let mut reply = call.send().await?;
            while reply.status == 200 {
                reply = call.send().await?;
            }
            tokio::time::sleep(Duration::from_secs(reply.header("retry-after").parse()?)).await;
            call.status().await
        };
        assert_eq!(try_join_all((0..3).map(wait_and_return)).await?, [200; 3]);
        Ok(())
    })
    .await
}

#[tokio::test]
async fn a_leaky_bucket_spaces_a_burst_and_refuses_what_would_wait_too_long() -> Result<()> {
    each(&on("checkout", "{name: pace, limits: [{leakyBucket: {rate: 1/s, maxWait: 2s}}]}"), async |stack| {
        let started = Instant::now();
        let timed = async || anyhow::Ok((stack.get("/").status().await?, started.elapsed()));
        let mut replies = try_join_all((0..6).map(|_| timed())).await?;
        replies.sort_unstable();
        assert_eq!(replies.iter().map(|reply| reply.0).collect::<Vec<_>>(), [200, 200, 200, 429, 429, 429]);
        for (turn, (_, after)) in (0..3).zip(replies) {
            assert!(after >= Duration::from_secs(turn), "request {turn} passed after {after:?}");
        }
        Ok(())
    })
    .await
}

/// Starts a request that the shop holds, and waits until it is there.
async fn hold(stack: &Stack, call: Call) -> Result<JoinHandle<Result<u16>>> {
    let before = stack.shop.hits();
    let request = tokio::spawn(async move { call.header(HOLD, "1").status().await });
    until(before + 1, async || Ok(stack.shop.hits())).await?;
    Ok(request)
}

#[tokio::test]
async fn a_concurrency_slot_is_freed_when_its_request_ends_or_its_client_leaves() -> Result<()> {
    each(&on("checkout", "{name: slots, limits: [{concurrency: {max: 2, leaseTimeout: 1h}}]}"), async |stack| {
        let reports = async || stack.metric("weir_reports_total", &[]).await;
        let (first, second) = (hold(stack, stack.get("/")).await?, hold(stack, stack.get("/")).await?);
        assert_eq!(stack.get("/").status().await?, 429);

        first.abort();
        until(1, reports).await?;
        let third = hold(stack, stack.get("/")).await?;
        assert_eq!(stack.get("/").status().await?, 429);

        stack.shop.release();
        assert_eq!((second.await??, third.await??), (200, 200));
        until(3, reports).await?;
        assert_eq!(stack.get("/").send().await?.header("x-ratelimit-remaining"), "1");
        Ok(())
    })
    .await
}

#[tokio::test]
async fn a_slot_that_is_never_reported_expires() -> Result<()> {
    each(&on("checkout", "{name: slots, limits: [{concurrency: {max: 1, leaseTimeout: 2s}}]}"), async |stack| {
        let _stuck = hold(stack, stack.get("/")).await?;
        let refusal = stack.get("/").send().await?;
        assert_eq!(refusal.status, 429);
        tokio::time::sleep(Duration::from_secs(refusal.header("retry-after").parse()?)).await;
        assert_eq!(stack.get("/").status().await?, 200);
        Ok(())
    })
    .await
}

#[tokio::test]
async fn a_client_that_leaves_the_queue_gives_back_its_slot() -> Result<()> {
    let limits = "[{leakyBucket: {rate: 1/20s, maxWait: 60s}}, {concurrency: {max: 1, leaseTimeout: 1h}}]";
    each(&on("checkout", &format!("{{name: both, limits: {limits}}}")), async |stack| {
        let held = async || stack.metric("weir_held_checks", &[]).await;
        assert_eq!(stack.get("/").status().await?, 200);
        until(1, async || stack.metric("weir_reports_total", &[]).await).await?;
        for _ in 0..2 {
            let call = stack.get("/");
            let queued = tokio::spawn(async move { call.status().await });
            until(1, held).await?;
            queued.abort();
            until(0, held).await?;
        }
        assert_eq!(stack.metric("weir_checks_total", &["refused"]).await?, 0);
        Ok(())
    })
    .await
}

#[tokio::test]
async fn a_request_spends_its_fixed_cost_or_the_one_in_its_header() -> Result<()> {
    let policies = on("checkout", &format!("{{name: rows, cost: {{header: x-rows}}, {}}}", allow(1000)))
        + &on("catalog", &format!("{{name: flat, cost: {{fixed: 4}}, {}}}", allow(10)));
    each(&policies, async |stack| {
        assert_eq!(stack.get("/").host("catalog").passes(5).await?, 2);
        let left = async |call: Call| anyhow::Ok(call.send().await?.header("x-ratelimit-remaining").to_owned());
        let costing = |rows: &str| stack.get("/").header("x-rows", rows);
        assert_eq!(left(costing("500")).await?, "500");
        assert_eq!(left(costing("1").header("x-rows", "100")).await?, "400");
        for (free, remaining) in [("0", "399"), ("-5", "398"), ("many", "397"), ("", "396")] {
            assert_eq!(left(costing(free)).await?, remaining, "{free:?}");
        }
        assert_eq!(stack.metric("weir_evaluation_errors_total", &["unreadable_cost"]).await?, 3);

        let (over, never) = (costing("397").send().await?, costing("99999999999999999999999").send().await?);
        assert_eq!((over.status, never.status, never.header("retry-after")), (429, 429, ""));
        assert_eq!(left(costing("396")).await?, "0");
        Ok(())
    })
    .await
}

#[tokio::test]
async fn shadow_mode_counts_what_it_would_refuse_and_changes_no_traffic() -> Result<()> {
    let rules = format!(
        "{{name: trial, mode: Shadow, {}}}, {{name: pace, mode: Shadow, limits: [{{leakyBucket: {{rate: 1/day}}}}]}}",
        allow(2)
    );
    each(&on("checkout", &rules), async |stack| {
        assert_eq!(stack.get("/").passes(4).await?, 4);
        assert_eq!(stack.get("/").send().await?.header("x-ratelimit-limit"), "");
        assert_eq!(stack.metric("weir_rule_decisions_total", &["trial", "shadow_refused"]).await?, 3);
        assert_eq!(stack.metric("weir_rule_decisions_total", &["\"pace", "shadow_refused"]).await?, 4);
        Ok(())
    })
    .await
}
