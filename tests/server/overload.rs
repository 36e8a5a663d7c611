//! More calls than the server can hold or answer.

use std::time::Duration;

use anyhow::Result;
use bytes::{BufMut, Bytes};
use futures::future::try_join_all;
use prost::Message;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use weir_tests::policy::{allow, domain};
use weir_tests::process::Signal;
use weir_tests::rls::{self, Code, Rls, call};
use weir_tests::until;

#[tokio::test(flavor = "multi_thread")]
async fn a_flood_of_held_calls_on_one_key_leaves_room_for_other_keys_and_policies() -> Result<()> {
    let paced = |name, rate| {
        domain(
            name,
            &format!(
                "{{name: a, descriptor: [{{key: k}}], limits: [{{leakyBucket: {{rate: {rate}, maxWait: 60s}}}}]}}"
            ),
        )
    };
    let rls = Rls::serve(&(paced("flood", "1000/s") + &paced("calm", "20/s")), &[]).await?;
    // The queue starts 30 s long, so that nobody leaves it during the test.
    let mut head_start = call("flood", &["k=a weir.dev/spent=1"]);
    head_start.hits_addend = 30_000;
    rls.send(head_start).await?;
    let mut flood = JoinSet::new();
    for _ in 0..15_000 {
        let channel = rls.channel.clone();
        flood.spawn(async move { rls::send(&channel, call("flood", &["k=a"])).await });
    }
    until(15_000, async || rls.metric("weir_checks_total", &[]).await.map(|all| all - 1)).await?;
    assert_eq!(flood.join_next().await.unwrap()??.overall_code(), Code::OverLimit);
    assert!(rls.metric("weir_held_checks", &[]).await? < 13_400);
    for call in [call("flood", &["k=b"]), call("calm", &["k=a"])] {
        assert_eq!(rls.passes(&call, 5).await?, 5);
    }
    drop(flood);
    until(0, async || rls.metric("weir_held_checks", &[]).await).await
}

#[tokio::test]
async fn a_crowd_of_proxies_can_connect_before_the_server_has_taken_any_of_them() -> Result<()> {
    let rls = Rls::serve(&domain("edge", &format!("{{name: a, descriptor: [{{key: k}}], {}}}", allow(3))), &[]).await?;
    rls.server.daemon.process.signal(Signal::STOP)?;
    let crowd = try_join_all((0..400).map(|_| TcpStream::connect(rls.server.grpc)));
    assert_eq!(tokio::time::timeout(Duration::from_secs(20), crowd).await??.len(), 400);
    Ok(())
}

fn frame(out: &mut Vec<u8>, (kind, flags): (u8, u8), stream: u32, payload: &[u8]) {
    out.put_uint(payload.len() as u64, 3);
    out.extend([kind, flags]);
    out.put_u32(stream);
    out.extend(payload);
}

/// So many calls with this deadline, all at once. No client library would send them without waiting.
fn backlog(calls: u32, deadline: &str) -> Bytes {
    let (mut out, mut headers) = (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n".to_vec(), vec![0x83, 0x86]);
    frame(&mut out, (4, 0), 0, &[]);
    frame(&mut out, (8, 0), 0, &(1_u32 << 30).to_be_bytes());
    let path = "/envoy.service.ratelimit.v3.RateLimitService/ShouldRateLimit";
    for (name, value) in [(":path", path), (":authority", "weir"), ("grpc-timeout", deadline)] {
        headers.push(0);
        for text in [name, value] {
            headers.extend([&[text.len().try_into().unwrap()], text.as_bytes()].concat());
        }
    }
    let message = call("edge", &["k=flood"]).encode_to_vec();
    let message = [&[0, 0, 0, 0, message.len().try_into().unwrap()], &*message].concat();
    for stream in (1..2 * calls).step_by(2) {
        frame(&mut out, (1, 4), stream, &headers);
        frame(&mut out, (0, 1), stream, &message);
    }
    out.into()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_backlog_that_outlasts_its_callers_deadline_is_shed_and_one_that_does_not_is_answered() -> Result<()> {
    let rls = Rls::serve(&domain("edge", &format!("{{name: a, descriptor: [{{key: k}}], {}}}", allow(3))), &[]).await?;
    let (checks, shed) = (async || rls.metric("weir_checks_total", &[]).await, "weir_shed_connections_total");
    let pour = async |bytes: Bytes| {
        let (mut answers, mut calls) = TcpStream::connect(rls.server.grpc).await?.into_split();
        let reading = tokio::spawn(async move { answers.read_to_end(&mut Vec::new()).await });
        _ = calls.write_all(&bytes).await;
        anyhow::Ok((reading, calls))
    };
    let _patient = pour(backlog(10_000, "1H")).await?;
    until(10_000, checks).await?;
    assert_eq!(rls.metric(shed, &[]).await?, 0);

    let (closed, _hasty) = pour(backlog(300_000, "20m")).await?;
    _ = tokio::time::timeout(Duration::from_secs(30), closed).await?;
    assert!(rls.metric(shed, &[]).await? == 1 && checks().await? < 100_000);
    until(0, async || rls.metric("weir_backlogged_connections", &[]).await).await?;
    assert_eq!(rls.passes(&call("edge", &["k=next"]), 5).await?, 3);
    Ok(())
}
