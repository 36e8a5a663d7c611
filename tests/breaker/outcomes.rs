//! What counts as an error, as slow, and as neither.

use std::time::Duration;

use anyhow::Result;
use futures::future::{join_all, try_join_all};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use weir_tests::client::Call;
use weir_tests::envoy::{Config, Envoy, VERSIONS, manager};
use weir_tests::policy::{breaker, on};
use weir_tests::shop::{CUT, DELAY, HOLD, STATUS, STREAM};
use weir_tests::until;

use crate::rig::{Rig, on_payments};

const NEVER: &str = "minimumCalls: 1000000";

#[tokio::test]
async fn timeouts_resets_and_cut_bodies_are_errors_and_a_callers_own_mistakes_are_not() -> Result<()> {
    let rig =
        Rig::start(&breaker("payments", "Service/payments Service/gone", &format!("{NEVER}, timeout: 400ms"))).await?;
    for protocol in [|call| call, Call::grpc] {
        rig.send(2, "error", |call| protocol(call).header(HOLD, "1")).await?;
        rig.send(2, "error", |call| protocol(call).host("gone")).await?;
        rig.send(2, "error", |call| protocol(call).header(CUT, "1")).await?;
    }
    for (status, result) in [("404", "success"), ("429", "success"), ("500", "error"), ("599", "error")] {
        rig.send(2, result, |call| call.header(STATUS, status)).await?;
    }
    for (code, result) in [("0", "success"), ("5", "success"), ("12", "success"), ("2", "error"), ("14", "error")] {
        rig.send(2, result, |call| call.grpc().header(STATUS, code)).await?;
    }
    for (deadline, result) in [("120m", "neutral"), ("9S", "error")] {
        rig.send(2, result, |call| {
            call.grpc().header("grpc-timeout", deadline).header(DELAY, "130").header(STATUS, "4")
        })
        .await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_websocket_that_the_upstream_closes_and_grpc_to_one_that_lacks_it_are_no_errors() -> Result<()> {
    let rig = Rig::start(&on_payments(NEVER)).await?;
    let upstream = TcpListener::bind("127.0.0.1:0").await?;
    let backend = (["payments"].as_slice(), upstream.local_addr()?);
    tokio::spawn(async move {
        while let Ok((mut socket, _)) = upstream.accept().await {
            _ = socket.read(&mut [0; 4096]).await;
            _ = socket
                .write_all(
                    b"HTTP/1.1 101 Switching Protocols\r\nconnection: upgrade\r\nupgrade: websocket\r\n\r\nhello",
                )
                .await;
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    });
    for (version, done) in VERSIONS.into_iter().zip(1..) {
        let mut config = Config::render(rig.folder.0.path(), rig.servers[0].grpc, backend, &[]).await?;
        config
            .edit(|config| manager(config)["upgrade_configs"] = serde_json::json!([{"upgrade_type": "websocket"}]))?;
        let envoy = Envoy::start(version, &config).await?;
        let (mut socket, mut said) = (TcpStream::connect(envoy.listen).await?, String::new());
        socket.write_all(b"GET / HTTP/1.1\r\nhost: a\r\nconnection: upgrade\r\nupgrade: websocket\r\n\r\n").await?;
        socket.read_to_string(&mut said).await?;
        assert!(said.starts_with("HTTP/1.1 101") && said.ends_with("hello"), "{said}");
        envoy.get("/").grpc().send().await?;
        until((done, done), async || Ok((rig.counted("success").await?, rig.counted("neutral").await?))).await?;
    }
    Ok(())
}

#[tokio::test]
async fn failures_names_the_statuses_and_codes_that_are_errors() -> Result<()> {
    let failures = "failures: {statuses: [429, 502-503, 3xx], grpcCodes: [ResourceExhausted, 5]}";
    let rig = Rig::start(&on_payments(&format!("{NEVER}, {failures}"))).await?;
    for (status, result) in [("429", "error"), ("503", "error"), ("302", "error"), ("500", "success")] {
        rig.send(2, result, |call| call.header(STATUS, status)).await?;
    }
    for (code, result) in [("8", "error"), ("5", "error"), ("14", "success")] {
        rig.send(2, result, |call| call.grpc().header(STATUS, code)).await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_client_that_left_is_neutral_unless_the_call_was_already_slow() -> Result<()> {
    let rig = Rig::start(&on_payments(&format!("{NEVER}, trip: {{slowCalls: {{longerThan: 700ms}}}}"))).await?;
    for (header, patience, result, total) in
        [(HOLD, 150, "neutral", 2), (HOLD, 1000, "slow", 2), (STREAM, 1000, "neutral", 4)]
    {
        let calls = [0, 1].map(|turn| rig.call(turn, "/").http2().header(header, "1"));
        let leave = |call| tokio::time::timeout(Duration::from_millis(patience), Call::send(call));
        assert!(join_all(calls.iter().map(leave)).await.iter().all(Result::is_err));
        until(total, async || rig.counted(result).await).await?;
    }
    assert_eq!((rig.counted("error").await?, rig.counted("success").await?), (0, 0));
    Ok(())
}

#[tokio::test]
async fn time_in_a_leaky_bucket_is_not_the_upstreams() -> Result<()> {
    let paced = on("payments", "{name: a, limits: [{leakyBucket: {rate: 2/s, maxWait: 5s}}]}");
    let rig =
        Rig::start(&(on_payments(&format!("{NEVER}, trip: {{slowCalls: {{longerThan: 300ms}}}}")) + &paced)).await?;
    assert_eq!(rig.crowd(4, |call| call).await?, 4);
    until(4, async || rig.counted("success").await).await?;
    rig.send(1, "slow", |call| call.header(DELAY, "350")).await
}

#[tokio::test]
async fn a_refusal_of_weirs_at_a_later_proxy_is_not_the_upstreams() -> Result<()> {
    let rig = Rig::start(&(on_payments(NEVER) + &breaker("catalog", "Service/catalog", "state: ForcedOpen"))).await?;
    let (weir, next) = (rig.servers[0].grpc, (["payments"].as_slice(), rig.envoys[1].listen));
    let mut config = Config::render(rig.folder.0.path(), weir, next, &[]).await?;
    config.edit(|config| {
        manager(config)["route_config"]["virtual_hosts"][0]["routes"][1]["route"]["host_rewrite_literal"] =
            "catalog".into();
    })?;
    let first = Envoy::start("envoy", &config).await?;
    assert_eq!(first.get("/").status().await?, 503);
    until(1, async || rig.counted("neutral").await).await
}

#[tokio::test]
async fn with_default_settings_a_dependency_that_hangs_trips_it_and_long_streams_do_not() -> Result<()> {
    let rig = Rig::start(&(on_payments("") + &breaker("catalog", "Service/catalog", ""))).await?;
    rig.succeed(3).await?;
    let calls =
        [("payments", HOLD), ("catalog", STREAM)].into_iter().flat_map(|it| (0..22).map(move |turn| (it, turn)));
    let calls: Vec<_> =
        calls.map(|((host, header), turn)| rig.call(turn, "/").host(host).header(header, "1")).collect();
    let watch = async {
        rig.until("open").await?;
        assert_eq!(rig.last_cause().await?, "NoAnswer");
        assert_eq!((rig.metric("weir_reports_total", &[]).await?, rig.trips().await?), (3, 1));
        assert_eq!(rig.call(0, "/").host("catalog").status().await?, 200);
        rig.shop.release();
        Ok(())
    };
    tokio::try_join!(try_join_all(calls.iter().map(Call::send)), watch).map(drop)
}

#[tokio::test]
async fn it_trips_too_when_callers_give_up_on_the_hang_but_not_for_long_uploads() -> Result<()> {
    let policies = on_payments("minimumCalls: 4") + &breaker("catalog", "Service/catalog", "minimumCalls: 4");
    let rig = Rig::start(&policies).await?;
    let mut uploads = Vec::new();
    for envoy in rig.envoys.iter().cycle().take(4) {
        let socket = uploads.push_mut(TcpStream::connect(envoy.listen).await?);
        socket.write_all(b"PUT / HTTP/1.1\r\nhost: catalog\r\ncontent-length: 50000000\r\n\r\nsome").await?;
    }
    let calls = [0, 1, 2, 3].map(|turn| rig.call(turn, "/").http2().header(HOLD, "1"));
    join_all(calls.iter().map(|call| tokio::time::timeout(Duration::from_millis(1500), call.send()))).await;
    until(4, async || rig.counted("neutral").await).await?;
    rig.until("open").await?;
    assert_eq!(rig.trips().await?, 1);
    Ok(())
}

#[tokio::test]
async fn a_probe_that_is_a_long_stream_passes_at_its_timeout() -> Result<()> {
    let fields = "trip: {consecutiveErrors: 1}, open: {duration: 500ms}, halfOpen: {probes: 2, timeout: 1s}";
    let rig = Rig::start(&on_payments(fields)).await?;
    rig.fail(1).await?;
    rig.until("half_open").await?;
    let watch = async { rig.until("closed").await.map(|()| rig.shop.release()) };
    assert_eq!(tokio::try_join!(rig.crowd(2, |call| call.header(STREAM, "1")), watch)?.0, 2);
    assert_eq!(rig.trips().await?, 1);
    Ok(())
}
