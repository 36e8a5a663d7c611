//! Closed, open and half-open.

use anyhow::Result;
use futures::future::try_join_all;
use weir_tests::client::Call;
use weir_tests::policy::{allow, breaker, on};
use weir_tests::shop::{DELAY, HOLD, STATUS, STREAM};
use weir_tests::{QUIET, until};

use crate::rig::{Rig, on_payments};

/// Trips it with `bad` calls, and then lets it heal.
async fn cycle(protocol: fn(Call) -> Call, bad: (&str, &str), result: &str, cause: &str) -> Result<()> {
    let trip = "trip: {errorPercent: 50, slowCalls: {longerThan: 250ms, percent: 50}}";
    let rig = Rig::start(&on_payments(&format!("minimumCalls: 8, window: 1m, {trip}, open: {{duration: 3s}}"))).await?;
    let bad = |call| protocol(call).header(bad.0, bad.1);
    rig.send(4, "success", protocol).await?;
    rig.send(3, result, bad).await?;
    assert_eq!(rig.trips().await?, 0);
    rig.send(1, result, bad).await?;
    rig.until("open").await?;
    assert_eq!(rig.last_cause().await?, cause);

    let hits = rig.shop.hits();
    for turn in 0..2 {
        let reply = rig.call(turn, "/").send().await?;
        assert_eq!((reply.status, reply.header("grpc-status")), (503, ""));
        assert!((1..=3).contains(&reply.header("retry-after").parse::<u8>()?) && reply.body.contains("unavailable"));
        assert_eq!(rig.call(turn, "/").grpc().send().await?.header("grpc-status"), "14");
    }
    assert_eq!((rig.crowd(20, protocol).await?, rig.shop.hits()), (0, hits));

    // The probes' answers begin at once, and end only when all the others have been refused.
    rig.until("half_open").await?;
    let refused = async || rig.metric("weir_checks_total", &["refused"]).await;
    let before = refused().await?;
    let release = async {
        until((before + 197, hits + 3), async || Ok((refused().await?, rig.shop.hits()))).await?;
        rig.shop.release();
        Ok(())
    };
    let (passed, ()) = tokio::try_join!(rig.crowd(200, |call| protocol(call).header(STREAM, "1")), release)?;
    assert_eq!(passed, 3);
    rig.until("closed").await?;
    assert_eq!((rig.crowd(20, protocol).await?, rig.trips().await?), (20, 1));
    Ok(())
}

#[tokio::test]
async fn http_errors_over_both_proxies_trip_it_once_and_200_callers_yield_3_probes() -> Result<()> {
    cycle(|call| call, (STATUS, "502"), "error", "ErrorPercent").await
}

#[tokio::test]
async fn grpc_errors_in_trailers_do_the_same() -> Result<()> {
    cycle(Call::grpc, (STATUS, "13"), "error", "ErrorPercent").await
}

#[tokio::test]
async fn slow_http_calls_do_the_same() -> Result<()> {
    cycle(|call| call, (DELAY, "300"), "slow", "SlowCalls").await
}

#[tokio::test]
async fn slow_grpc_calls_do_the_same() -> Result<()> {
    cycle(Call::grpc, (DELAY, "300"), "slow", "SlowCalls").await
}

#[tokio::test]
async fn errors_in_a_row_or_in_the_window_trip_it_and_one_failing_caller_in_ten_does_not() -> Result<()> {
    let rig = Rig::start(&on_payments("minimumCalls: 10, window: 1m, trip: {errorPercent: 50, consecutiveErrors: 3}"))
        .await?;
    for _ in 0..3 {
        rig.succeed(9).await?;
        rig.fail(1).await?;
    }
    rig.fail(1).await?;
    assert_eq!(rig.trips().await?, 0);
    rig.fail(1).await?;
    rig.until("open").await?;
    assert_eq!(rig.last_cause().await?, "ConsecutiveErrors");

    rig.edit(&on_payments("state: ForcedClosed")).await?;
    rig.until("closed").await?;
    rig.edit(&on_payments("window: 2s, trip: {errorCount: 3}")).await?;
    rig.fail(2).await?;
    tokio::time::sleep(QUIET).await;
    rig.fail(2).await?;
    assert_eq!(rig.trips().await?, 1);
    rig.fail(1).await?;
    until("ErrorCount", async || rig.last_cause().await).await
}

#[tokio::test]
async fn a_failed_or_lost_probe_doubles_the_open_time_up_to_its_most() -> Result<()> {
    let times = "open: {duration: 1s, maxDuration: 3s}, halfOpen: {probes: 2, timeout: 500ms}";
    let rig = Rig::start(&on_payments(&format!("trip: {{consecutiveErrors: 1}}, {times}"))).await?;
    let reopens_for = async |seconds: &str, cause: &str| {
        rig.until("open").await?;
        assert_eq!(rig.call(0, "/").send().await?.header("retry-after"), seconds);
        assert_eq!(rig.last_cause().await?, cause);
        rig.until("half_open").await
    };
    rig.fail(1).await?;
    reopens_for("1", "ConsecutiveErrors").await?;
    rig.succeed(1).await?;
    rig.fail(1).await?;
    reopens_for("2", "ProbeFailed").await?;

    let lost = rig.call(0, "/").header(HOLD, "1").header(STATUS, "500");
    let recover = async {
        reopens_for("3", "ProbeTimedOut").await?;
        rig.succeed(2).await?;
        rig.until("closed").await?;
        rig.shop.release();
        Ok(())
    };
    assert_eq!(tokio::try_join!(lost.status(), recover)?.0, 500);
    assert_eq!(rig.trips().await?, 3);
    Ok(())
}

#[tokio::test]
async fn a_probe_that_a_limit_or_another_breaker_refuses_gives_its_place_back() -> Result<()> {
    let main = on_payments("trip: {consecutiveErrors: 1}, open: {duration: 500ms}, halfOpen: {probes: 1, timeout: 1h}");
    let other = breaker("other", "Service/payments", "state: ForcedOpen, match: [{path: {exact: /shut}}]");
    let rule = format!("{{name: a, match: [{{path: {{exact: /full}}}}], response: {{status: 503}}, {}}}", allow(1));
    let rig = Rig::start(&(main + &other + &on("payments", &rule))).await?;
    assert_eq!(rig.call(0, "/full").status().await?, 200);
    for path in ["/full", "/shut"] {
        assert_eq!(rig.call(0, path).status().await?, 503);
    }
    assert_eq!(rig.trips().await?, 0);

    rig.fail(1).await?;
    rig.until("half_open").await?;
    for (turn, (path, by)) in [("/full", "limit"), ("/shut", "breaker"), ("/full", "limit")].into_iter().enumerate() {
        until(by, async || Ok(rig.call(turn, path).send().await?.header("x-weir-refusal").to_owned())).await?;
    }
    until(200, async || rig.call(1, "/").status().await).await?;
    rig.until("closed").await
}

#[tokio::test]
async fn an_open_breaker_spends_no_limit_and_a_ramp_lets_a_growing_share_back() -> Result<()> {
    let policy = on_payments("trip: {consecutiveErrors: 1}, open: {duration: 1s}, halfOpen: {probes: 1}, rampUp: 4s");
    let rig = Rig::start(&(policy + &on("payments", &format!("{{name: a, {}}}", allow(1000))))).await?;
    rig.fail(1).await?;
    rig.until("open").await?;
    assert_eq!(rig.crowd(20, |call| call).await?, 0);
    rig.until("half_open").await?;
    assert_eq!(rig.call(0, "/").send().await?.header("x-ratelimit-remaining"), "998");
    rig.until("closed").await?;

    let mut shares = Vec::new();
    for _ in 0..3 {
        shares.push(rig.crowd(40, |call| call).await?);
        tokio::time::sleep(QUIET).await;
    }
    assert!((2..16).contains(&shares[0]) && (20..40).contains(&shares[1]) && shares[2] == 40, "{shares:?}");
    Ok(())
}

#[tokio::test]
async fn forced_states_hold_on_every_replica_whatever_the_results() -> Result<()> {
    let rig = Rig::start(&on_payments("state: ForcedClosed, trip: {consecutiveErrors: 1}")).await?;
    rig.fail(4).await?;
    rig.edit(&on_payments("state: ForcedOpen, open: {duration: 7s}")).await?;
    assert_eq!(rig.crowd(10, |call| call).await?, 0);
    assert_eq!(rig.call(0, "/").send().await?.header("retry-after"), "7");
    rig.until("open").await?;
    rig.edit(&on_payments("state: Auto")).await?;
    rig.succeed(4).await
}

#[tokio::test]
async fn in_shadow_it_trips_and_heals_and_changes_no_traffic() -> Result<()> {
    let fields = "mode: Shadow, trip: {consecutiveErrors: 2}, open: {duration: 2s}, timeout: 50ms";
    let rig = Rig::start(&on_payments(&format!("{fields}, connectionPool: {{maxRequests: 1}}"))).await?;
    rig.fail(2).await?;
    rig.until("open").await?;
    let slow = [0, 1, 2, 3].map(|turn| rig.call(turn, "/").header(DELAY, "150"));
    assert_eq!(try_join_all(slow.iter().map(Call::status)).await?, [200; 4]);
    assert_eq!(rig.metric("weir_rule_decisions_total", &["(breaker)", "shadow_refused"]).await?, 4);
    rig.until("half_open").await?;
    rig.succeed(3).await?;
    rig.until("closed").await
}

#[tokio::test]
async fn match_and_except_give_one_endpoint_its_own_breaker() -> Result<()> {
    let scope = "match: [{path: {prefix: /charge}}], except: [{methods: [HEAD]}]";
    let rig = Rig::start(&on_payments(&format!("{scope}, trip: {{consecutiveErrors: 2}}"))).await?;
    for path in ["/refund", "/refund", "/charge/1"] {
        assert_eq!(rig.call(0, path).header(STATUS, "500").status().await?, 500);
    }
    assert_eq!(rig.trips().await?, 0);
    rig.call(1, "//charge").header(STATUS, "500").send().await?;
    rig.until("open").await?;
    let calls = [
        rig.call(0, "/charge"),
        rig.call(0, "/refund"),
        rig.call(1, "/charge").method("HEAD"),
        rig.call(1, "/charge").host("catalog"),
    ];
    assert_eq!(try_join_all(calls.iter().map(Call::status)).await?, [503, 200, 200, 200]);
    Ok(())
}
