//! Hostile clients and expensive policies, through Envoy.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use weir_tests::envoy::{Config, Envoy, VERSIONS};
use weir_tests::policy::{allow, on};
use weir_tests::process::Signal;
use weir_tests::shop::Shop;
use weir_tests::store::Node;
use weir_tests::until;
use weir_tests::weir::{self, Folder, Server};

use crate::{SERIAL_LOCK, set_namespace};

struct Stack {
    envoy: Envoy,
    server: Server,
    shop: Shop,
    _policies: Folder,
}

impl Stack {
    /// The default backend is `checkout`.
    async fn start(envoy_version: &str, policies: &str, flags: &[&str]) -> Result<Self> {
        let (policies, shop) = (Folder::with(policies)?, Shop::start().await?);
        let server = policies.serve(flags).await?;
        let backends = (["checkout.shop", "heavy.other"].as_slice(), shop.address);
        let config = Config::render(policies.0.path(), server.grpc, backends, &[]).await?;
        Ok(Self { envoy: Envoy::start(envoy_version, &config).await?, server, shop, _policies: policies })
    }
}

async fn open_connections(address: SocketAddr, count: usize) -> Result<Vec<TcpStream>> {
    Ok(try_join_all((0..count).map(|_| TcpStream::connect(address))).await?)
}

#[tokio::test(flavor = "multi_thread")]
async fn a_55_kb_key_on_1000_connections_is_admitted_exactly_up_to_its_limit() -> Result<()> {
    let _guard = SERIAL_LOCK.lock().await;
    let policy = on("checkout", &format!("{{name: a, key: [{{header: key}}], {}}}", allow(3)));
    // Envoy sends a value with a comma twice.
    for (version, key) in VERSIONS.into_iter().zip(["k".repeat(55_000), "k".repeat(55_000) + ",k"]) {
        let stack = Stack::start(version, &policy, &[]).await?;
        let build_request = |mode| format!("GET / HTTP/1.1\r\nhost: a\r\nkey: {key}\r\nconnection: {mode}\r\n\r\n");
        let requests = build_request("keep-alive").repeat(2) + &build_request("close");
        let count_denials = async |mut connection: TcpStream| {
            let mut replies = String::new();
            connection.write_all(requests.as_bytes()).await?;
            connection.read_to_string(&mut replies).await?;
            anyhow::Ok(replies.matches("HTTP/1.1 429").count())
        };
        let connections = open_connections(stack.envoy.listen, 1000).await?;
        let denied: usize = try_join_all(connections.into_iter().map(count_denials)).await?.iter().sum();
        assert_eq!((stack.shop.hits(), denied), (3, 2997), "{version}");
    }
    Ok(())
}

/// A policy on `heavy` in the namespace `other`.
fn build_heavy_policy(rule_count: usize, build_rule: impl Fn(usize) -> String) -> String {
    let rules: Vec<_> = (0..rule_count).map(|index| format!("{{name: r{index}, {}}}", build_rule(index))).collect();
    set_namespace(&on("heavy", &rules.join(", ")), "other")
}

fn build_rule_with_8_limits(_index: usize) -> String {
    let limits: Vec<_> = (1..=8).map(|days| format!("{{slidingWindow: {{rate: 1000000/{days}d}}}}")).collect();
    format!("limits: [{}]", limits.join(", "))
}

fn build_regex_rule(regex: &str) -> String {
    format!("match: [{{headers: [{{name: text, regex: '{regex}'}}]}}], {}", allow(1))
}

/// It has no literal, so it runs for every request.
fn build_unindexed_regex_rule(index: usize) -> String {
    build_regex_rule(&format!(".*[ad-z][a-z]{{12}}[^a-z]{{{}}}.*", index % 50 + 1))
}

/// It runs for a request that contains its literal.
fn build_indexed_regex_rule(index: usize) -> String {
    build_regex_rule(&format!(".*a[ab]{{12}}c{index}x.*"))
}

#[tokio::test]
async fn a_policy_that_could_exceed_the_work_of_one_check_is_rejected() -> Result<()> {
    for (policy, cause) in [
        (build_heavy_policy(3000, build_rule_with_8_limits), "24000 limits, and the maximum is 256"),
        (build_heavy_policy(1000, build_unindexed_regex_rule), "and the maximum is 256"),
    ] {
        let result = weir::run(&["validate", &Folder::with(&policy)?.path(Folder::FILE)]).await?;
        assert!(result.code == Some(1) && result.stdout.contains(cause), "{result:?}");
    }
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn the_most_expensive_admitted_policy_lets_no_request_past_another_namespaces_limit() -> Result<()> {
    let _guard = SERIAL_LOCK.lock().await;
    let spent = on("checkout", &format!("{{name: a, {}}}", allow(1)));
    // The binary digits of a counter, which visit every state of the regexes' automata, and then each literal.
    let digits = (0..3000).flat_map(|number| (0..15).map(move |bit| ["a", "b"][number >> bit & 1].to_owned()));
    let text: String = digits.chain((0..1000).map(|index| format!("c{index}x"))).collect();
    for heavy in [
        build_heavy_policy(32, build_rule_with_8_limits),
        build_heavy_policy(256, build_unindexed_regex_rule),
        build_heavy_policy(1000, build_indexed_regex_rule),
    ] {
        let stack = Stack::start(VERSIONS[0], &(heavy + &spent), &[]).await?;
        assert_eq!(stack.envoy.get("/").passes(1).await?, 1);
        let mut callers = JoinSet::<Result<()>>::new();
        for _ in 0..4 {
            let call = stack.envoy.get("/").host("heavy.other").header("text", &text);
            callers.spawn(async move {
                loop {
                    call.send().await?;
                }
            });
        }
        until(true, async || Ok(stack.envoy.stat("ratelimit.(ok|over_limit|error)").await? > 4)).await?;
        assert_eq!(stack.envoy.get("/").passes(20).await?, 0);
        assert_eq!(stack.envoy.stat("ratelimit.error").await?, 0);
        ensure!(callers.try_join_next().is_none(), "a caller of the expensive policy failed");
    }
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn clients_that_disconnect_during_their_check_leak_no_permit() -> Result<()> {
    let _guard = SERIAL_LOCK.lock().await;
    let (redis, policy) = (Node::start().await?, on("checkout", "{name: a, limits: [{concurrency: {max: 20}}]}"));
    let shared = ["--redis", &redis.url(), "--redis-timeout=5s"];
    for (version, flags) in VERSIONS.into_iter().zip([&shared[..0], &shared]) {
        let stack = Stack::start(version, &policy, flags).await?;
        let get_remaining = async || Ok(stack.envoy.get("/").send().await?.header("x-ratelimit-remaining").to_owned());
        until("19", get_remaining).await?;
        // With the server stopped, Envoy has cancelled every check before it is answered.
        for is_stopped in [true, false] {
            let mut connections = open_connections(stack.envoy.listen, 300).await?;
            stack.server.daemon.process.signal(if is_stopped { Signal::STOP } else { Signal::CONT })?;
            for connection in &mut connections {
                connection.write_all(b"GET / HTTP/1.1\r\nhost: a\r\n\r\n").await?;
            }
            tokio::time::sleep(Duration::from_millis(if is_stopped { 100 } else { 0 })).await;
            drop(connections);
            tokio::time::sleep(Duration::from_millis(50)).await;
            stack.server.daemon.process.signal(Signal::CONT)?;
            // The permits would expire after a minute.
            tokio::time::timeout(Duration::from_secs(10), until("19", get_remaining)).await??;
        }
    }
    Ok(())
}
