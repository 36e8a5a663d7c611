//! Matchers, keys and targets.

use anyhow::Result;
use weir_tests::policy::{allow, named, on};

use crate::stack::each;

#[tokio::test]
async fn each_matcher_picks_its_requests_and_no_others() -> Result<()> {
    let items = "{path: {exact: /exact}}, {path: {regex: '/items/[0-9]+'}}, {host: {prefix: api.}},
        {path: {prefix: /orders}, methods: [post, PUT]}, {headers: [{name: X-Plan, prefix: free}]},
        {path: {exact: /anonymous}, headers: [{name: authorization, present: false}]},
        {query: [{name: sort, exact: by price}]}, {clientCIDRs: [127.0.0.8/30]},
        {grpc: {service: shop.v1.Cart, method: Add}}";
    each(&on("checkout", &format!("{{name: one, match: [{items}], {}}}", allow(1))), async |stack| {
        let get = |path| stack.get(path);
        assert_eq!(get("/exact").passes(2).await?, 1);
        for (matching, other) in [
            (get("/exact?x=1"), get("/exact/more")),
            (get("/items/42"), get("/items/42x")),
            (get("/").host("API.example.com"), get("/").host("apiary.example.com")),
            (get("/orders/1").post(""), get("/orders/1")),
            (get("/").header("x-plan", "free-trial"), get("/").header("x-plan", "not-free")),
            (get("/anonymous"), get("/anonymous").header("authorization", "x")),
            (get("/?a=1&sort=by+price"), get("/?resort=by+price")),
            (get("/").client(11), get("/").client(12)),
            (get("/shop.v1.Cart/Add"), get("/shop.v1.Cart/AddAll")),
        ] {
            assert_eq!((matching.status().await?, other.status().await?), (429, 200), "{matching:?}");
        }
        Ok(())
    })
    .await
}

#[tokio::test]
async fn each_part_of_a_key_tells_callers_apart() -> Result<()> {
    let key = "[{header: h}, {query: q}, {cookie: c}, {request: ClientIP}, {request: Path}, {request: Method},
        {request: Host}]";
    each(&on("checkout", &format!("{{name: one, key: {key}, {}}}", allow(1))), async |stack| {
        let get = |path| stack.get(path);
        for call in [
            get("/"),
            get("/").header("h", "1"),
            get("/?q=1"),
            get("/?q=%ff"),
            get("/?q=%fe"),
            get("/").header("cookie", "x=1; c=1"),
            get("/").client(2),
            get("/other"),
            get("/").method("PUT"),
            get("/").host("other"),
        ] {
            assert_eq!(call.passes(2).await?, 1, "{call:?}");
        }
        for same in
            [get("/?q=%31&x=2"), get("//other/"), get("/").http2().header("cookie", "y=2").header("cookie", "c=1")]
        {
            assert_eq!(same.status().await?, 429, "{same:?}");
        }
        Ok(())
    })
    .await
}

#[tokio::test]
async fn a_request_without_its_key_is_skipped_or_denied_when_the_rule_says_so() -> Result<()> {
    let rule = |choice| format!("{{name: one, key: [{{header: key}}], onMissingKey: {choice}, {}}}", allow(1));
    each(&(on("checkout", &rule("Skip")) + &on("catalog", &rule("Deny"))), async |stack| {
        for keyless in [stack.get("/"), stack.get("/").header("key", "")] {
            assert_eq!(keyless.passes(3).await?, 3);
            let denied = keyless.host("catalog").send().await?;
            assert_eq!((denied.status, denied.header("retry-after")), (429, ""));
            assert!(denied.body.contains("lacks the key"), "{denied:?}");
        }
        for host in ["checkout", "catalog"] {
            assert_eq!(stack.get("/").host(host).header("key", "a").passes(3).await?, 1);
        }
        Ok(())
    })
    .await
}

#[tokio::test]
async fn a_rule_takes_its_policys_mode_unless_it_has_its_own() -> Result<()> {
    let firm = format!("{{name: firm, mode: Enforce, match: [{{grpc: {{method: Add}}}}], {}}}", allow(2));
    let rules = format!("[{{name: trial, {}}}, {firm}]", allow(1));
    let fields = format!("targetRefs: [{{kind: Service, name: checkout}}], mode: Shadow, rules: {rules}");
    each(&named("checkout", &fields), async |stack| {
        assert_eq!(stack.get("/shop.v1.Cart/List").passes(4).await?, 4);
        assert_eq!(stack.get("/shop.v1.Cart/Add").passes(4).await?, 2);
        Ok(())
    })
    .await
}

#[tokio::test]
async fn all_the_hostnames_of_a_target_share_its_limit() -> Result<()> {
    each(&on("catalog", &format!("{{name: all, {}}}", allow(3))), async |stack| {
        assert_eq!(stack.get("/").host("catalog").passes(2).await?, 2);
        assert_eq!(stack.get("/").host("catalog.shop.svc.cluster.local:80").passes(2).await?, 1);
        Ok(())
    })
    .await
}

#[tokio::test]
async fn targets_share_a_limit_unless_it_is_keyed_by_target() -> Result<()> {
    let targets =
        "[{kind: Service, name: checkout}, {kind: HTTPRoute, name: catalog}, {kind: Service, name: payments}]";
    for (key, wanted) in [("", [5, 0, 0]), ("key: [{request: Target}],", [5, 5, 5])] {
        let policy = named("all", &format!("targetRefs: {targets}, rules: [{{name: all, {key} {}}}]", allow(5)));
        each(&policy, async |stack| {
            for (host, passes) in ["checkout", "catalog", "payments"].into_iter().zip(wanted) {
                assert_eq!(stack.get("/").host(host).passes(7).await?, passes, "{host} {key}");
            }
            Ok(())
        })
        .await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_route_with_no_policy_makes_no_call_and_one_with_two_makes_one() -> Result<()> {
    let rules = format!("targetRefs: [{{kind: Service, name: checkout}}], rules: [{{name: same, {}}}]", allow(9));
    each(&(named("first", &rules) + &named("second", &rules)), async |stack| {
        assert_eq!(stack.get("/").host("catalog").passes(20).await?, 20);
        assert_eq!(stack.get("/").passes(10).await?, 9);
        assert_eq!(stack.metric("weir_checks_total", &[]).await?, 10);
        assert_eq!(stack.metric("weir_reports_total", &[]).await?, 0);
        Ok(())
    })
    .await
}

#[tokio::test]
async fn a_new_number_or_path_needs_no_new_envoy_config() -> Result<()> {
    let policy =
        |path, count| on("checkout", &format!("{{name: a, match: [{{path: {{prefix: {path}}}}}], {}}}", allow(count)));
    each(&policy("/old", 5), async |stack| {
        assert_eq!(stack.get("/old").passes(6).await?, 5);
        stack.folder.edit(&stack.server, &policy("/new", 8)).await?;
        assert_eq!((stack.get("/old").passes(6).await?, stack.get("/new").passes(6).await?), (6, 3));
        Ok(())
    })
    .await
}

#[tokio::test]
async fn a_rule_that_is_newer_than_the_proxys_config_refuses_nobody_and_is_counted() -> Result<()> {
    let old = format!("{{name: old, {}}}", allow(5));
    let keyed = format!("{{name: keyed, key: [{{header: key}}], onMissingKey: Deny, {}}}", allow(1));
    let new = format!("{old}, {keyed}, {{name: slots, limits: [{{concurrency: {{max: 1}}}}]}}");
    each(&on("checkout", &old), async |stack| {
        stack.folder.edit(&stack.server, &on("checkout", &new)).await?;
        assert_eq!(stack.get("/").header("key", "a").passes(7).await?, 5);
        assert_eq!(stack.metric("weir_evaluation_errors_total", &["stale_proxy"]).await?, 14);
        Ok(())
    })
    .await
}

#[tokio::test]
async fn names_and_values_with_quotes_and_percent_signs_stay_text() -> Result<()> {
    let (name, value) = ("x-%'`|&$", r#"%REQ(a)% "] || true \ {{x}}"#);
    for scope in ["Global", "PerProxy"] {
        let rule = format!(
            "{{name: odd, scope: {scope}, match: [{{headers: [{{name: {name:?}, exact: {value:?}}}]}}], {},
              key: [{{header: {name:?}}}, {{jwtClaim: {value:?}}}],
              response: {{body: {value:?}, headers: [{{name: x-note, value: {value:?}}}]}}}}",
            allow(1)
        );
        each(&on("checkout", &rule), async |stack| {
            assert_eq!(stack.get("/").header(name, "other").passes(3).await?, 3);
            assert_eq!(stack.get("/").header(name, value).status().await?, 200);
            let refusal = stack.get("/").header(name, value).send().await?;
            assert_eq!((refusal.status, &*refusal.body, refusal.header("x-note")), (429, value, value), "{scope}");
            Ok(())
        })
        .await?;
    }
    Ok(())
}
