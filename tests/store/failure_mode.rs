//! What checks get while Redis is gone.

use std::time::{Duration, Instant};

use anyhow::Result;
use weir_tests::policy::named;
use weir_tests::process::Signal;
use weir_tests::rls::{Code, call};
use weir_tests::store::{Node, Shards, VALKEY};
use weir_tests::{QUIET, until};

use crate::ONE_AT_A_TIME;
use crate::fleet::{Fleet, PATIENT, edge, report, rules};

const TWELVES: [(&str, &str); 4] = [
    ("token", "tokenBucket: {rate: 12/day}"),
    ("fixed", "fixedWindow: {rate: 12/year}"),
    ("sliding", "slidingWindow: {rate: 12/day}"),
    ("slots", "concurrency: {max: 12, leaseTimeout: 1h}"),
];

fn with_mode(mode: &str) -> String {
    let rule = "{name: a, descriptor: [{key: user}], limits: [{fixedWindow: {rate: 2/year}}]}";
    named(&mode.to_lowercase(), &format!("domain: {mode}, failureMode: {mode}, rules: [{rule}]"))
}

#[tokio::test]
async fn with_redis_gone_each_replica_admits_its_share_or_all_or_nothing() -> Result<()> {
    let _turn = ONE_AT_A_TIME.lock().await;
    let mut node = Node::start().await?;
    let policies = rules(&TWELVES) + &with_mode("Allow") + &with_mode("Deny");
    let fleet = Fleet::start(3, &policies, &node.url(), &[PATIENT]).await?;
    assert_eq!(fleet.passes(&edge(&["fixed=spent"]), 15).await?, 12);

    node.process.kill();
    for (key, _) in TWELVES {
        let call = edge(&[&format!("{key}=a")]);
        for channel in &fleet.channels {
            assert_eq!(weir_tests::rls::passes(channel, &call, 13).await?, 4, "{key}");
        }
    }
    assert_eq!(fleet.passes(&edge(&["fixed=spent"]), 6).await?, 0);
    let mut costly = edge(&["token=b"]);
    costly.hits_addend = 7;
    assert_eq!(fleet.passes(&costly, 9).await?, 3);
    assert_eq!(fleet.passes(&call("Allow", &["user=a"]), 9).await?, 9);
    assert_eq!(fleet.passes(&call("Deny", &["user=a"]), 8).await?, 0);

    fleet.until_all("weir_store_up", 0).await?;
    for (mode, count) in [("Local", 4 * 39 + 15), ("Allow", 9), ("Deny", 8)] {
        assert_eq!(fleet.metric("weir_store_fallbacks_total", &[mode]).await?, count, "{mode}");
    }
    Ok(())
}

#[tokio::test]
async fn it_starts_without_redis_and_joins_the_fleet_later() -> Result<()> {
    let _turn = ONE_AT_A_TIME.lock().await;
    let mut node = Node::start().await?;
    node.process.kill();
    let fleet = Fleet::launch(2, &rules(&TWELVES), &["--redis", &node.url(), "--replicas=4", PATIENT]).await?;
    assert_eq!(fleet.passes(&edge(&["fixed=a"]), 20).await?, 6);
    fleet.servers[0].daemon.process.wait_for_log("Connection refused").await?;

    node.restart().await?;
    fleet.until_all("weir_store_up", 1).await?;
    fleet.until_all("weir_replicas", 2).await?;
    assert_eq!(fleet.passes(&edge(&["fixed=b"]), 40).await?, 12);
    Ok(())
}

#[tokio::test]
async fn once_redis_has_frozen_no_check_waits_for_it_and_what_it_finds_on_waking_is_not_charged() -> Result<()> {
    let _turn = ONE_AT_A_TIME.lock().await;
    let node = Node::start().await?;
    let fleet = Fleet::start(1, &(rules(&TWELVES) + &with_mode("Deny")), &node.url(), &["--redis-timeout=1s"]).await?;
    let (denied, deadline) = (call("Deny", &["user=a"]), Duration::from_millis(500));

    node.process.signal(Signal::STOP)?;
    assert!(!fleet.send_within(0, &denied, deadline).await?);
    assert!(fleet.send_within(0, &edge(&["slots=a"]), deadline).await?);
    let started = Instant::now();
    while started.elapsed() < QUIET {
        assert!(!fleet.send_within(0, &denied, deadline).await?);
    }
    // Had each waited its 300 ms, there would have been seven.
    assert!(fleet.metric("weir_store_fallbacks_total", &["Deny"]).await? > 50);

    node.process.signal(Signal::CONT)?;
    fleet.until_all("weir_store_up", 1).await?;
    assert_eq!(fleet.passes(&denied, 5).await?, 2);
    Ok(())
}

#[tokio::test]
async fn what_the_shares_admitted_or_were_charged_late_is_added_to_redis_afterwards() -> Result<()> {
    let _turn = ONE_AT_A_TIME.lock().await;
    let node = Node::start().await?;
    let policies = rules(&[&TWELVES[..3], &[("brief", "tokenBucket: {rate: 2/100ms}")]].concat());
    let fleet = Fleet::start(2, &policies, &node.url(), &["--redis-timeout=1s"]).await?;
    let calls = ["token=a", "fixed=a", "sliding=a"].map(|it| edge(&[it]));
    let (mut late, brief) = (edge(&["fixed=late weir.dev/spent=1"]), edge(&["brief=a"]));
    late.hits_addend = 10;
    for call in &calls {
        assert_eq!(fleet.passes(call, 2).await?, 2);
    }

    node.process.signal(Signal::STOP)?;
    fleet.until_all("weir_store_up", 0).await?;
    for call in &calls {
        assert_eq!(fleet.passes(call, 5).await?, 5);
    }
    fleet.send(0, &late).await?;
    node.process.signal(Signal::CONT)?;
    while fleet.metric("weir_store_up", &[]).await? < 2 {
        fleet.passes(&brief, 2).await?;
    }
    tokio::time::sleep(QUIET / 2).await;
    for call in &calls {
        assert_eq!(fleet.passes(call, 12).await?, 5);
    }
    assert_eq!(fleet.passes(&edge(&["fixed=late"]), 12).await?, 2);
    assert_eq!(fleet.passes(&brief, 2).await?, 2);
    Ok(())
}

/// Spends 2 of 12, then 3 between the two commands to `nodes`, and returns how many more pass.
async fn left_after(url: &str, nodes: &[Node], [harm, cure]: [&str; 2]) -> Result<usize> {
    let (fleet, call) = (Fleet::start(1, &rules(&TWELVES), url, &[PATIENT]).await?, edge(&["fixed=a"]));
    assert_eq!(fleet.passes(&call, 2).await?, 2);
    for node in nodes {
        node.tell(harm).await?;
    }
    assert_eq!(fleet.passes(&call, 3).await?, 3);
    assert_eq!(fleet.metric("weir_store_fallbacks_total", &[]).await?, 3);
    fleet.until_all("weir_store_up", 0).await?;
    for node in nodes {
        node.tell(cure).await?;
    }
    fleet.until_all("weir_store_up", 1).await?;
    tokio::time::sleep(QUIET / 2).await;
    fleet.passes(&call, 12).await
}

#[tokio::test]
async fn a_check_that_a_read_only_redis_turns_away_is_added_to_it_afterwards() -> Result<()> {
    let _turn = ONE_AT_A_TIME.lock().await;
    let (node, mut primary) = (Node::start().await?, Node::start().await?);
    primary.process.kill();
    let demote = format!("REPLICAOF 127.0.0.1 {}", primary.address.port());
    assert_eq!(left_after(&node.url(), &[node], [&demote, "REPLICAOF NO ONE"]).await?, 7);
    Ok(())
}

#[tokio::test]
async fn a_check_that_a_cluster_turns_away_while_it_is_down_is_added_to_it_afterwards() -> Result<()> {
    let _turn = ONE_AT_A_TIME.lock().await;
    let shards = Shards::start(VALKEY, 0).await?;
    // The first shard has this slot, and none of Weir's keys is in it.
    let restore = format!("CLUSTER SETSLOT 1 NODE {}", shards.0[0].ask::<String>("CLUSTER MYID").await?);
    assert_eq!(left_after(&shards.url(), &shards.0, ["CLUSTER DELSLOTS 1", &restore]).await?, 7);
    Ok(())
}

#[tokio::test]
async fn a_refused_check_that_redis_answers_too_late_spends_nothing() -> Result<()> {
    let _turn = ONE_AT_A_TIME.lock().await;
    let node = Node::start().await?;
    let (fleet, denied) =
        (Fleet::start(1, &with_mode("Deny"), &node.url(), &[PATIENT]).await?, call("Deny", &["user=a"]));
    node.process.signal(Signal::STOP)?;
    assert!(!fleet.send_within(0, &denied, Duration::from_millis(500)).await?);
    node.process.signal(Signal::CONT)?;
    until(2, async || fleet.metric("weir_store_calls_total", &[]).await).await?;
    assert_eq!(fleet.passes(&denied, 5).await?, 2);
    Ok(())
}

#[tokio::test]
async fn a_slot_that_is_reported_during_an_outage_is_free_afterwards() -> Result<()> {
    let _turn = ONE_AT_A_TIME.lock().await;
    let node = Node::start().await?;
    let policies = rules(&[("slots", "concurrency: {max: 1, leaseTimeout: 1h}")]);
    let (fleet, call) = (Fleet::start(1, &policies, &node.url(), &["--redis-timeout=1s"]).await?, edge(&["slots=a"]));
    let held = fleet.send(0, &call).await?;

    node.process.signal(Signal::STOP)?;
    fleet.until_all("weir_store_up", 0).await?;
    fleet.send(0, &report(&held)).await?;
    node.process.signal(Signal::CONT)?;
    fleet.until_all("weir_store_up", 1).await?;
    until(1, async || fleet.passes(&call, 1).await).await
}

#[tokio::test]
async fn a_rolling_restart_under_load_fails_no_call_and_loses_no_count() -> Result<()> {
    let _turn = ONE_AT_A_TIME.lock().await;
    let node = Node::start().await?;
    let policies = rules(&[("site", "fixedWindow: {rate: 1000000/year}")]);
    let (fleet, call) = (Fleet::start(2, &policies, &node.url(), &[PATIENT]).await?, edge(&["site=a"]));
    let (old, mut passed) = (&fleet.servers[0].daemon, 0);
    old.process.signal(Signal::TERM)?;
    let started = Instant::now();
    while started.elapsed() < QUIET / 2 {
        passed += fleet.crowd(&call, 16, 64).await?;
    }
    assert_eq!(old.get("/readyz").status().await?, 503);
    until(true, async || Ok(old.get("/healthz").status().await.is_err())).await?;
    assert_eq!(fleet.send(1, &call).await?.statuses[0].limit_remaining as usize, 999_999 - passed);
    Ok(())
}

#[tokio::test]
async fn reports_that_reach_other_replicas_do_not_leave_a_share_full() -> Result<()> {
    let _turn = ONE_AT_A_TIME.lock().await;
    let mut node = Node::start().await?;
    let (fleet, call) = (Fleet::start(2, &rules(&TWELVES), &node.url(), &[PATIENT]).await?, edge(&["slots=a"]));
    node.process.kill();
    // One request at a time, and each report goes to the replica that did not see the check.
    for turn in 0..100 {
        let reply = fleet.send(turn, &call).await?;
        assert_eq!(reply.overall_code(), Code::Ok, "{turn}");
        fleet.send(turn + 1, &report(&reply)).await?;
    }
    Ok(())
}
