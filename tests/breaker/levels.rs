//! What raises a level, and the way back.

use anyhow::Result;
use weir_tests::client::Call;
use weir_tests::shop::{DELAY, STATUS};

use crate::fallbacks::one_rule;
use crate::rig::Rig;

const SHED: &str = "when: {levelAtLeast: 1}, fallback: [{respond: {}}]";

#[tokio::test]
async fn each_signal_of_another_service_raises_every_replicas_level_and_calm_steps_it_down() -> Result<()> {
    type Shape = fn(Call) -> Call;
    let signals: [(&str, Shape); 3] = [
        ("requestRateAbove: 15/s", |call| call),
        ("p99LatencyAbove: 300ms", |call| call.header(DELAY, "400")),
        ("errorPercentAbove: 30", |call| call.header(STATUS, "500")),
    ];
    for (signal, shape) in signals {
        let escalate = format!("escalate: [{{level: 2, watch: {{kind: Service, name: checkout}}, {signal}}}]");
        let rig = Rig::start(&one_rule(&format!("{escalate}, recoverAfter: 1s"), SHED)).await?;
        rig.crowd(20, |call| call.host("checkout")).await?;
        rig.crowd(40, shape).await?;
        tokio::time::sleep(weir_tests::QUIET / 3).await;
        assert_eq!(rig.call(0, "/").status().await?, 200, "{signal}");

        assert_eq!(rig.crowd(40, |call| shape(call.host("checkout"))).await?, 40);
        assert_eq!(rig.until_level("soft", 2).await?, format!("{} on Service/checkout", signal.replace(':', "")));
        assert_eq!(rig.crowd(2, |call| call).await?, 0);
        assert_eq!(rig.metric("weir_degrade_level", &["Service/checkout"]).await?, 4);
        if signal.starts_with("request") {
            rig.until_level("soft", 1).await?;
            rig.until_level("soft", 0).await?;
            assert_eq!(rig.crowd(2, |call| call).await?, 2);
        }
    }
    Ok(())
}

#[tokio::test]
async fn requests_that_are_shed_still_hold_the_level_up_and_a_new_replica_has_it() -> Result<()> {
    let mut rig =
        Rig::start(&one_rule("escalate: [{level: 1, requestRateAbove: 5/s}], recoverAfter: 1s", SHED)).await?;
    rig.crowd(20, |call| call).await?;
    rig.until_level("soft", 1).await?;
    for _ in 0..40 {
        assert_eq!(rig.crowd(4, |call| call).await?, 0);
        tokio::time::sleep(weir_tests::QUIET / 10).await;
    }
    rig.edit(&one_rule("escalate: [{level: 1, requestRateAbove: 9999/s}], recoverAfter: 1h", SHED)).await?;
    rig.servers = vec![rig.replica().await?];
    rig.until_level("soft", 1).await.map(drop)
}

#[tokio::test]
async fn an_open_breaker_raises_the_level_and_a_manual_one_ends_at_its_time() -> Result<()> {
    let policies = |state: &str, until: &str| {
        let fields = format!("level: 1, until: '{until}', escalate: [{{level: 3, breakerOpen: bank}}]");
        one_rule(&fields, SHED) + &weir_tests::policy::breaker("bank", "Service/catalog", state)
    };
    let rig = Rig::start(&policies("state: Auto", "2999-01-01T00:00:00Z")).await?;
    assert_eq!(rig.until_level("soft", 1).await?, "manual");
    rig.edit(&policies("state: ForcedOpen, mode: Shadow", "2001-01-01T00:00:00+02:00")).await?;
    rig.until_level("soft", 0).await?;
    rig.edit(&policies("state: ForcedOpen", "2001-01-01T00:00:00Z")).await?;
    assert_eq!(rig.until_level("soft", 3).await?, "breakerOpen bank");
    Ok(())
}
