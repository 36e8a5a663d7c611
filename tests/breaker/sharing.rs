//! The record in Redis, and life without it.

use anyhow::Result;
use futures::future::{join_all, try_join_all};
use weir_tests::policy::breaker;
use weir_tests::process::{Signal, free_address};
use weir_tests::rls::{self, Code, call, metadata};
use weir_tests::shop::{HOLD, STATUS};
use weir_tests::store::{Node, Shards, VALKEY};
use weir_tests::weir::Folder;
use weir_tests::{QUIET, checkout, until};

use crate::ONE_AT_A_TIME;
use crate::rig::{Rig, on_payments};

fn check(service: &str) -> rls::RateLimitRequest {
    call("weir.dev/check", &[&format!("target=shop/Service/{service}>callers")])
}

fn report(reply: &rls::RateLimitResponse, status: u16) -> rls::RateLimitRequest {
    call("weir.dev/report", &[&format!("tickets={} status={status} flags=0", metadata(reply, "tickets"))])
}

#[tokio::test]
async fn an_open_breaker_outlasts_every_replica_an_edit_and_a_restart_of_redis() -> Result<()> {
    let mut rig = Rig::start(&on_payments("trip: {consecutiveErrors: 2}, open: {duration: 1h}")).await?;
    rig.fail(2).await?;
    rig.until("open").await?;
    rig.redis.restart().await?;
    until(true, async || Ok(rig.redis.expiring_keys().await?.iter().any(|key| key.contains(":breaker:")))).await?;

    rig.edit(&on_payments("trip: {consecutiveErrors: 9}, open: {duration: 1h}")).await?;
    for server in &mut rig.servers {
        server.daemon.process.kill();
    }
    let channel = rls::connect(&*rig.servers.insert_mut(0, rig.replica().await?)).await?;
    assert_eq!(rls::send(&channel, check("payments")).await?.overall_code(), Code::OverLimit);
    Ok(())
}

#[tokio::test]
async fn with_redis_gone_each_replica_trips_and_heals_though_its_reports_go_to_the_other() -> Result<()> {
    let mut rig =
        Rig::start(&on_payments("trip: {consecutiveErrors: 2}, open: {duration: 1s}, halfOpen: {timeout: 1s}")).await?;
    rig.redis.process.kill();
    until(0, async || rig.metric("weir_store_up", &[]).await).await?;
    let open = async || rig.metric("weir_breaker_state", &["\"open\""]).await;
    for (turn, expected) in [(0, 0), (0, 1), (1, 1)] {
        rig.call(turn, "/").header(STATUS, "500").send().await?;
        until(expected, open).await?;
    }
    until(1, async || rig.metric("weir_breaker_state", &["half_open"]).await).await?;
    until(2, async || {
        rig.crowd(4, |call| call).await?;
        rig.metric("weir_breaker_state", &["closed"]).await
    })
    .await?;

    rig.redis.restart().await?;
    until(2, async || rig.metric("weir_store_up", &[]).await).await?;
    rig.fail(2).await?;
    rig.until("open").await
}

#[tokio::test]
async fn the_fleet_heals_though_its_probes_are_reported_to_a_replica_that_has_lost_redis() -> Result<()> {
    let _turn = ONE_AT_A_TIME.lock().await;
    let fields = "trip: {errorCount: 1}, open: {duration: 1s}, halfOpen: {probes: 2, timeout: 1h}";
    let (redis, folder) = (Node::start().await?, Folder::with(&on_payments(fields))?);
    let joined = folder.serve(&["--redis", &redis.url(), "--redis-timeout=20s"]).await?;
    let cut_off = folder.serve(&["--redis", &format!("redis://{}", free_address())]).await?;
    let (inside, outside) = (rls::connect(&joined).await?, rls::connect(&cut_off).await?);
    let call = async |checker, reader, status| {
        let reply = rls::send(checker, check("payments")).await?;
        assert_eq!(reply.overall_code(), Code::Ok);
        rls::send(reader, report(&reply, status)).await.map(drop)
    };
    let is = async |state| until(1, async || joined.daemon.metric("weir_breaker_state", &[state]).await).await;
    call(&inside, &inside, 500).await?;
    is("half_open").await?;
    for (checker, reader) in [[(&inside, &outside); 2], [(&outside, &inside); 2]].concat() {
        call(checker, reader, 200).await?;
    }
    is("closed").await
}

/// All go through one Envoy, so the replica that let them pass hears nothing more of them.
#[tokio::test]
async fn while_redis_is_frozen_calls_that_were_given_up_look_hung_and_those_reported_elsewhere_do_not() -> Result<()> {
    let policies = on_payments("minimumCalls: 4") + &breaker("catalog", "Service/catalog", "minimumCalls: 4");
    let rig = Rig::start(&policies).await?;
    until(4, async || rig.metric("weir_replicas", &[]).await).await?;
    let freeze = async {
        until(8, async || Ok(rig.shop.hits())).await?;
        tokio::time::sleep(QUIET / 4).await;
        rig.redis.process.signal(Signal::STOP)?;
        until(0, async || rig.metric("weir_store_up", &[]).await).await?;
        rig.shop.release();
        Ok(())
    };
    let held = rig.call(0, "/").header(HOLD, "1");
    tokio::try_join!(try_join_all((0..8).map(|_| held.send())), freeze)?;

    let hung = held.host("catalog").http2();
    join_all((0..4).map(|_| tokio::time::timeout(QUIET, hung.send()))).await;
    let open = async || rig.metric("weir_breaker_state", &["\"catalog\"", "\"open\""]).await;
    until(1, open).await?;
    rig.redis.process.signal(Signal::CONT)?;
    until(2, open).await?;
    until(2, async || rig.metric("weir_store_up", &[]).await).await?;
    assert_eq!(rig.metric("weir_breaker_transitions_total", &["\"payments\""]).await?, 0);
    Ok(())
}

#[tokio::test]
async fn on_a_cluster_failures_over_three_replicas_trip_it_once_and_200_callers_get_exactly_the_probes() -> Result<()> {
    let _turn = ONE_AT_A_TIME.lock().await;
    let fields = "trip: {errorCount: 3}, open: {duration: 1s}, halfOpen: {probes: 5, timeout: 1h}";
    let names = ["a", "b", "c", "d"];
    let folder = Folder::with(&names.map(|name| breaker(name, &format!("Service/{name}"), fields)).concat())?;
    let (shards, mut servers, mut channels) = (Shards::start(VALKEY, 0).await?, Vec::new(), Vec::new());
    for _ in 0..3 {
        servers.push(folder.serve(&["--redis", &shards.url(), "--redis-timeout=20s"]).await?);
        channels.push(rls::connect(&servers[servers.len() - 1]).await?);
    }
    for name in names {
        let before = try_join_all(channels.iter().map(|it| rls::send(it, check(name)))).await?;
        let early = rls::send(&channels[0], check(name)).await?;
        // Each comes twice.
        for (channel, reply) in channels.iter().zip(&before).flat_map(|it| [it, it]).skip(2) {
            rls::send(channel, report(reply, 500)).await?;
        }
        tokio::time::sleep(QUIET / 5).await;
        let labels = [&format!("policy=\"{name}\""), "\"open\""];
        assert_eq!(servers[0].daemon.metric("weir_breaker_transitions_total", &labels).await?, 0);
        rls::send(&channels[0], report(&before[0], 500)).await?;
        for server in &servers {
            until(1, async || server.daemon.metric("weir_breaker_state", &[labels[0], "half_open"]).await).await?;
        }

        rls::send(&channels[1], report(&early, 500)).await?;
        let call = check(name);
        let callers = channels.iter().cycle().take(200).map(|channel| rls::passes(channel, &call, 1));
        assert_eq!(try_join_all(callers).await?.iter().sum::<usize>(), 5);
        assert_eq!(servers[2].daemon.metric("weir_breaker_transitions_total", &labels).await?, 1);
    }
    Ok(())
}

#[tokio::test]
async fn a_closed_breaker_needs_no_answer_from_redis_and_samples_heavy_traffic_until_a_call_fails() -> Result<()> {
    let _turn = ONE_AT_A_TIME.lock().await;
    let (redis, folder) = (Node::start().await?, Folder::with(&on_payments(""))?);
    let server = folder.serve(&["--redis", &redis.url(), "--redis-timeout=60s"]).await?;
    let channel = rls::connect(&server).await?;
    redis.process.signal(Signal::STOP)?;
    let tickets = async |calls| {
        let replies = try_join_all((0..calls).map(|_| rls::send(&channel, check("payments")))).await?;
        anyhow::Ok(replies.into_iter().filter(|it| !metadata(it, "tickets").is_empty()).collect::<Vec<_>>())
    };
    let light = tickets(100).await?;
    assert_eq!(light.len(), 100);
    let heavy = tokio::time::timeout(std::time::Duration::from_secs(30), tickets(3000)).await??;
    assert!(heavy.len() < 1500, "{}", heavy.len());
    rls::send(&channel, report(&light[0], 500)).await?;
    assert_eq!(tickets(600).await?.len(), 600);
    Ok(())
}

/// The file has a key, and a record that is open until 2100.
#[tokio::test]
async fn a_record_in_format_1_still_holds() -> Result<()> {
    let _turn = ONE_AT_A_TIME.lock().await;
    let (redis, folder) = (Node::start().await?, Folder::with(&on_payments(""))?);
    redis.tell(std::fs::read_to_string(checkout("policy/tests/stored/breaker-v1.txt"))?.trim()).await?;
    let server = folder.serve(&["--redis", &redis.url(), "--redis-timeout=20s"]).await?;
    assert_eq!(rls::passes(&rls::connect(&server).await?, &check("payments"), 3).await?, 0);
    Ok(())
}
