//! Keys and matchers that rest on what Envoy has verified: JWT claims and client certificates.

use std::net::SocketAddr;

use anyhow::Result;
use serde_json::{Value, json};
use weir_tests::client::Call;
use weir_tests::envoy::Config;
use weir_tests::jwt::{ISSUER, Issuer};
use weir_tests::pki::{Authority, Identity};
use weir_tests::policy::{allow, on};
use weir_tests::process::free_address;

use crate::stack::{Stack, each_with, insert_filter};

/// Adds the filter that docs/envoy.md gives.
async fn each_with_jwt(policies: &str, issuer: &Issuer, test: impl AsyncFn(&mut Stack) -> Result<()>) -> Result<()> {
    let page = std::fs::read_to_string(weir_tests::checkout("docs/envoy.md"))?;
    let [mut filter]: [serde_json::Value; 1] =
        serde_yaml::from_str(page.split("```").find_map(|it| it.strip_prefix("yaml\n")).unwrap())?;
    let config = &mut filter["typed_config"];
    assert_eq!(config["providers"]["login"]["issuer"], ISSUER);
    config["providers"]["login"]["local_jwks"] = json!({"inline_string": issuer.jwks()});
    // So that a forged token reaches Weir.
    let requires = &mut config["rules"][0]["requires"];
    *requires = json!({"requires_any": {"requirements": [requires.take(), {"allow_missing_or_failed": {}}]}});
    each_with(policies, &[], |config| config.edit(|config| insert_filter(config, filter.clone())), test).await
}

#[tokio::test]
async fn each_verified_claim_has_its_own_bucket_and_a_forged_one_has_none() -> Result<()> {
    let issuer = Issuer::default();
    for scope in ["Global", "PerProxy"] {
        let rule = format!("{{name: a, scope: {scope}, key: [{{jwtClaim: id}}], {}}}", allow(1));
        each_with_jwt(&on("checkout", &rule), &issuer, async |stack| {
            for id in [json!("ada"), json!("grace"), json!(123_456_781), json!(123_456_782), json!(true)] {
                let call = stack.get("/").header("authorization", issuer.bearer(json!({"id": id})));
                assert_eq!(call.passes(2).await?, 1, "{scope} {id}");
            }
            assert_eq!(stack.get("/").passes(2).await?, 1);
            for keyless in [Issuer::default().bearer(json!({"id": "new"})), issuer.bearer(json!({"other": "x"}))] {
                assert_eq!(stack.get("/").header("authorization", keyless).status().await?, 429, "{scope}");
            }
            for id in [json!(["a"]), json!({"a": 1}), json!(null), json!(1e300)] {
                let call = stack.get("/").header("authorization", issuer.bearer(json!({"id": id})));
                assert_eq!(call.status().await?, 429, "{scope} {id}");
            }
            Ok(())
        })
        .await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_claim_is_matched_as_text_a_number_a_flag_or_a_list() -> Result<()> {
    let issuer = Issuer::default();
    let items = "[{jwtClaims: [{name: plan, exact: free}]}, {jwtClaims: [{name: tier, exact: '1'}]}]";
    let after = |others: usize, last| [vec!["other"; others], vec![last]].concat();
    let except = "[{jwtClaims: [{name: staff, exact: 'true'}]}, {jwtClaims: [{name: groups, exact: admins}]}]";
    let rule = format!("{{name: a, match: {items}, except: {except}, {}}}", allow(1));
    each_with_jwt(&on("checkout", &rule), &issuer, async |stack| {
        for (claims, status) in [
            (json!({"plan": "free"}), 200),
            (json!({"plan": "free"}), 429),
            (json!({"plan": "paid"}), 200),
            (json!({"plan": ["trial", "free"]}), 429),
            (json!({"plan": ["trial", "paid"]}), 200),
            (json!({"plan": after(63, "free")}), 429),
            (json!({"plan": after(63, "paid")}), 200),
            // The list is too long to be sent whole, so it might match.
            (json!({"plan": after(64, "paid")}), 429),
            (json!({"tier": 1}), 429),
            (json!({"tier": 1, "staff": true}), 200),
            (json!({"tier": 1, "staff": false}), 429),
            (json!({"tier": 1, "groups": ["users", "admins"]}), 200),
            (json!({"tier": 1, "groups": ["users, admins"]}), 429),
        ] {
            let call = stack.get("/").header("authorization", issuer.bearer(claims.clone()));
            assert_eq!(call.status().await?, status, "{claims}");
        }
        Ok(())
    })
    .await
}

pub fn tls(side: &str, authority: &Authority, own: &Identity) -> Value {
    let inline = |text: &str| json!({"inline_string": text});
    json!({"name": "tls", "typed_config": {
        "@type": format!("type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.{side}TlsContext"),
        "common_tls_context": {
            "tls_params": {"tls_maximum_protocol_version": "TLSv1_3"},
            "tls_certificates": [{"certificate_chain": inline(&own.certificate), "private_key": inline(&own.key)}],
            "validation_context": {"trusted_ca": inline(&authority.pem())},
        },
    }})
}

/// Turns on mTLS, and gives each caller a plain port that leads in under its certificate, as a sidecar would.
fn add_callers(config: &mut Config, callers: &[(&str, SocketAddr)]) -> Result<()> {
    let authority = Authority::new()?;
    let socket = |at: SocketAddr| json!({"socket_address": {"address": at.ip(), "port_value": at.port()}});
    let server = tls("Downstream", &authority, &authority.issue("cluster.local/ns/shop/sa/checkout")?);
    config
        .edit(|config| config["static_resources"]["listeners"][0]["filter_chains"][0]["transport_socket"] = server)?;
    for &(account, port) in callers {
        let endpoints = json!([{"lb_endpoints": [{"endpoint": {"address": socket(config.listen)}}]}]);
        let cluster = json!({
            "name": account,
            "load_assignment": {"cluster_name": account, "endpoints": endpoints},
            "transport_socket": tls("Upstream", &authority, &authority.issue(&format!("cluster.local/ns/shop/sa/{account}"))?),
        });
        let proxy = json!({"name": "tcp", "typed_config": {
            "@type": "type.googleapis.com/envoy.extensions.filters.network.tcp_proxy.v3.TcpProxy",
            "stat_prefix": account, "cluster": account,
        }});
        let listener = json!({"address": socket(port), "filter_chains": [{"filters": [proxy]}]});
        config.edit(|config| {
            config["static_resources"]["clusters"].as_array_mut().unwrap().push(cluster);
            config["static_resources"]["listeners"].as_array_mut().unwrap().push(listener);
        })?;
    }
    Ok(())
}

#[tokio::test]
async fn each_principal_has_its_own_bucket_and_can_be_excepted() -> Result<()> {
    let callers = ["cart", "search", "admin"].map(|account| (account, free_address()));
    for (scope, admin) in [("Global", "'*/sa/adm*'"), ("PerProxy", "cluster.local/ns/shop/sa/admin")] {
        let fields = format!("scope: {scope}, key: [{{request: Principal}}], except: [{{principals: [{admin}]}}]");
        let policy = on("checkout", &format!("{{name: a, {fields}, {}}}", allow(1)));
        each_with(
            &policy,
            &[],
            |config| add_callers(config, &callers),
            async |_| {
                for ((account, port), passes) in callers.into_iter().zip([1, 1, 3]) {
                    assert_eq!(Call::get(port, "/").passes(3).await?, passes, "{scope} {account}");
                }
                Ok(())
            },
        )
        .await?;
    }
    Ok(())
}
