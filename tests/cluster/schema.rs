//! The CRD: what the API server refuses, defaults and explains.

use anyhow::Result;
use serde_json::Value;
use weir_tests::checkout;
use weir_tests::cluster::Cluster;
use weir_tests::policy::named;
use weir_tests::process::run;
use weir_tests::weir::{self, Folder};

use crate::ONE_AT_A_TIME;

/// A mistake to a line: part of the API server's message, and the fields of the spec.
const REFUSED: &str = "
exactly one of targetRefs | rules: [{name: a, LIMITS}]
exactly one of targetRefs | TARGET, domain: a, rules: [{name: a, descriptor: [{key: k}], LIMITS}]
are Weir's own            | domain: weir.dev/check, rules: [{name: a, descriptor: [{key: k}], LIMITS}]
needs a descriptor        | domain: a, rules: [{name: a, LIMITS}]
needs a descriptor        | TARGET, rules: [{name: a, descriptor: [{key: k}], LIMITS}]
sees no request           | domain: a, rules: [{name: a, descriptor: [{key: k}], match: [{methods: [GET]}], LIMITS}]
rate_limited_status       | domain: a, rules: [{name: a, descriptor: [{key: k}], response: {status: 503}, LIMITS}]
spec.targetRefs[0].kind   | targetRefs: [{kind: Pod, name: a}], rules: [{name: a, LIMITS}]
not in this group         | targetRefs: [{group: apps, kind: Service, name: a}], rules: [{name: a, LIMITS}]
namespace                 | targetRefs: [{kind: Service, name: a, namespace: b}], rules: [{name: a, LIMITS}]
spec.rules                | TARGET, rules: []
spec.mode                 | TARGET, mode: DryRun, rules: [{name: a, LIMITS}]
Duplicate value           | TARGET, rules: [{name: a, LIMITS}, {name: a, LIMITS}]
spec.rules[0].name        | TARGET, rules: [{name: 'a b', LIMITS}]
set limits                | TARGET, rules: [{name: a}]
set limits                | TARGET, rules: [{name: a, unlimited: true}]
set limits                | TARGET, rules: [{name: a, deny: true}]
set limits                | domain: a, rules: [{name: a, descriptor: [{key: k}], deny: true, unlimited: true}]
set limits                | domain: a, rules: [{name: a, descriptor: [{key: k}], deny: true, LIMITS}]
replaces goes only with   | TARGET, rules: [{name: a, replaces: [b], LIMITS}, {name: b, LIMITS}]
exactly one of tokenB     | TARGET, rules: [{name: a, limits: [{fixedWindow: {rate: 1/s}, concurrency: {max: 1}}]}]
fixedWindow.rate          | TARGET, rules: [{name: a, limits: [{fixedWindow: {rate: 0/s}}]}]
fixedWindow.rate          | TARGET, rules: [{name: a, limits: [{fixedWindow: {rate: 1/fortnight}}]}]
tokenBucket.burst         | TARGET, rules: [{name: a, limits: [{tokenBucket: {rate: 1/s, burst: 0}}]}]
leakyBucket.maxWait       | TARGET, rules: [{name: a, limits: [{leakyBucket: {rate: 1/s, maxWait: soon}}]}]
concurrency.max           | TARGET, rules: [{name: a, limits: [{concurrency: {max: -1}}]}]
exactly one of header     | TARGET, rules: [{name: a, key: [{header: a, query: b}], LIMITS}]
key[0].request            | TARGET, rules: [{name: a, key: [{request: Body}], LIMITS}]
needs a key               | TARGET, rules: [{name: a, onMissingKey: Deny, LIMITS}]
exactly one of fixed      | TARGET, rules: [{name: a, cost: {}, LIMITS}]
match[0]                  | TARGET, rules: [{name: a, match: [{}], LIMITS}]
exactly one of exact      | TARGET, rules: [{name: a, match: [{path: {exact: /a, prefix: /a}}], LIMITS}]
path.prefix               | TARGET, rules: [{name: a, match: [{path: {prefix: orders}}], LIMITS}]
headers[0]                | TARGET, rules: [{name: a, except: [{headers: [{name: a}]}], LIMITS}]
clientCIDRs[0]            | TARGET, rules: [{name: a, except: [{clientCIDRs: [10.0.0.0/33]}], LIMITS}]
response.status           | TARGET, rules: [{name: a, response: {status: 200}, LIMITS}]
needs a body              | TARGET, rules: [{name: a, response: {contentType: text/html}, LIMITS}]
only tokenBucket          | TARGET, rules: [{name: a, scope: PerProxy, limits: [{fixedWindow: {rate: 1/s}}]}]
only a fixed cost         | TARGET, rules: [{name: a, scope: PerProxy, cost: {header: a}, LIMITS}]
cannot deny               | TARGET, rules: [{name: a, scope: PerProxy, key: [{header: a}], onMissingKey: Deny, LIMITS}]";

const ACCEPTED: &str = "
TARGET, rules: [{name: a, limits: [{fixedWindow: {rate: 100 / Minute}}, {slidingWindow: {rate: 5/1h30m}}]}]
TARGET, rules: [{name: a, limits: [{tokenBucket: {rate: 4294967295/month, burst: 4294967295}}]}]
TARGET, rules: [{name: a, mode: Shadow, match: [], key: null, limits: [{leakyBucket: {rate: 1/sec, maxWait: 0s}}]}]
TARGET, rules: [{name: a, except: [{clientCIDRs: [10.0.0.0/8, 192.0.2.1, '2001:db8::/32', '::1']}], LIMITS}]
targetRefs: [{group: networking.istio.io, kind: Gateway, name: a, sectionName: https}], rules: [{name: a, LIMITS}]
domain: a, rules: [{name: a, descriptor: [{key: k, value: 'v*'}], unlimited: true}]
domain: a, rules: [{name: a, descriptor: [{key: k, shared: true}], LIMITS}, {name: b, descriptor: [{key: b}], deny: true, replaces: [a]}]";

fn policy(fields: &str) -> String {
    let fields = fields.replace("TARGET", "targetRefs: [{kind: Service, name: a}]");
    named("a", &fields.replace("LIMITS", "limits: [{tokenBucket: {rate: 1/s}}]"))
}

#[tokio::test]
async fn kubectl_apply_and_weir_validate_refuse_the_same_mistakes() -> Result<()> {
    let _turn = ONE_AT_A_TIME.lock().await;
    let cluster = Cluster::start().await?;
    let refused =
        REFUSED.lines().filter_map(|line| line.split_once('|')).map(|(cause, spec)| (Some(cause.trim()), spec));
    for (cause, fields) in refused.chain(ACCEPTED.lines().skip(1).map(|fields| (None, fields))) {
        let applied = cluster.try_kubectl(&["apply", "--dry-run=server", "-f", "-"], &policy(fields)).await?;
        let validated = run(weir::command()?.arg("validate").arg(Folder::with(&policy(fields))?.0.path()), "").await?;
        let code = Some(i32::from(cause.is_some()));
        assert_eq!((applied.code, validated.code), (code, code), "{fields}\n{applied:?}\n{validated:?}");
        assert!(applied.stderr.contains(cause.unwrap_or_default()), "{fields}\n{}", applied.stderr);
    }
    Ok(())
}

/// The paths of the fields that have no description.
fn undescribed(schema: &Value, path: &str) -> Vec<String> {
    let schema = schema.get("items").unwrap_or(schema);
    let fields = schema["properties"].as_object().into_iter().flatten().flat_map(|(name, field)| {
        let path = format!("{path}.{name}");
        field.get("description").is_none().then(|| path.clone()).into_iter().chain(undescribed(field, &path))
    });
    fields.collect()
}

#[tokio::test]
async fn the_examples_apply_get_their_defaults_and_every_field_is_explained() -> Result<()> {
    let _turn = ONE_AT_A_TIME.lock().await;
    let cluster = Cluster::start().await?;
    let _operator = cluster.operator().await?;
    let applied = cluster.try_kubectl(&["apply", "-f", &checkout("examples").to_string_lossy()], "").await?;
    assert_eq!((applied.code, &*applied.stderr), (Some(0), ""));
    cluster.kubectl(&["wait", "-n", "shop", "--for=condition=Accepted", "wrl", "--all"]).await?;

    let spec = cluster.get("shop", "wrl/payments").await?["spec"].take();
    let rule = &spec["rules"][0];
    assert_eq!(
        [&spec["mode"], &spec["failureMode"], &rule["scope"], &rule["onMissingKey"]],
        ["Enforce", "Local", "Global", "Shared"]
    );

    let explained = cluster.kubectl(&["explain", "wrl.spec.rules.limits.leakyBucket"]).await?;
    assert!(explained.contains("Spaces requests evenly"), "{explained}");
    let crd = cluster.get("default", "crd/ratelimitpolicies.weir.dev").await?;
    assert_eq!(undescribed(&crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"], ""), [""; 0]);
    Ok(())
}
