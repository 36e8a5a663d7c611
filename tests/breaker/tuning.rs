//! The settings that each proxy enforces by itself, in plain Envoy.

use anyhow::Result;
use futures::future::try_join_all;
use weir_tests::client::Call;
use weir_tests::policy::breaker;
use weir_tests::shop::{DELAY, STATUS};
use weir_tests::until;

use crate::rig::{Rig, on_payments};

#[tokio::test]
async fn a_timeout_holds_without_weir_and_one_with_a_match_is_only_for_what_matches() -> Result<()> {
    let narrow = breaker("catalog", "Service/catalog", "timeout: 200ms, match: [{path: {exact: /search}}]");
    let mut rig = Rig::start(&(on_payments("timeout: 200ms") + &narrow)).await?;
    for turn in 0..2 {
        for (path, status) in [("/search", 504), ("/export", 200)] {
            assert_eq!(rig.call(turn, path).host("catalog").header(DELAY, "500").status().await?, status);
        }
    }
    rig.servers.clear();
    for turn in 0..2 {
        assert_eq!(rig.call(turn, "/").header(DELAY, "500").status().await?, 504);
        assert_eq!(rig.call(turn, "/").status().await?, 200);
    }
    Ok(())
}

#[tokio::test]
async fn a_full_pool_refuses_without_moving_the_breaker() -> Result<()> {
    let one_waits = breaker("catalog", "Service/catalog", "connectionPool: {maxConnections: 1, maxPendingRequests: 1}");
    let rig =
        Rig::start(&(on_payments("trip: {errorCount: 1}, connectionPool: {maxRequests: 2}") + &one_waits)).await?;
    for (turn, host) in [(0, "payments"), (1, "payments"), (0, "catalog"), (1, "catalog")] {
        let call = rig.call(turn, "/").host(host).header(DELAY, "400");
        call.status().await?;
        let statuses = try_join_all([&call; 5].map(Call::status)).await?;
        assert_eq!(statuses.iter().filter(|&&status| status == 200).count(), 2, "{host}: {statuses:?}");
    }
    assert_eq!((rig.trips().await?, rig.counted("neutral").await?), (0, 12));
    Ok(())
}

#[tokio::test]
async fn an_endpoint_that_keeps_failing_is_ejected_for_a_time_and_having_none_is_an_error() -> Result<()> {
    let outliers = "outlierDetection: {consecutiveErrors: 2, ejectFor: 2s, maxEjectedPercent: 100}";
    let half = breaker("catalog", "Service/catalog", "outlierDetection: {consecutiveErrors: 2}");
    let rig = Rig::start(&(on_payments(outliers) + &half)).await?;
    rig.fail(4).await?;
    let hits = rig.shop.hits();
    rig.send(2, "error", |call| call).await?;
    assert_eq!(rig.shop.hits(), hits);
    for turn in 0..2 {
        until(200, async || {
            tokio::time::sleep(weir_tests::QUIET / 2).await;
            rig.call(turn, "/").status().await
        })
        .await?;
        // Its only endpoint is more than half of them.
        for _ in 0..4 {
            assert_eq!(rig.call(turn, "/").host("catalog").header(STATUS, "500").status().await?, 500);
        }
    }
    Ok(())
}
