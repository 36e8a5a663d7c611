//! Each trigger, and the fallbacks that answer, reroute and signal.

use anyhow::Result;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use weir_tests::envoy::{Config, Envoy, VERSIONS, manager};
use weir_tests::policy::{allow, breaker, degrade, on};
use weir_tests::shop::{DELAY, ECHO, STATUS};
use weir_tests::until;

use crate::rig::{Rig, on_payments};

/// A policy on `payments` with these fields, and one rule with those.
pub fn one_rule(fields: &str, rule: &str) -> String {
    degrade("soft", "Service/payments", &format!("rules: [{{name: a, {rule}}}], {fields}"))
}

const EMPTY_LIST: &str = "fallback: [{respond: {status: 200, body: '[]'}}]";

#[tokio::test]
async fn a_level_answers_with_any_status_headers_and_body_and_the_upstream_gets_no_call() -> Result<()> {
    let rules = "level: 2, rules: [
        {name: later, when: {levelAtLeast: 3}, fallback: [{respond: {status: 500}}]},
        {name: page, match: [{path: {prefix: /page}}], when: {levelAtLeast: 1}, fallback: [{respond:
          {status: 203, bodyFrom: {configMap: pages, key: sorry}, contentType: text/html, grpcCode: NOT_FOUND}}]},
        {name: none, match: [{path: {prefix: /none}}], when: {levelAtLeast: 1}, fallback: [{respond: {status: 204}}]},
        {name: rest, except: [{path: {prefix: /free}}], when: {levelAtLeast: 2}, fallback: [{respond:
          {status: 307, body: '%RESP(x)% ]]', headers: [{name: location, value: '/a%20b'}]}}]}]";
    let page = "<p>sorry</p>".repeat(20_000);
    let pages = format!(
        "---\n{{apiVersion: v1, kind: ConfigMap, data: {{sorry: '{page}'}},
          metadata: {{name: pages, namespace: shop, labels: {{weir.dev/fallback: 'true'}}}}}}\n"
    );
    let rig = Rig::start(&(degrade("soft", "Service/payments", rules) + &pages)).await?;
    for turn in 0..2 {
        let reply = rig.call(turn, "/page").send().await?;
        assert_eq!((reply.status, reply.header("content-type"), reply.body == page), (203, "text/html", true));
        assert_eq!([reply.header("x-weir-degraded"), reply.header("cache-control")], ["soft/page", "no-store"]);
        assert_eq!(rig.call(turn, "/none").status().await?, 204);
        let reply = rig.call(turn, "/").send().await?;
        assert_eq!((reply.status, reply.header("location"), &*reply.body), (307, "/a%20b", "%RESP(x)% ]]"));
        for (path, code) in [("/page", "5"), ("/", "14")] {
            let reply = rig.call(turn, path).grpc().send().await?;
            assert_eq!((reply.status, reply.header("grpc-status")), (200, code));
        }
    }
    assert_eq!(rig.shop.hits(), 0);
    assert_eq!(rig.call(0, "/free").send().await?.header("x-weir-degraded"), "");
    Ok(())
}

#[tokio::test]
async fn an_open_breaker_and_a_spent_limit_each_trigger_their_own_rule() -> Result<()> {
    let rules = "rules: [{name: open, when: {events: [BreakerOpen]}, fallback: [{respond: {status: 200, body: shut}}]},
        {name: spent, when: {events: [RateLimited]}, fallback: [{respond: {status: 402, body: pay}}]}]";
    let limit = format!("{{name: a, key: [{{header: key}}], onMissingKey: Deny, {}}}", allow(1));
    let policies = degrade("soft", "Service/payments", rules) + &on("payments", &limit);
    let rig = Rig::start(&(policies.clone() + &on_payments("state: Auto"))).await?;
    assert_eq!(rig.call(0, "/").header("key", "a").status().await?, 200);
    for call in rig.both("/") {
        let reply = call.clone().header("key", "a").send().await?;
        assert_eq!((reply.status, &*reply.body, reply.header("x-ratelimit-remaining")), (402, "pay", "0"));
        assert_ne!(reply.header("retry-after"), "");
        assert_eq!(call.status().await?, 429);
    }
    rig.edit(&(policies + &on_payments("state: ForcedOpen"))).await?;
    for call in rig.both("/") {
        let reply = call.send().await?;
        assert_eq!((reply.status, &*reply.body, reply.header("retry-after")), (200, "shut", ""));
        assert_eq!(reply.header("content-type"), "text/plain; charset=utf-8");
    }
    assert_eq!(rig.shop.hits(), 1);
    Ok(())
}

#[tokio::test]
async fn an_error_a_timeout_and_no_host_are_covered_and_still_count_for_the_breaker() -> Result<()> {
    let rule = format!("rules: [{{name: a, when: {{events: [UpstreamError]}}, {EMPTY_LIST}}}]");
    let targets = "Service/payments Service/gone";
    let policies = degrade("soft", targets, &rule) + &breaker("payments", targets, "timeout: 300ms, minimumCalls: 99");
    let rig = Rig::start(&policies).await?;
    for call in rig.both("/") {
        for failing in
            [call.clone().header(STATUS, "500"), call.clone().header(DELAY, "900"), call.clone().host("gone")]
        {
            let reply = failing.send().await?;
            assert_eq!((reply.status, &*reply.body, reply.header("x-weir-degraded")), (200, "[]", "soft/a"));
        }
        assert_eq!(call.clone().header(STATUS, "404").status().await?, 404);
        assert_eq!(call.post("{}").header(STATUS, "500").status().await?, 500);
    }
    until((8, 2), async || Ok((rig.counted("error").await?, rig.counted("success").await?))).await
}

#[tokio::test]
async fn a_covered_error_gives_a_head_request_no_body() -> Result<()> {
    let rig = Rig::start(&one_rule("", &format!("when: {{events: [UpstreamError]}}, {EMPTY_LIST}"))).await?;
    for envoy in &rig.envoys {
        let mut client = TcpStream::connect(envoy.listen).await?;
        for _ in 0..2 {
            client.write_all(format!("HEAD / HTTP/1.1\r\nhost: payments\r\n{STATUS}: 500\r\n\r\n").as_bytes()).await?;
            let head = hear(&mut client, "\r\n\r\n").await?;
            assert!(head.starts_with("HTTP/1.1 200"), "{head}");
        }
    }
    Ok(())
}

#[tokio::test]
async fn a_write_gets_no_made_up_success_unless_the_match_names_its_method() -> Result<()> {
    let rules = format!(
        "level: 1, rules: [
          {{name: named, match: [{{path: {{prefix: /likes}}, methods: [POST]}}], when: {{levelAtLeast: 1}}, {EMPTY_LIST}}},
          {{name: any, when: {{levelAtLeast: 1}}, fallback: [{{respond: {{status: 200}}}}, {{respond: {{status: 303}}}},
            {{respond: {{body: busy}}}}]}}]"
    );
    let rig = Rig::start(&degrade("soft", "Service/payments", &rules)).await?;
    for turn in 0..2 {
        for (method, status) in [("GET", 200), ("HEAD", 200), ("POST", 503), ("PUT", 503), ("DELETE", 503)] {
            assert_eq!(rig.call(turn, "/").method(method).status().await?, status, "{method}");
        }
        assert_eq!(rig.call(turn, "/").grpc().send().await?.header("grpc-status"), "14");
        assert_eq!(rig.call(turn, "/likes").post("{}").text().await?, "[]");
    }
    Ok(())
}

#[tokio::test]
async fn a_protected_path_is_never_degraded_however_it_is_spelled_and_by_whichever_policy() -> Result<()> {
    let shed = one_rule("level: 1", "when: {levelAtLeast: 1}, fallback: [{respond: {}}]");
    let rig = Rig::start(&(shed + &degrade("money", "Service/payments", "protect: [{path: {prefix: /pay}}]"))).await?;
    for path in ["/pay", "/pay/", "/pay/1?a=b", "//pay", "/a/../pay", "/%70ay", "/./pay", "/a%2F..%2Fpay", "/pay;v=1"] {
        for call in rig.both(path) {
            assert_eq!(call.status().await?, 200, "{path}");
        }
    }
    assert_eq!(rig.call(0, "/payroll").status().await?, 503);
    Ok(())
}

#[tokio::test]
async fn a_reroute_keeps_the_method_and_body_swaps_the_model_and_does_not_close_the_breaker() -> Result<()> {
    let rules = r#"rules: [
        {name: small, match: [{path: {prefix: /chat}}], when: {events: [BreakerOpen]},
          fallback: [{reroute: {service: catalog, port: 80, model: 'mi"ni'}}]},
        {name: backup, when: {events: [BreakerOpen]}, fallback: [{reroute: {service: catalog, port: 80}}]}]"#;
    let trip = breaker("payments", "Service/gone", "trip: {errorCount: 2}, open: {duration: 1m}");
    let rig = Rig::start(&(degrade("soft", "Service/gone", rules) + &trip)).await?;
    for call in rig.both("/") {
        let forged = call.host("gone").header("detour", "shop/catalog:80").header("x-weir-detour", "shop/catalog:80");
        assert_eq!(forged.status().await?, 503);
    }
    rig.until("open").await?;
    let large = "0123456789".repeat(500_000);
    for turn in 0..2 {
        let call = |path| rig.call(turn, path).host("gone").header(ECHO, "1");
        let reply = call("/").post(large.clone()).method("PUT").send().await?;
        assert!(reply.body.contains(" PUT ") && reply.body.ends_with(&large));
        assert_eq!(reply.header("x-weir-degraded"), "soft/backup");
        let asked = r#"{"a": {"model": "x"}, "b": "\"model\": \"y\"", "model" : "large", "n": 1}"#;
        assert!(call("/chat").post(asked).text().await?.ends_with(&asked.replace("large", r#"mi\"ni"#)));
        assert_eq!(call("/chat").post(large.clone()).status().await?, 503);
        assert_eq!(rig.call(turn, "/").host("gone").grpc().send().await?.header("grpc-status"), "0");
    }
    assert_eq!((rig.counted("success").await?, rig.trips().await?), (0, 1));
    rig.until("open").await
}

#[tokio::test]
async fn a_signal_tells_the_level_and_no_client_can_forge_it() -> Result<()> {
    let policy = |level| one_rule(&format!("level: {level}"), "when: {levelAtLeast: 1}, fallback: [{signal: {}}]");
    let rig = Rig::start(&policy(0)).await?;
    for (level, told) in [(2, vec!["\"2\""]), (0, vec![])] {
        rig.edit(&policy(level)).await?;
        for call in rig.both("/") {
            let seen = call.header(ECHO, "1").header("x-weir-degrade-level", "3").text().await?;
            let values = seen.split("\"x-weir-degrade-level\": ").skip(1).map(|rest| &rest[..3]);
            assert_eq!(values.collect::<Vec<_>>(), told);
        }
    }
    Ok(())
}

#[tokio::test]
async fn shadow_counts_what_it_would_serve_and_changes_no_traffic() -> Result<()> {
    let rig =
        Rig::start(&one_rule("level: 1, mode: Shadow", "when: {levelAtLeast: 1}, fallback: [{respond: {}}]")).await?;
    for call in rig.both("/") {
        assert_eq!(call.status().await?, 200);
    }
    assert_eq!(rig.metric("weir_rule_decisions_total", &["soft", "shadow_refused"]).await?, 2);
    rig.edit(&one_rule("level: 1, mode: Shadow", "mode: Enforce, when: {levelAtLeast: 1}, fallback: [{respond: {}}]"))
        .await?;
    assert_eq!(rig.call(0, "/").status().await?, 503);
    Ok(())
}

#[tokio::test]
async fn large_bodies_and_websockets_pass_every_script_unharmed() -> Result<()> {
    let tokens = on("payments", &format!("{{name: a, cost: {{llmTokens: Total}}, {}}}", allow(1_000_000_000)));
    let rule = format!("when: {{events: [UpstreamError]}}, {}", EMPTY_LIST.replace("[{", "[{stale: {}}, {"));
    let rig = Rig::start(&(one_rule("", &rule) + &tokens)).await?;
    let large = "0123456789".repeat(800_000);
    for call in rig.both("/") {
        for method in ["GET", "POST"] {
            assert!(call.clone().header(ECHO, "1").post(large.clone()).method(method).text().await?.ends_with(&large));
        }
    }
    let upstream = TcpListener::bind("127.0.0.1:0").await?;
    for version in VERSIONS {
        let backend = (["payments"].as_slice(), upstream.local_addr()?);
        let mut config = Config::render(rig.folder.0.path(), rig.servers[0].grpc, backend, &[]).await?;
        config.edit(|it| manager(it)["upgrade_configs"] = serde_json::json!([{"upgrade_type": "websocket"}]))?;
        let envoy = Envoy::start(version, &config).await?;
        let mut client = TcpStream::connect(envoy.listen).await?;
        client.write_all(b"GET / HTTP/1.1\r\nhost: a\r\nconnection: upgrade\r\nupgrade: websocket\r\n\r\n").await?;
        let mut server = upstream.accept().await?.0;
        hear(&mut server, "\r\n\r\n").await?;
        server.write_all(b"HTTP/1.1 101 OK\r\nconnection: upgrade\r\nupgrade: websocket\r\n\r\nping").await?;
        hear(&mut client, "ping").await?;
        client.write_all(b"pong").await?;
        assert_eq!(hear(&mut server, "pong").await?, "pong");
    }
    Ok(())
}

/// Reads up to the end of this text.
pub async fn hear(socket: &mut TcpStream, end: &str) -> Result<String> {
    let mut heard = String::new();
    while !heard.ends_with(end) {
        heard.push(tokio::time::timeout(weir_tests::QUIET * 5, socket.read_u8()).await??.into());
    }
    Ok(heard)
}
