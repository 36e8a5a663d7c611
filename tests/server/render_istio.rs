//! `weir render istio`, which shows what the operator writes and what it cannot serve.

use std::collections::BTreeSet;

use anyhow::Result;
use serde_json::Value;
use weir_tests::istio::{fixture, patches, render, whole_fixture};
use weir_tests::pki::Authority;
use weir_tests::policy::{allow, degrade, targeting};
use weir_tests::weir::Folder;

/// Each belongs to Envoy's core, or to an extension that istio/proxy's `extensions_build_config.bzl` has in every
/// release from 1.28 to 1.31. Stock Envoy has more, and istio-proxy would reject the whole listener for one of those.
const IN_ISTIO_PROXY: [&str; 13] = [
    "envoy.config.route.v3.FilterAction",
    "envoy.config.route.v3.FilterConfig",
    "envoy.extensions.access_loggers.filters.cel.v3.ExpressionFilter",
    "envoy.extensions.filters.http.header_mutation.v3.HeaderMutation",
    "envoy.extensions.filters.http.header_mutation.v3.HeaderMutationPerRoute",
    "envoy.extensions.filters.http.local_ratelimit.v3.LocalRateLimit",
    "envoy.extensions.filters.http.lua.v3.Lua",
    "envoy.extensions.filters.http.ratelimit.v3.RateLimit",
    "envoy.extensions.filters.http.ratelimit.v3.RateLimitPerRoute",
    "envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager",
    "envoy.extensions.rate_limit_descriptors.expr.v3.Descriptor",
    "envoy.extensions.transport_sockets.tls.v3.UpstreamTlsContext",
    "envoy.extensions.upstreams.http.v3.HttpProtocolOptions",
];

#[tokio::test]
async fn the_fixtures_render_as_the_golden_files() -> Result<()> {
    let (filters, warnings) = render(&whole_fixture()?, &[]).await?;
    assert_eq!(warnings, "");
    insta::assert_debug_snapshot!(
        "istio_objects",
        filters.iter().map(|it| it["metadata"]["name"].as_str().unwrap()).collect::<Vec<_>>()
    );
    for mut filter in filters {
        // The golden file for plain Envoy has all the status mappers.
        for patch in filter["spec"]["configPatches"].as_array_mut().unwrap() {
            if let Some(Value::Array(mappers)) =
                patch.pointer_mut("/patch/value/typed_config/local_reply_config/mappers")
            {
                mappers.truncate(2);
            }
        }
        insta::assert_snapshot!(filter["metadata"]["name"].as_str().unwrap(), serde_yaml::to_string(&filter)?);
    }
    Ok(())
}

#[tokio::test]
async fn every_type_is_one_that_istio_proxy_compiles_in() -> Result<()> {
    let folder = Folder::with("")?;
    folder.write("ca.crt", Authority::new()?.pem())?;
    let ca = format!("--weir-ca={}", folder.0.path().join("ca.crt").display());
    let text = Value::from(render(&whole_fixture()?, &[&ca, "--weir-mtls"]).await?.0).to_string();
    let types: BTreeSet<_> =
        text.split("type.googleapis.com/").skip(1).filter_map(|rest| rest.split('"').next()).collect();
    assert_eq!(types, IN_ISTIO_PROXY.into());
    Ok(())
}

/// A case to a line: the target, the start of the warning, and the objects to add to the mesh.
const UNSERVED: &str = "
Service/none | TargetNotFound: it does not exist |
Service/checkout/none | TargetNotFound: it has no port |
HTTPRoute/catalog/none | TargetNotFound: it has no rule |
Gateway/ingress | TargetNotFound: it does not exist in namespace shop; for Istio's Gateway |
Service/checkout/tcp-db | Unsupported: it has no HTTP port |
ServiceEntry/llm/https | Unsupported: it has no HTTP port |
Service/x | Unsupported: it has no HTTP port | Service x {selector: {a: b}, ports: [{port: 3306}, {port: 80, appProtocol: https}]}
Service/x | Unsupported: it selects no pods | Service x {externalName: a.example, ports: [{port: 80}]}
Service/x | NotAttached: no pod has the targetPort | Service x {selector: {a: b}, ports: [{port: 80, targetPort: web}]}
Service/x | Unsupported: it is in ambient mode | Service x,labels:{istio.io/use-waypoint:_w} {selector: {a: b}, ports: [{port: 80}]}
Service/cart | Unsupported: it is in ambient mode | Pod x,labels:{app:_cart},annotations:{ambient.istio.io/redirection:_enabled} {}
Service/cart | Unsupported: its pods have no Istio sidecar | Pod x,labels:{app:_cart} {containers: [{name: app}]}
Service/cart | Unsupported: its pods are gateways | Pod x,labels:{app:_cart} {containers: [{name: istio-proxy, args: [router]}]}
Service/cart | Unsupported: its sidecars see no HTTP on port 18081: a pod's | Pod x,labels:{app:_cart},annotations:{traffic.sidecar.istio.io/excludeInboundPorts:_'18081'} {containers: [{name: istio-proxy}]}
Service/cart | Unsupported: its sidecars see no HTTP on port 18081: Service a | Service a {selector: {app: cart}, ports: [{name: tcp, port: 18081}]}
Service/cart | Unsupported: its sidecars see no HTTP on port 18081: Sidecar x | Sidecar x {workloadSelector: {labels: {app: cart}}, ingress: [{port: {number: 1}}]}
VirtualService/x | Ambiguous: on www.shop.example:18080 | VirtualService x {hosts: [www.shop.example], gateways: [ingress.shop.svc], http: [{}]}
Gateway/x | Unsupported: Weir does not configure ambient waypoints | Gateway x {gatewayClassName: istio-waypoint}
Gateway/x | Unsupported: gateway class nginx | Gateway x {gatewayClassName: nginx}
HTTPRoute/x | NotAttached: Gateway shop/none does not exist | HTTPRoute x {parentRefs: [{name: none}], rules: [{}]}
HTTPRoute/x | NotAttached: no HTTP listener | HTTPRoute x {parentRefs: [{name: edge, port: 18082}], hostnames: [a.test], rules: [{}]}
HTTPRoute/x | Ambiguous: on items.example:80 | HTTPRoute x {parentRefs: [{name: edge, port: 80}], hostnames: [items.example], rules: [{name: search}]}
VirtualService/x | Ambiguous: on www.shop.example:18080 | VirtualService x {hosts: [www.shop.example], gateways: [ingress], http: [{}]}
VirtualService/x | NotAttached: sidecars take another route | VirtualService x {hosts: [cart], http: [{}]}
VirtualService/x | RefNotPermitted | VirtualService x {hosts: [ingress.istio-system.svc.cluster.local], http: [{}]}
HTTPRoute/x | RefNotPermitted | HTTPRoute x {parentRefs: [{kind: Service, name: ingress, namespace: istio-system}], rules: [{}]}
ServiceEntry/x | RefNotPermitted | ServiceEntry x {hosts: [ingress.istio-system.svc.cluster.local], ports: [{number: 18080}]}";

/// `Kind NAME SPEC`, where `_` in the name stands for a space.
fn object(text: &str) -> String {
    let [kind, name, spec] = text.splitn(3, ' ').collect::<Vec<_>>()[..] else { return String::new() };
    let group = match kind {
        "Service" | "Pod" => "",
        "Gateway" | "HTTPRoute" => "gateway.networking.k8s.io/",
        _ => "networking.istio.io/",
    };
    let name = name.replace(":{", ": {").replace('_', " ");
    format!("---\n{{apiVersion: {group}v1, kind: {kind}, metadata: {{namespace: shop, name: {name}}}, spec: {spec}}}\n")
}

async fn render_with(targets: &str, more: &str) -> Result<(Vec<Value>, String)> {
    let policy = targeting("test", targets, &format!("{{name: a, {}}}", allow(1)));
    render(&(fixture("mesh.yaml")? + more + &policy), &[]).await
}

#[tokio::test]
async fn a_target_that_cannot_be_served_says_why_and_patches_nothing() -> Result<()> {
    for line in UNSERVED.lines().skip(1) {
        let [target, warning, more] = line.split('|').map(str::trim).collect::<Vec<_>>()[..] else { panic!("{line}") };
        let (filters, warnings) = render_with(target, &object(more)).await?;
        assert!(
            filters.is_empty() && warnings.starts_with(&format!("warning: shop/{target}: {warning}")),
            "{line}\n{warnings}"
        );
    }
    Ok(())
}

#[tokio::test]
async fn a_host_in_ambient_mode_is_patched_in_sidecars_and_said_to_be_only_partly_limited() -> Result<()> {
    let entry = object("ServiceEntry x,labels:{istio.io/use-waypoint:_w} {hosts: [x.example], ports: [{number: 80}]}");
    let (filters, warnings) = render_with("ServiceEntry/x", &entry).await?;
    assert!(!filters.is_empty() && warnings.contains("callers in ambient mode are not limited"), "{warnings}");
    Ok(())
}

/// A case to a line: what hides the Service `spare` from callers of checkout, if anything does, its `exportTo`, and a
/// Sidecar's namespace and `egress`.
const SCOPES: &str = "
| * | other [{hosts: [shop/*]}]
| * | other [{hosts: [./*]}]
| * | other [{hosts: [shop/checkout.shop.svc.cluster.local]}, {port: {number: 80}, hosts: ['*/*.cluster.local']}]
| * | istio-system [{hosts: [./*]}]
exportTo | . | other []
Sidecar other/x | * | other [{hosts: [./*, shop/checkout.shop.svc.cluster.local]}]
Sidecar other/x | * | other [{port: {number: 18080}, hosts: [shop/*]}]
Sidecar other/x | * | other [{hosts: ['*/*', ~shop/spare.shop.svc.cluster.local]}]
Sidecar istio-system/x | * | istio-system [{hosts: [./*, '*/checkout.shop.svc.cluster.local']}]
Sidecar istio-system/x | * | istio-system [{port: {number: 18080}, hosts: [./*]}]";

#[tokio::test]
async fn a_reroute_to_a_service_that_some_callers_cannot_see_says_what_hides_it() -> Result<()> {
    let rule = "{name: a, when: {levelAtLeast: 1}, fallback: [{reroute: {service: spare, port: 80}}]}";
    let mesh = fixture("mesh.yaml")? + &degrade("soft", "Service/checkout", &format!("rules: [{rule}]"));
    for line in SCOPES.lines().skip(1) {
        let [cause, to, sidecar] = line.split('|').map(str::trim).collect::<Vec<_>>()[..] else { panic!("{line}") };
        let (namespace, egress) = sidecar.split_once(' ').unwrap();
        let spare =
            format!("Service spare,annotations:{{networking.istio.io/exportTo:_'{to}'}} {{ports: [{{port: 80}}]}}");
        let sidecar = object(&format!("Sidecar x {{egress: {egress}}}")).replacen("shop", namespace, 1);
        let (_, warnings) = render(&format!("{mesh}{}{sidecar}", object(&spare)), &[]).await?;
        assert!(warnings.contains(cause) && warnings.is_empty() == cause.is_empty(), "{line}\n{warnings}");
    }
    Ok(())
}

#[tokio::test]
async fn a_policy_cannot_affect_another_namespaces_service() -> Result<()> {
    // Both namespaces declare this host, and each one's sidecars use their own entry.
    let theirs = object("ServiceEntry x {hosts: [llm.example], ports: [{number: 18080}]}").replace("shop", "other");
    let (filters, _) = render_with("ServiceEntry/llm", &theirs).await?;
    let callers: Vec<_> =
        filters.iter().filter(|it| it["spec"]["configPatches"][0]["match"]["context"] == "SIDECAR_OUTBOUND").collect();
    assert!(!callers.is_empty() && callers.iter().all(|filter| filter["metadata"]["namespace"] == "shop"));

    // In the root namespace, a selector alone would pick pods in every namespace.
    let policy = targeting("test", "Service/cart", &format!("{{name: a, {}}}", allow(1)));
    let (filters, _) = render(&(fixture("mesh.yaml")? + &policy), &["--istio-namespace=shop"]).await?;
    assert!(
        !filters.is_empty()
            && patches(&filters).all(|patch| patch["match"]["proxy"]["metadata"]["NAMESPACE"] == "shop")
    );
    Ok(())
}

#[tokio::test]
async fn a_target_that_cannot_be_read_is_named_with_its_file_and_line() -> Result<()> {
    let error = render(&object("Service x {ports: [{port: http}]}"), &[]).await.unwrap_err().to_string();
    assert!(error.contains("policies.yaml:2: cannot read Service x: invalid type"), "{error}");
    Ok(())
}
