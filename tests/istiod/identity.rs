//! Keys from what Istio has verified.

use anyhow::Result;
use serde_json::json;
use weir_tests::client::Call;
use weir_tests::jwt::{ISSUER, Issuer};
use weir_tests::policy::allow;
use weir_tests::until;

use crate::mesh::{CALLER, INGRESS, Mesh};

/// Puts a new rule in force that allows one request for each key, and waits until it refuses `call`.
async fn exhaust(mesh: &Mesh, targets: &str, fields: &str, call: &Call) -> Result<()> {
    let name = format!("r{}", rand::random::<u32>());
    mesh.apply(targets, &format!("{{name: {name}, {fields}, response: {{ruleHeader: rule}}, {}}}", allow(1))).await?;
    until(format!("test/{name}"), async || Ok(call.send().await?.header("rule").to_owned())).await?;
    mesh.assert_nothing_rejected().await
}

#[tokio::test]
async fn a_caller_cannot_choose_its_address_and_a_gateway_is_believed() -> Result<()> {
    let mesh = Mesh::start().await?;
    let forged = |call: &Call| {
        let names = ["x-forwarded-for", "x-envoy-external-address", "x-weir-peer-address"];
        names.iter().fold(call.clone(), |call, name| call.header(name, "192.0.2.7"))
    };
    for scope in ["Global", "PerProxy"] {
        let fields = format!("scope: {scope}, key: [{{request: ClientIP}}]");
        let (direct, outside) = (mesh.call(CALLER, "checkout.shop/"), mesh.call(INGRESS, "www.shop.example/orders"));
        exhaust(&mesh, "Service/checkout", &fields, &direct).await?;
        assert_eq!(forged(&direct).status().await?, 429, "{scope}");
        // The gateway's open connection serves one more request with the listener's old config.
        until(429, async || outside.status().await).await?;
        for client in [outside.clone().client(21), outside.clone().client(22)] {
            assert_eq!((client.passes(2).await?, forged(&client).status().await?), (1, 429), "{scope}");
        }

        let out = mesh.call(CALLER, "llm.example/");
        exhaust(&mesh, "ServiceEntry/llm", &fields, &out).await?;
        assert_eq!(forged(&out).status().await?, 429, "{scope}");
        assert_eq!(out.client(23).passes(2).await?, 1, "{scope}");
    }
    Ok(())
}

#[tokio::test]
async fn a_principal_is_the_peers_certificate_or_the_calling_workload() -> Result<()> {
    let mesh = Mesh::start().await?;
    let caller = "match: [{principals: [cluster.local/ns/other/sa/caller]}], key: [{request: Principal}]";
    for scope in ["Global", "PerProxy"] {
        for (target, url) in [("Service/checkout", "checkout.shop/"), ("ServiceEntry/llm", "llm.example/")] {
            let call = mesh.call(CALLER, url).header("x-weir-own-principal", "spiffe://cluster.local/ns/a/sa/b");
            exhaust(&mesh, target, &format!("scope: {scope}, {caller}"), &call).await?;
            for path in ["www.shop.example/orders", "www.shop.example/assistant"] {
                assert_eq!(mesh.call(INGRESS, path).passes(3).await?, 3);
            }
        }
    }
    Ok(())
}

#[tokio::test]
async fn claims_come_from_the_token_that_istio_verified() -> Result<()> {
    let (mesh, issuer) = (Mesh::start().await?, Issuer::default());
    let authentication = json!({
        "apiVersion": "security.istio.io/v1", "kind": "RequestAuthentication",
        "metadata": {"name": "login", "namespace": "istio-system"},
        "spec": {"jwtRules": [{"issuer": ISSUER, "jwks": issuer.jwks(), "forwardOriginalToken": true}]},
    });
    mesh.cluster.apply(&authentication.to_string()).await?;
    let fields = "match: [{jwtClaims: [{name: scope, exact: buy}]}], key: [{jwtClaim: sub}]";
    for (target, call) in [
        ("Service/checkout", mesh.call(CALLER, "checkout.shop/")),
        ("IstioGateway/ingress", mesh.call(INGRESS, "www.shop.example/")),
    ] {
        let user =
            |sub, scope| call.clone().header("authorization", issuer.bearer(json!({"sub": sub, "scope": scope})));
        exhaust(&mesh, target, fields, &user("ada", ["look", "buy"])).await?;
        assert_eq!(user("grace", ["look", "buy"]).passes(3).await?, 1);
        assert_eq!(user("ada", ["look", "sell"]).passes(3).await?, 3);
    }
    Ok(())
}
