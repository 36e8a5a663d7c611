//! A CircuitBreakerPolicy in files: its mistakes, and where it is placed in a mesh.

use anyhow::Result;
use serde_json::Value;
use weir_tests::istio::{fixture, render};
use weir_tests::policy::{allow, breaker, on};
use weir_tests::process::run;
use weir_tests::weir::{self, Folder};

#[tokio::test]
async fn every_mistake_is_named_with_its_field() -> Result<()> {
    let cases = [
        ("window: 10ms", "spec.window: \"10ms\" must be from 1s to 1h"),
        ("open: {duration: 1m, maxDuration: 10s}", "spec.open.maxDuration: \"10s\" must be from open.duration"),
        ("halfOpen: {probes: 0}", "spec.halfOpen.probes: must be at least 1"),
        ("trip: {slowCalls: {percent: 5}}", "spec.trip.slowCalls.longerThan: is required"),
        ("failures: {statuses: [599-500]}", "spec.failures.statuses[0]: \"599-500\" is not a status"),
        ("failures: {statuses: [true]}", "spec.failures.statuses[0]: must be a whole number or text"),
        ("failures: {grpcCodes: [OK]}", "spec.failures.grpcCodes[0]: \"OK\" is not a gRPC error"),
        ("connectionPool: {}", "spec.connectionPool: set maxConnections"),
        ("timeout: 0s", "spec.timeout: \"0s\" must be from 1ms"),
        ("match: [{path: {regex: (}}]", "spec.match[0].path.regex"),
        ("tripp: {}", "spec.tripp: unknown field"),
    ];
    let each = cases.iter().zip(0..).map(|((fields, _), number)| breaker(&format!("b{number}"), "Service/a", fields));
    let folder = Folder::with(&(each.collect::<String>() + &breaker("route", "HTTPRoute/a", "outlierDetection: {}")))?;
    let said = run(weir::command()?.arg("validate").arg(folder.0.path()), "").await?.stdout;
    let wanted = cases.iter().map(|(_, problem)| *problem).chain(["must be a Service or a ServiceEntry"]);
    assert_eq!(said.lines().count(), cases.len() + 1, "{said}");
    for (line, problem) in said.lines().zip(wanted) {
        assert!(line.contains(problem), "{line}");
    }
    Ok(())
}

async fn render_with(policies: &str) -> Result<(String, String)> {
    let (filters, warnings) = render(&(fixture("mesh.yaml")? + policies), &[]).await?;
    Ok((Value::from(filters).to_string(), warnings))
}

#[tokio::test]
async fn a_setting_that_a_users_rule_or_an_older_policy_has_stays_theirs() -> Result<()> {
    let ours =
        breaker("ours", "Service/cart", "outlierDetection: {consecutiveErrors: 77}, connectionPool: {maxRequests: 88}");
    let rule = |spec| {
        format!(
            "---\n{{apiVersion: networking.istio.io/v1, kind: DestinationRule, metadata: {{name: theirs, namespace: shop}}, spec: {spec}}}\n"
        )
    };
    for (other, applied, warning) in [
        (rule("{host: cart, trafficPolicy: {connectionPool: {tcp: {connectTimeout: 1s}}}}"), [true, true], ""),
        (rule("{host: checkout, trafficPolicy: {outlierDetection: {}}}"), [true, true], ""),
        (
            rule("{host: '*.local', trafficPolicy: {outlierDetection: {}}}"),
            [false, true],
            "because DestinationRule shop/theirs",
        ),
        (
            rule("{host: cart, subsets: [{trafficPolicy: {connectionPool: {http: {maxRetries: 1}}}}]}"),
            [true, false],
            "connectionPool is not",
        ),
        (
            breaker("older", "Service/cart", "outlierDetection: {}"),
            [false, true],
            "because CircuitBreakerPolicy shop/older",
        ),
    ] {
        let (filters, warnings) = render_with(&(other + &ours)).await?;
        assert_eq!(
            ["\"consecutive_5xx\":77", "\"max_requests\":88"].map(|it| filters.contains(it)),
            applied,
            "{warnings}"
        );
        assert!(warnings.contains(warning) && warnings.is_empty() == warning.is_empty(), "{warnings}");
    }
    Ok(())
}

#[tokio::test]
async fn callers_never_get_the_token_that_speaks_for_a_services_own_limits() -> Result<()> {
    let service = "---\n{apiVersion: v1, kind: Service, metadata: {name: x, namespace: shop, uid: u}, spec: {selector: {a: b}, ports: [{port: 80}]}}\n";
    let policies = on("x", &format!("{{name: a, {}}}", allow(1))) + &breaker("x", "Service/x", "");
    let (filters, _) = render_with(&(policies + service)).await?;
    let token = |name: &str| filters.split(name).nth(1).unwrap()[..32].to_owned();
    assert_ne!(token("shop/Service/x@"), token("shop/Service/x>callers@"));
    Ok(())
}
