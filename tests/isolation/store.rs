//! Redis: budgets, and the restrictions of managed services.

use std::net::SocketAddr;

use anyhow::Result;
use futures::future::try_join_all;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use weir_tests::envoy::{Config, Envoy};
use weir_tests::policy::{allow, degrade, domain};
use weir_tests::rls::{Code, Rls, call};
use weir_tests::shop::{SIZE, Shop};
use weir_tests::store::{Node, VALKEY};
use weir_tests::{QUIET, until};

use crate::{SERIAL_LOCK, set_namespace};

fn build_deny_policy(name: &str) -> String {
    let rules = ["k", "j"].map(|key| format!("{{name: {key}, descriptor: [{{key: {key}}}], {}}}", allow(3)));
    domain(name, &rules.join(", ")).replace("rules:", "failureMode: Deny, rules:")
}

async fn start_server(policies: &str, redis: SocketAddr) -> Result<Rls> {
    let rls = Rls::serve(policies, &[&format!("--redis=redis://{redis}"), "--redis-timeout=20s"]).await?;
    until(1, async || rls.metric("weir_store_up", &[]).await).await?;
    Ok(rls)
}

async fn count_admitted_keys(rls: &Rls, domain: &str, keys: std::ops::Range<usize>) -> Result<usize> {
    let replies = try_join_all(keys.map(|key| rls.send(call(domain, &[&format!("k={key}")])))).await?;
    Ok(replies.iter().filter(|reply| reply.overall_code() == Code::Ok).count())
}

#[tokio::test(flavor = "multi_thread")]
async fn cached_responses_stay_within_their_budget_and_displace_no_counter() -> Result<()> {
    let _guard = SERIAL_LOCK.lock().await;
    let (redis, shop) = (Node::start_with(VALKEY, "maxmemory 64mb").await?, Shop::start().await?);
    let services: Vec<_> = (0..18).map(|index| format!("s{index}")).collect();
    let rule = "rules: [{name: a, when: {events: [UpstreamError]}, fallback: [{stale: {maxAge: 1h}}]}]";
    let policies: String = services.iter().map(|name| degrade(name, &format!("Service/{name}"), rule)).collect();
    let rls = start_server(&(policies + &set_namespace(&build_deny_policy("edge"), "other")), redis.address).await?;
    let names: Vec<_> = services.iter().map(String::as_str).collect();
    let config = Config::render(rls.folder.0.path(), rls.server.grpc, (&names, shop.address), &[]).await?;
    let envoy = Envoy::start("envoy", &config).await?;
    for (page, service) in (0..20).flat_map(|page| names.iter().map(move |service| (page, service))) {
        envoy.get(&format!("/{page}")).host(service).header(SIZE, "200").text().await?;
    }
    until(20 * 18, async || rls.metric("weir_kept_replies_total", &[]).await).await?;
    assert_eq!(count_admitted_keys(&rls, "edge", 0..5000).await?, 5000);
    let used_mebibytes = redis.info("used_memory:").await? >> 20;
    assert!((3..16).contains(&used_mebibytes), "{used_mebibytes} MiB");
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_flood_of_keys_in_one_policy_leaves_room_in_redis_for_its_siblings_and_other_namespaces() -> Result<()> {
    let _guard = SERIAL_LOCK.lock().await;
    let redis = Node::start_with(VALKEY, "maxmemory 8mb").await?;
    let policies = build_deny_policy("flooded")
        + &build_deny_policy("sibling")
        + &set_namespace(&build_deny_policy("calm"), "other");
    let rls = start_server(&policies, redis.address).await?;
    let mut next_key = 0;
    while count_admitted_keys(&rls, "flooded", next_key..next_key + 500).await? > 0 {
        next_key += 500;
    }
    tokio::time::sleep(QUIET / 2).await;
    assert!(next_key > 10_000, "{next_key}");
    assert_eq!(count_admitted_keys(&rls, "sibling", 0..500).await?, 500);
    assert_eq!(count_admitted_keys(&rls, "calm", 0..2000).await?, 2000);
    assert_eq!(rls.passes(&call("flooded", &["k=0"]), 5).await?, 2);
    let serving = rls.server.daemon.get("/serving").text().await?;
    assert!(serving.contains(r#""exhaustedBudgets":[{"namespace":"shop""#), "{serving}");
    Ok(())
}

/// Forwards commands to `store` as `rewrite` changes them, which is how a managed service's proxy is imitated.
async fn start_proxy(store: SocketAddr, rewrite: fn(&mut Vec<Vec<u8>>)) -> Result<(SocketAddr, JoinSet<Result<()>>)> {
    let (listener, mut tasks) = (TcpListener::bind("127.0.0.1:0").await?, JoinSet::new());
    let address = listener.local_addr()?;
    tasks.spawn(async move {
        let mut connections = JoinSet::new();
        loop {
            connections.spawn(forward_commands(listener.accept().await?.0, store, rewrite));
        }
    });
    Ok((address, tasks))
}

async fn forward_commands(mut client: TcpStream, store: SocketAddr, rewrite: fn(&mut Vec<Vec<u8>>)) -> Result<()> {
    let mut store = TcpStream::connect(store).await?;
    let ((from_client, mut to_client), (mut from_store, mut to_store)) = (client.split(), store.split());
    let mut from_client = BufReader::new(from_client);
    let read_length = async |reader: &mut BufReader<_>| {
        let mut line = String::new();
        reader.read_line(&mut line).await?;
        anyhow::Ok(line.get(1..).unwrap_or_default().trim().parse::<usize>()?)
    };
    let forward = async {
        loop {
            let mut arguments = Vec::new();
            for _ in 0..read_length(&mut from_client).await? {
                let mut argument = vec![0; read_length(&mut from_client).await? + 2];
                from_client.read_exact(&mut argument).await?;
                argument.truncate(argument.len() - 2);
                arguments.push(argument);
            }
            rewrite(&mut arguments);
            to_store.write_all(&redis::Cmd::new().arg(arguments).get_packed_command()).await?;
        }
    };
    tokio::select! {
        result = forward => result,
        result = tokio::io::copy(&mut from_store, &mut to_client) => Ok(result.map(drop)?),
    }
}

/// As Amazon's serverless Redis does.
fn refuse_scripts_without_keys(arguments: &mut Vec<Vec<u8>>) {
    if arguments[0].to_ascii_uppercase().starts_with(b"EVAL") && arguments[2] == b"0" {
        let script = "return redis.error_reply('ERR Lua scripts without any input keys are not supported.')";
        *arguments = ["EVAL", script, "0"].map(Vec::from).into();
    }
}

/// As the single endpoint of Azure Managed Redis does.
fn report_standalone_mode(arguments: &mut Vec<Vec<u8>>) {
    if arguments[0].eq_ignore_ascii_case(b"HELLO") {
        *arguments = ["EVAL", "return {'mode', 'standalone', 'version', '7.4.0'}", "0"].map(Vec::from).into();
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn counts_are_exact_on_a_service_that_refuses_keyless_scripts_and_on_one_endpoint_that_enforces_slots()
-> Result<()> {
    let _guard = SERIAL_LOCK.lock().await;
    let plain = Node::start().await?;
    let (keyless_address, _proxy) = start_proxy(plain.address, refuse_scripts_without_keys).await?;
    // One node with every slot answers CROSSSLOT and never MOVED.
    let config = format!("cluster-enabled yes\ncluster-port {}", weir_tests::process::free_address().port());
    let slotted = Node::start_with(VALKEY, &config).await?;
    slotted.tell("CLUSTER ADDSLOTSRANGE 0 16383").await?;
    until(true, async || Ok(slotted.ask::<String>("CLUSTER INFO").await?.contains("cluster_state:ok"))).await?;

    let (slotted_address, _proxy) = start_proxy(slotted.address, report_standalone_mode).await?;

    for address in [slotted_address, keyless_address] {
        let rls = start_server(&build_deny_policy("edge"), address).await?;
        let calls = (0..500).map(|index| call("edge", &[&format!("k={}", index % 50), &format!("j={}", index % 50)]));
        let replies = try_join_all(calls.map(|call| rls.send(call))).await?;
        assert_eq!(replies.iter().filter(|reply| reply.overall_code() == Code::Ok).count(), 150, "{address}");
        assert_eq!(rls.metric("weir_store_fallbacks_total", &[]).await?, 0);
    }
    Ok(())
}
