//! The checks on each policy.

use k8s_openapi::jiff::Timestamp;
use weir_engine::serving::Serving;
use weir_engine::time::Micros;
use weir_policy::time::micros;

use super::{Finding, ok, problem, warning};
use crate::access::Object;
use crate::output::{counted, roughly};

const QUIET: Micros = Micros::HOUR;

fn fix(reason: &str, policy: &Object) -> String {
    let (namespace, name) = (&policy.origin.namespace, policy.short_name());
    match reason {
        "Invalid" | "TooLarge" => format!("Mend what the message names: kubectl -n {namespace} edit {name}"),
        "Conflicted" => "Pick another domain, or move the policy to the namespace that has it.".into(),
        "Unseen" | "Pending" | "NoReplicas" | "ReplicaUnresponsive" => {
            "Mend the operator or the replicas, as above. If they are well, wait a few seconds.".into()
        }
        "UnsupportedFeature" => "Upgrade every server replica to the operator's version.".into(),
        "WriteFailed" => "Let the operator write EnvoyFilters there: see its role, and any admission policy.".into(),
        "MeshNotFound" => "Install Istio, or set mesh.kind=none in the chart.".into(),
        _ => format!("Create or mend the target. Each one's result is in: kubectl -n {namespace} describe {name}"),
    }
}

fn calls(policy: &Object, answers: &[Serving], now: Timestamp) -> Option<Finding> {
    let spec = &policy.whole.data["spec"];
    let rules = spec["rules"].as_array();
    if rules.is_some_and(|rules| !rules.is_empty() && rules.iter().all(|rule| rule["scope"] == "PerProxy")) {
        return None;
    }
    let quiet = policy.last_called(answers).map(|last| micros(now) - micros(last));
    let when = match quiet {
        None => "yet".into(),
        Some(quiet) if quiet > QUIET => format!("in {}", roughly(quiet)),
        Some(_) => return None,
    };
    let fix = match spec["domain"].as_str() {
        Some(domain) => format!("Point a rate-limit filter with the domain {domain:?} at Weir's gRPC port."),
        None => "Send the target a request. If it has traffic, see that its proxies have their config \
                 (istioctl proxy-status), and that no NetworkPolicy keeps them from the gRPC port."
            .into(),
    };
    Some(warning("policies", format!("No proxy has called for {} {when}.", policy.full_name()), fix))
}

pub(super) fn check(policies: &[Object], answers: &[Serving], place: &str) -> Vec<Finding> {
    let (mut findings, now) = (Vec::new(), Timestamp::now());
    for policy in policies {
        let name = policy.full_name();
        match policy.readiness() {
            (true, ..) => findings.extend(calls(policy, answers, now)),
            (_, reason, why) => findings.push(problem("policies", format!("{name}: {why}"), fix(reason, policy))),
        }
        let on = policy.switches_on(now);
        let end = "It ends by itself. To end it now, run its command with --end, or weir breaker auto.";
        findings.extend(on.map(|it| warning("policies", format!("{name} has a switch on: {it}"), end)));
    }
    let count = counted(policies.len(), "policy", "policies");
    findings.extend(findings.is_empty().then(|| ok("policies", format!("{count} in {place}, ready and called."))));
    findings
}
