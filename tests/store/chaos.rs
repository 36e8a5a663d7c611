//! Harm to Redis, under load.

use std::cell::Cell;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use weir_tests::process::Signal;
use weir_tests::store::{MASTER, Node, PROGRAMS, Sentinels, Shards, VALKEY};
use weir_tests::{QUIET, eventually, until};

use crate::ONE_AT_A_TIME;
use crate::fleet::{Fleet, PATIENT, edge, report, rules};

/// A call that outlives this fails, and so does the test.
const DEADLINE: Duration = Duration::from_millis(800);
const RECOVERY: Duration = Duration::from_secs(5);

async fn start(url: &str, flags: &[&str]) -> Result<Fleet> {
    let limits = [
        ("token", "tokenBucket: {rate: 5/s}"),
        ("sliding", "slidingWindow: {rate: 20/min}"),
        ("slots", "concurrency: {max: 5, leaseTimeout: 10s}"),
        ("seven", "fixedWindow: {rate: 7/year}}, {tokenBucket: {rate: 9/day}"),
    ];
    Fleet::start(2, &rules(&limits), url, flags).await
}

/// Runs `harm` while callers keep every replica busy. No call may fail, and no replica may turn unready.
async fn under_load(fleet: &Fleet, harm: impl Future<Output = Result<()>>) -> Result<()> {
    let is_over = Cell::new(false);
    let caller = async |first: usize| {
        for turn in (first * 1000..).take_while(|_| !is_over.get()) {
            let descriptors =
                [("token", 50), ("sliding", 997), ("slots", 300)].map(|(key, n)| format!("{key}={}", turn % n));
            fleet.send_within(turn, &edge(&descriptors.each_ref().map(String::as_str)), DEADLINE).await?;
            tokio::time::sleep(Duration::from_millis(10)).await;
            if turn % 20 == 0 {
                fleet.servers[first % 2].daemon.get("/readyz").text().await?;
            }
        }
        anyhow::Ok(())
    };
    let harm = async {
        tokio::time::sleep(QUIET / 4).await;
        harm.await.map(|()| is_over.set(true))
    };
    tokio::try_join!(try_join_all((0..8).map(caller)), harm).map(drop)
}

/// Replicas that count alone admit 6 of 7, and those that disagree on where to count admit 14.
async fn counts_as_one(fleet: &Fleet) -> Result<()> {
    for _ in 0..8 {
        let passed = fleet.passes(&edge(&[&format!("seven={}", rand::random::<u64>())]), 16).await?;
        ensure!(passed == 7, "{passed} passed");
    }
    Ok(())
}

/// To be called as soon as Redis is fit again.
async fn recovers(fleet: &Fleet) -> Result<()> {
    let started = Instant::now();
    eventually(async || counts_as_one(fleet).await).await?;
    ensure!(started.elapsed() < RECOVERY, "shared counting took {:?} to resume", started.elapsed());
    fleet.until_all("weir_store_up", 1).await
}

async fn all_keys_expire(nodes: &[Node]) -> Result<()> {
    for node in nodes {
        assert!(node.expiring_keys().await?.len() > 10);
    }
    Ok(())
}

#[tokio::test]
async fn a_server_that_is_killed_frozen_emptied_or_made_read_only_fails_no_call() -> Result<()> {
    let _turn = ONE_AT_A_TIME.lock().await;
    let (mut node, other) = (Node::start().await?, Node::start().await?);
    let fleet = start(&node.url(), &[]).await?;
    let harm = async {
        node.process.kill();
        fleet.until_all("weir_store_up", 0).await?;
        node.restart().await?;
        recovers(&fleet).await?;

        node.process.signal(Signal::STOP)?;
        fleet.until_all("weir_store_up", 0).await?;
        node.process.signal(Signal::CONT)?;
        recovers(&fleet).await?;

        node.tell(&format!("REPLICAOF 127.0.0.1 {}", other.address.port())).await?;
        fleet.servers[0].daemon.process.wait_for_log("read-only replica").await?;
        node.tell("REPLICAOF NO ONE").await?;
        recovers(&fleet).await?;

        for command in ["FLUSHALL", "CLIENT KILL TYPE normal"] {
            node.tell(command).await?;
            recovers(&fleet).await?;
        }
        Ok(())
    };
    under_load(&fleet, harm).await?;
    all_keys_expire(&[node]).await
}

#[tokio::test]
async fn sentinels_are_followed_through_a_planned_failover_and_the_loss_of_a_primary() -> Result<()> {
    let _turn = ONE_AT_A_TIME.lock().await;
    let mut set = Sentinels::start().await?;
    let fleet = start(&set.url(), &[]).await?;
    let spent = edge(&["seven=before"]);
    let harm = async {
        until(0, async || fleet.passes(&spent, 10).await).await?;
        set.sentinels[0].tell(&format!("SENTINEL FAILOVER {MASTER}")).await?;
        until(set.servers[1].address.port(), async || set.primary().await).await?;
        recovers(&fleet).await?;
        until(true, async || Ok(set.servers[0].ask::<String>("INFO").await?.contains("master_link_status:up"))).await?;

        set.sentinels[0].process.signal(Signal::STOP)?;
        set.servers[1].process.kill();
        fleet.until_all("weir_store_up", 0).await?;
        until(set.servers[0].address.port(), async || set.primary().await).await?;
        recovers(&fleet).await?;
        assert_eq!(fleet.passes(&spent, 10).await?, 0);
        Ok(())
    };
    under_load(&fleet, harm).await?;
    all_keys_expire(&set.servers[..1]).await
}

#[tokio::test]
async fn flushing_scripts_and_moving_slots_lose_no_count() -> Result<()> {
    let _turn = ONE_AT_A_TIME.lock().await;
    for program in PROGRAMS {
        let shards = Shards::start(program, 0).await?;
        let fleet = start(&shards.url(), &[PATIENT]).await?;
        let [from, to] = [&shards.0[0], &shards.0[1]];
        let [from_id, to_id]: [String; 2] = [from.ask("CLUSTER MYID").await?, to.ask("CLUSTER MYID").await?];
        // Weir's keys are in every 512th slot. These are the first shard's.
        let slots = (256..5461).step_by(512);
        let calls: Vec<_> = (0..20).map(|key| edge(&[&format!("seven={key}")])).collect();
        let spend = async |times| anyhow::Ok(try_join_all(calls.iter().map(|it| fleet.passes(it, times))).await?);
        // Each is the only slot of its key, and is freed while the key is being moved.
        let pass_slots_on = async || {
            for key in 0..20 {
                let call = edge(&[&format!("slots=alone-{key}")]);
                let freed = report(&fleet.send(0, &call).await?);
                let (_, next) = tokio::try_join!(fleet.send(0, &freed), fleet.send(0, &call))?;
                fleet.send(1, &report(&next)).await?;
            }
            anyhow::Ok(())
        };
        let harm = async {
            pass_slots_on().await?;
            assert_eq!(spend(2).await?, [2; 20]);
            for node in &shards.0 {
                node.tell("SCRIPT FLUSH").await?;
            }
            for slot in slots.clone() {
                to.tell(&format!("CLUSTER SETSLOT {slot} IMPORTING {from_id}")).await?;
                from.tell(&format!("CLUSTER SETSLOT {slot} MIGRATING {to_id}")).await?;
            }
            // Half moved, and then wholly.
            for most in [5, 100_000] {
                assert_eq!(spend(2).await?, [2; 20]);
                counts_as_one(&fleet).await?;
                pass_slots_on().await?;
                for slot in slots.clone() {
                    let keys: Vec<String> = from.ask(&format!("CLUSTER GETKEYSINSLOT {slot} {most}")).await?;
                    for key in keys {
                        from.tell(&format!("MIGRATE 127.0.0.1 {} {key} 0 5000", to.address.port())).await?;
                    }
                }
            }
            for (slot, node) in slots.flat_map(|slot| [(slot, to), (slot, from)]) {
                node.tell(&format!("CLUSTER SETSLOT {slot} NODE {to_id}")).await?;
            }
            assert_eq!(spend(3).await?, [1; 20]);
            counts_as_one(&fleet).await
        };
        under_load(&fleet, harm).await?;
        fleet.never_fell_back().await?;
        assert_eq!(from.expiring_keys().await?, [] as [String; 0]);
        all_keys_expire(&shards.0[1..]).await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_cluster_that_loses_a_primary_counts_on_its_other_shards_and_then_on_the_replica() -> Result<()> {
    let _turn = ONE_AT_A_TIME.lock().await;
    let mut shards = Shards::start(VALKEY, 1).await?;
    for replica in &shards.0[3..] {
        until(true, async || Ok(replica.ask::<String>("INFO").await?.contains("master_link_status:up"))).await?;
    }
    let fleet = start(&shards.url(), &[]).await?;
    let harm = async {
        // The only server in the URL.
        shards.0[0].process.kill();
        let keys: Vec<_> = (0..30).map(|key| edge(&[&format!("seven={key}")])).collect();
        let passed = try_join_all(keys.iter().map(|call| fleet.passes(call, 10))).await?;
        ensure!(passed.contains(&7) && passed.contains(&6), "{passed:?}");

        let is_mended = async |node: &Node| {
            let view: String = node.ask("CLUSTER NODES").await?;
            let has_failed_over = view.lines().filter(|line| line.contains("master")).count() == 4;
            anyhow::Ok(has_failed_over && node.ask::<String>("CLUSTER INFO").await?.contains("cluster_state:ok"))
        };
        until(true, async || is_mended(&shards.0[1]).await).await?;
        recovers(&fleet).await
    };
    under_load(&fleet, harm).await?;
    all_keys_expire(&shards.0[1..3]).await
}

#[tokio::test]
async fn a_cluster_that_is_down_shows_even_with_no_traffic() -> Result<()> {
    let _turn = ONE_AT_A_TIME.lock().await;
    let shards = Shards::start(VALKEY, 0).await?;
    let fleet = start(&shards.url(), &[]).await?;
    // None of Weir's keys is in this slot.
    shards.0[0].tell("CLUSTER DELSLOTS 1").await?;
    fleet.until_all("weir_store_up", 0).await?;
    shards.0[0].tell("CLUSTER ADDSLOTS 1").await?;
    fleet.until_all("weir_store_up", 1).await
}
