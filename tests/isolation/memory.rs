//! The server's memory is bounded in bytes.

use std::convert::Infallible;

use anyhow::Result;
use bytes::Bytes;
use futures::future::try_join_all;
use futures::{StreamExt, stream};
use http_body_util::StreamBody;
use hyper::body::Frame;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::net::TcpSocket;
use weir_tests::policy::{allow, domain};
use weir_tests::rls::{self, RateLimitResponse, Rls, call};
use weir_tests::until;
use weir_tests::weir::{self, Folder, Server};

use crate::SERIAL_LOCK;

fn build_policy(limit: &str) -> String {
    domain("edge", &format!("{{name: a, descriptor: [{{key: k}}], limits: [{{{limit}}}]}}"))
}

/// Sends one call for each 100 of the keys `0..key_count`.
async fn spend_keys(rls: &Rls, key_count: usize) -> Result<Vec<RateLimitResponse>> {
    let descriptors: Vec<_> = (0..key_count).map(|key| format!("k={key}")).collect();
    let descriptors: Vec<_> = descriptors.iter().map(String::as_str).collect();
    Ok(try_join_all(descriptors.chunks(100).map(|chunk| rls.send(call("edge", chunk)))).await?)
}

#[tokio::test(flavor = "multi_thread")]
async fn the_windows_and_permit_lists_of_existing_keys_do_not_outgrow_max_keys() -> Result<()> {
    let _guard = SERIAL_LOCK.lock().await;
    for limit in ["slidingWindow: {rate: 1000/min}", "concurrency: {max: 1000, leaseTimeout: 1h}"] {
        let rls = Rls::serve(&build_policy(limit), &["--max-keys=20000"]).await?;
        for _ in 0..24 {
            spend_keys(&rls, 10_000).await?;
        }
        let key_count = rls.metric("weir_keys", &[]).await?;
        assert!((10_000..=25_000).contains(&key_count), "{limit}: {key_count}");
    }
    Ok(())
}

#[tokio::test]
async fn a_new_key_does_not_inherit_the_overflow_counter_once_the_store_has_room() -> Result<()> {
    let _guard = SERIAL_LOCK.lock().await;
    let permits = "{name: permits, descriptor: [{key: k}], limits: [{concurrency: {max: 1, leaseTimeout: 1h}}]}";
    let policy = domain("edge", &format!("{permits}, {{name: quota, descriptor: [{{key: user}}], {}}}", allow(1)));
    let rls = Rls::serve(&policy, &["--max-keys=5000"]).await?;
    let replies = spend_keys(&rls, 5000).await?;
    // Each of these calls exceeds the base work limit, and must be admitted when its turn comes.
    assert!(replies.iter().all(|reply| reply.overall_code() == rls::Code::Ok));
    // These exhaust most of the overflow counters.
    try_join_all((0..3000).map(|user| rls.send(call("edge", &[&format!("user=early{user}")])))).await?;
    assert!(rls.metric("weir_evaluation_errors_total", &["store_full"]).await? >= 2500);
    for reply in &replies {
        rls.send(call("weir.dev/report", &[&format!("lease={}", rls::metadata(reply, "lease"))])).await?;
    }
    until(true, async || Ok(rls.metric("weir_keys", &[]).await? < 2000)).await?;
    for user in 0..50 {
        assert_eq!(rls.passes(&call("edge", &[&format!("user=new{user}")]), 2).await?, 1);
    }
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn streams_that_stall_before_their_last_byte_hold_bounded_memory_and_time_out() -> Result<()> {
    const MESSAGE_BYTES: u32 = 1_000_000;
    let _guard = SERIAL_LOCK.lock().await;
    let policy = Folder::with(&build_policy("tokenBucket: {rate: 3/day}"))?;
    let mut command = weir::command()?;
    command.args(["serve", "--policies", &policy.path("")]).env("WEIR_MEMORY_LIMIT", "256Mi");
    let mut server = Server::start(command).await?;
    server.daemon.ready().await?;

    let socket = TcpSocket::new_v4()?;
    socket.bind("127.0.0.2:0".parse()?)?;
    let io = TokioIo::new(socket.connect(server.grpc).await?);
    let (mut sender, connection) = hyper::client::conn::http2::handshake(TokioExecutor::new(), io).await?;
    tokio::spawn(connection);
    let message = [&[0][..], &MESSAGE_BYTES.to_be_bytes(), &vec![0; MESSAGE_BYTES as usize - 1]].concat();
    let (message, mut responses) = (Bytes::from(message), Vec::new());
    for _ in 0..500 {
        let frames = stream::iter([Ok::<_, Infallible>(Frame::data(message.clone()))]).chain(stream::pending());
        let request = http::Request::post("http://weir/envoy.service.ratelimit.v3.RateLimitService/ShouldRateLimit");
        responses.push(sender.send_request(request.body(StreamBody::new(frames))?));
    }
    tokio::time::sleep(weir_tests::QUIET).await;
    assert_eq!(rls::passes(&rls::connect(&server).await?, &call("edge", &["k=a"]), 5).await?, 3);
    tokio::time::timeout(std::time::Duration::from_secs(40), futures::future::join_all(responses)).await?;
    let peak_mebibytes = server.daemon.process.memory("VmHWM")? / 1024;
    assert!(peak_mebibytes < 256, "{peak_mebibytes} MiB");
    Ok(())
}
