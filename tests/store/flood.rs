//! Floods on a key that is already refused.

use anyhow::Result;
use weir_tests::rls::Code;
use weir_tests::store::Node;

use crate::ONE_AT_A_TIME;
use crate::fleet::{Fleet, PATIENT, edge, rules};

fn per_user(count: u32) -> String {
    rules(&[("user", &format!("fixedWindow: {{rate: {count}/year}}")), ("site", "tokenBucket: {rate: 1000/day}")])
}

#[tokio::test]
async fn a_flood_hardly_reaches_redis_and_a_refund_or_a_raise_shows_at_once() -> Result<()> {
    let _turn = ONE_AT_A_TIME.lock().await;
    let node = Node::start().await?;
    let (fleet, call) = (Fleet::start(2, &per_user(5), &node.url(), &[PATIENT]).await?, edge(&["user=a", "site=x"]));
    assert_eq!(fleet.passes(&call, 300).await?, 5);

    let writes = async || node.info("cmdstat_setrange:calls=").await;
    let (written, spared) = (writes().await?, fleet.metric("weir_store_spared_total", &[]).await?);
    assert_eq!(fleet.crowd(&call, 4, 4000).await?, 0);
    let spared = fleet.metric("weir_store_spared_total", &[]).await? - spared;
    assert!(spared > 3000, "only {spared} of 4,000 checks were spared");
    assert_eq!(writes().await?, written);

    let mut refund = edge(&["user=a"]);
    refund.descriptors[0].is_negative_hits = true;
    for _ in 0..5 {
        fleet.send(0, &refund).await?;
        assert_eq!(fleet.send(1, &call).await?.overall_code(), Code::Ok);
        assert_eq!(fleet.passes(&call, 200).await?, 0);
    }

    fleet.folder.edit(&fleet.servers[0], &per_user(8)).await?;
    fleet.until_all("weir_reloads_total", 2).await?;
    assert_eq!(fleet.passes(&call, 3).await?, 3);
    assert_eq!(fleet.passes(&call, 20).await?, 0);
    fleet.never_fell_back().await
}

#[tokio::test]
async fn a_full_store_frees_no_key_and_takes_new_ones_again_once_it_has_room() -> Result<()> {
    let _turn = ONE_AT_A_TIME.lock().await;
    let node = Node::start().await?;
    let fleet = Fleet::start(2, &per_user(7), &node.url(), &[PATIENT]).await?;
    assert_eq!(fleet.passes(&edge(&["user=old"]), 3).await?, 3);

    node.tell("CONFIG SET maxmemory 1").await?;
    assert_eq!(fleet.passes(&edge(&["user=old"]), 20).await?, 4);
    assert_eq!(fleet.passes(&edge(&["user=old", "site=new"]), 20).await?, 0);
    assert_eq!(fleet.passes(&edge(&["user=new"]), 20).await?, 6);
    fleet.until_all("weir_store_up", 0).await?;
    fleet.servers[0].daemon.process.wait_for_log("out of memory").await?;

    node.tell("CONFIG SET maxmemory 0").await?;
    assert_eq!(fleet.passes(&edge(&["user=newer"]), 20).await?, 7);
    fleet.until_all("weir_store_up", 1).await
}
