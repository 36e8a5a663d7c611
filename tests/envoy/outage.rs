//! Traffic while the server is gone.

use std::net::SocketAddr;

use anyhow::Result;
use futures::future::try_join_all;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use weir_tests::envoy::Config;
use weir_tests::policy::{allow, named, on};
use weir_tests::process::Signal;
use weir_tests::store::Node;
use weir_tests::until;

use crate::stack::{each, each_with};

fn policies() -> String {
    let closed = format!(
        "targetRefs: [{{kind: Service, name: catalog}}], failureMode: Deny, rules: [{{name: a, {}}}]",
        allow(1)
    );
    on("checkout", &format!("{{name: a, {}}}", allow(1)))
        + &named("catalog", &closed)
        + &on("payments", "{name: a, limits: [{leakyBucket: {rate: 1/day}}]}")
}

#[tokio::test]
async fn with_the_server_gone_traffic_follows_the_failure_mode_until_it_is_back() -> Result<()> {
    each(&policies(), async |stack| {
        assert_eq!(stack.get("/").passes(2).await?, 1);
        stack.server.daemon.process.kill();
        assert_eq!(stack.get("/").passes(3).await?, 3);
        assert_eq!(stack.get("/").host("catalog").status().await?, 503);
        stack.server.daemon.restart().await?;
        until(429, async || stack.get("/").status().await).await
    })
    .await
}

#[tokio::test]
async fn with_redis_frozen_each_failure_mode_answers_inside_envoys_deadline() -> Result<()> {
    let open = format!(
        "targetRefs: [{{kind: Service, name: payments}}], failureMode: Allow, rules: [{{name: a, {}}}]",
        allow(1)
    );
    let policies = policies().split("---").take(3).collect::<Vec<_>>().join("---") + &named("payments", &open);
    each(&policies, async |stack| {
        let redis = Node::start().await?;
        stack.server.daemon.process.kill();
        let grpc = format!("--grpc={}", stack.server.grpc);
        let server = stack.folder.serve(&[&grpc, "--redis", &redis.url()]).await?;
        redis.process.signal(Signal::STOP)?;
        for (host, passes) in [("checkout", 1), ("catalog", 0), ("payments", 5)] {
            assert_eq!(stack.get("/").host(host).passes(5).await?, passes, "{host}");
        }
        assert_eq!(server.daemon.metric("weir_store_fallbacks_total", &[]).await?, 15);
        assert_eq!(stack.envoy.stat("ratelimit.error").await?, 0);
        Ok(())
    })
    .await
}

#[tokio::test]
async fn a_frozen_server_fails_no_request_even_on_a_paced_route() -> Result<()> {
    each(&policies(), async |stack| {
        assert_eq!(stack.get("/").host("payments").passes(2).await?, 1);
        stack.server.daemon.process.signal(Signal::STOP)?;
        // Twice: the second request finds a connection that has never been answered.
        for host in ["checkout", "payments", "payments"] {
            let call = stack.get("/").host(host);
            assert_eq!(tokio::time::timeout(std::time::Duration::from_secs(20), call.status()).await??, 200);
        }
        stack.server.daemon.process.signal(Signal::CONT)?;
        until(429, async || stack.get("/").host("payments").status().await).await
    })
    .await
}

/// Sends so many requests on one connection, and counts the 200s.
async fn pipeline(to: SocketAddr, count: usize) -> Result<usize> {
    let request = |connection| format!("GET / HTTP/1.1\r\nhost: a\r\nconnection: {connection}\r\n\r\n");
    let (mut stream, mut replies) = (TcpStream::connect(to).await?, String::new());
    stream.write_all((request("keep-alive").repeat(count - 1) + &request("close")).as_bytes()).await?;
    stream.read_to_string(&mut replies).await?;
    Ok(replies.matches("HTTP/1.1 200").count())
}

#[tokio::test]
async fn a_backlog_of_envoys_is_shed_with_no_failed_request_and_counting_is_exact_again() -> Result<()> {
    // A frozen server stands in for a flooded one, so Envoy must not hang up on it for its silence.
    let patient = |config: &mut Config| {
        // As the released config has it. The checks that time out pile up in the connection.
        config.text = config.text.replace("timeout: 10s", "timeout: 0.25s");
        config.edit(|it| {
            let options = "envoy.extensions.upstreams.http.v3.HttpProtocolOptions";
            let checks = &mut it["static_resources"]["clusters"][0]["typed_extension_protocol_options"][options];
            checks["explicit_http_config"]["http2_protocol_options"]["connection_keepalive"]["timeout"] = "600s".into();
        })
    };
    let policy = on("checkout", &format!("{{name: a, key: [{{header: key}}], {}}}", allow(3)));
    each_with(&policy, &[], patient, async |stack| {
        assert_eq!(stack.get("/").header("key", "first").passes(5).await?, 3);
        stack.server.daemon.process.signal(Signal::STOP)?;
        assert_eq!(try_join_all((0..250).map(|_| pipeline(stack.envoy.listen, 24))).await?, [24; 250]);
        stack.server.daemon.process.signal(Signal::CONT)?;
        until(true, async || Ok(stack.metric("weir_shed_connections_total", &[]).await? > 0)).await?;
        until(429, async || stack.get("/").header("key", "first").status().await).await?;
        assert_eq!(stack.get("/").header("key", "next").passes(5).await?, 3);
        Ok(())
    })
    .await
}

#[tokio::test]
async fn an_unreadable_cost_is_refused_under_failure_mode_deny() -> Result<()> {
    let rules = format!("[{{name: a, cost: {{header: x-rows}}, {}}}]", allow(9));
    let fields = format!("targetRefs: [{{kind: Service, name: checkout}}], failureMode: Deny, rules: {rules}");
    each(&named("checkout", &fields), async |stack| {
        assert_eq!(stack.get("/").passes(1).await?, 0);
        assert_eq!(stack.get("/").header("x-rows", b"\xff").passes(1).await?, 0);
        assert_eq!(stack.get("/").header("x-rows", "9").passes(1).await?, 1);
        assert_eq!(stack.metric("weir_evaluation_errors_total", &["unreadable_cost"]).await?, 2);
        Ok(())
    })
    .await
}
