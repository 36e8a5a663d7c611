//! A client cannot escape a limit by how it writes the request.

use anyhow::Result;
use weir_tests::policy::{allow, on};

use crate::stack::{each, each_with};

/// Envoy itself counts the second.
const SCOPES: [&str; 2] = ["Global", "PerProxy"];

/// Runs a test on one rule that allows a single request, in each scope.
async fn each_scope(fields: &str, test: impl AsyncFn(&mut crate::stack::Stack) -> Result<()>) -> Result<()> {
    for scope in SCOPES {
        println!("with scope {scope}");
        each(&on("checkout", &format!("{{name: one, scope: {scope}, {fields}, {}}}", allow(1))), &test).await?;
    }
    Ok(())
}

#[tokio::test]
async fn no_spelling_of_a_path_escapes_its_limit() -> Result<()> {
    each_scope("match: [{path: {prefix: /a/b}}]", async |stack| {
        assert_eq!(stack.get("/a/b").passes(2).await?, 1);
        let spellings = "//a/b /a//b /c/../a/b /%61/b /a/b;x=1 /a;x=1/b /a%2Fb /a/./b /a/b/ /a/b/c /a/b?x \
                         /c/%2e%2e/a/b /c/..;/a/b /c%2f..%2fa/b /a%5Cb /a/b/..%2Fc /a\\b";
        for path in spellings.split_whitespace() {
            assert_eq!(stack.get(path).status().await?, 429, "{path}");
        }
        for path in ["/a", "/a/bc", "/c/a/b", "/c?/a/b"] {
            assert_eq!(stack.get(path).status().await?, 200, "{path}");
        }
        Ok(())
    })
    .await
}

#[tokio::test]
async fn no_spelling_of_a_path_hides_behind_an_exception() -> Result<()> {
    each_scope("except: [{path: {prefix: /health}}]", async |stack| {
        assert_eq!(stack.get("/orders").passes(2).await?, 1);
        assert_eq!(stack.get("/health/live").status().await?, 200);
        for path in
            ["/health/../orders", "/health/..;/orders", "/health/..%2Forders", "/orders/..%2Fhealth", "/healthy"]
        {
            assert_eq!(stack.get(path).status().await?, 429, "{path}");
        }
        Ok(())
    })
    .await
}

#[tokio::test]
async fn a_missing_or_empty_key_shares_one_bucket() -> Result<()> {
    each_scope("key: [{header: x-api-key}]", async |stack| {
        assert_eq!(stack.get("/").passes(2).await?, 1);
        assert_eq!(stack.get("/").header("x-api-key", "").status().await?, 429);
        assert_eq!(stack.get("/").header("x-api-key", "a").passes(2).await?, 1);
        Ok(())
    })
    .await
}

#[tokio::test]
async fn repeating_a_key_header_makes_no_new_key() -> Result<()> {
    each_scope("key: [{header: x-api-key}]", async |stack| {
        let with = |keys: &[&str]| keys.iter().fold(stack.get("/"), |call, key| call.header("x-api-key", key));
        assert_eq!((with(&["a"]).passes(2).await?, with(&[]).passes(2).await?), (1, 1));
        for keys in [["a", "a"].as_slice(), &["a", "b"], &["c", "a"], &["d", "a", "e"], &["", "a"], &["a"; 40]] {
            assert_eq!(with(keys).status().await?, 429, "{keys:?}");
        }
        Ok(())
    })
    .await
}

#[tokio::test]
async fn repeating_a_matched_header_does_not_dodge_the_rule() -> Result<()> {
    let fields = "match: [{headers: [{name: plan, exact: free}]}], except: [{headers: [{name: role, exact: staff}]}]";
    each_scope(fields, async |stack| {
        let free = stack.get("/").header("plan", "free");
        assert_eq!(free.passes(2).await?, 1);
        assert_eq!(free.clone().header("role", "staff").status().await?, 200);
        for call in [
            free.clone().header("plan", "paid"),
            stack.get("/").header("plan", b"\xff").header("plan", "free"),
            free.clone().header("role", "guest").header("role", "staff"),
            free.clone().header("role", b"\xff"),
        ] {
            assert_eq!(call.status().await?, 429, "{call:?}");
        }
        Ok(())
    })
    .await
}

#[tokio::test]
async fn no_header_value_makes_the_check_fail_open() -> Result<()> {
    each_scope("key: [{header: x-api-key}]", async |stack| {
        let long = vec![b'k'; 59_000];
        let odd: [&[u8]; 8] = [b"\xff", b"\xc3\x28", "é".as_bytes(), b"%REQ(x)%", b"\"'\\{}", b",,,", b"a\tb", &long];
        for value in odd {
            let call = stack.get("/").header("x-api-key", value);
            assert!(call.passes(3).await? <= 1, "{:?}", String::from_utf8_lossy(&value[..value.len().min(20)]));
        }
        assert_eq!(stack.envoy.stat("ratelimit.error").await?, 0);
        Ok(())
    })
    .await
}

#[tokio::test]
async fn headers_that_speak_for_envoy_or_weir_change_nothing() -> Result<()> {
    each_scope("key: [{request: ClientIP}]", async |stack| {
        assert_eq!(stack.get("/").passes(2).await?, 1);
        for (name, value) in [
            ("x-forwarded-for", "192.0.2.7"),
            ("x-forwarded-for", "not an address"),
            ("x-envoy-external-address", "192.0.2.8"),
            ("x-envoy-internal", "true"),
            ("x-envoy-upstream-rq-timeout-ms", "1"),
            ("grpc-timeout", "1n"),
            ("x-weir-target", "shop/Service/catalog"),
            ("x-weir-refusal", "0"),
        ] {
            assert_eq!(stack.get("/").header(name, value).status().await?, 429, "{name}");
        }
        assert_eq!(stack.get("/").client(2).passes(2).await?, 1);
        Ok(())
    })
    .await
}

#[tokio::test]
async fn behind_a_trusted_hop_each_client_has_its_own_bucket_and_cannot_forge_another() -> Result<()> {
    let policy = on("checkout", &format!("{{name: one, key: [{{request: ClientIP}}], {}}}", allow(1)));
    each_with(
        &policy,
        &["--trusted-hops=1"],
        |_| Ok(()),
        async |stack| {
            for (forwarded, status) in [
                ("192.0.2.1", 200),
                ("192.0.2.2", 200),
                ("198.51.100.9, 192.0.2.1", 429),
                ("::ffff:192.0.2.2", 429),
                ("2001:db8:0:1::1", 200),
                ("2001:db8:0:1:ffff::2", 429),
                ("2001:db8:0:2::1", 200),
            ] {
                assert_eq!(stack.get("/").header("x-forwarded-for", forwarded).status().await?, status, "{forwarded}");
            }
            Ok(())
        },
    )
    .await
}

#[tokio::test]
async fn a_port_capitals_or_a_final_dot_make_no_other_host() -> Result<()> {
    let rule =
        format!("{{name: one, match: [{{host: {{exact: catalog.shop}}}}], key: [{{request: Host}}], {}}}", allow(1));
    each(&on("catalog", &rule), async |stack| {
        assert_eq!(stack.get("/").host("catalog.shop").passes(2).await?, 1);
        for host in ["catalog.shop:8080", "CATALOG.Shop", "catalog.shop.", "Catalog.shop.:1"] {
            assert_eq!(stack.get("/").host(host).status().await?, 429, "{host}");
        }
        Ok(())
    })
    .await
}
