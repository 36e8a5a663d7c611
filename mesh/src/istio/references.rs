//! What a DegradePolicy names besides its targets, and which of that cannot work.

use weir_engine::degrade::Signal;
use weir_engine::snapshot::{Policy, Rule, Snapshot, Target, TargetKind};

use super::gap::{Gap, Reason};
use super::locate::Atlas;
use super::patches::Targets;
use super::scope;
use crate::detour;

pub fn gaps(policy: &Policy, snapshot: &Snapshot, located: &Targets, atlas: &Atlas, root: &str) -> Vec<Gap> {
    let mut gaps = Vec::new();
    for (rule, to) in policy.rules.iter().flat_map(|rule| detour::all_of(rule).map(move |to| (rule, to))) {
        let mut targets = rule.on.iter().flatten().map(|&index| &policy.targets()[index]);
        if atlas.registry.cluster(to).is_none() {
            let message = format!("rule {} cannot reroute: no Service {} has port {}", rule.name, to.service, to.port);
            gaps.push(Reason::TargetNotFound.because(message));
            continue;
        }
        let mut spots = policy.target_ids_of(rule).flat_map(|id| &located[&id].location.spots);
        if let Some(cause) = spots.find_map(|spot| scope::hindrance(to, spot, atlas, root)) {
            let message = format!("rule {} cannot reroute every caller to {}: {cause}", rule.name, to.service);
            gaps.push(Reason::NotAttached.because(message));
        }
        if targets.any(|target| target.kind == TargetKind::Service && !target.is_in_callers) {
            let message = "cannot reroute what a limit in the Service's own sidecar refuses; target a route";
            gaps.push(Reason::Unsupported.because(format!("rule {} {message}", rule.name)));
        }
    }
    let is_host = |target: &Target| matches!(target.kind, TargetKind::Service | TargetKind::ServiceEntry);
    if policy.targets().iter().any(is_host) && policy.rules.iter().any(Rule::protects_by_claim) {
        let message = "protect or except names a JWT claim, so callers' sidecars, which see none, degrade nothing";
        gaps.push(Reason::Unsupported.because(message));
    }
    for escalation in policy.levels.iter().flat_map(|levels| &levels.escalations) {
        let Signal::BreakerOpen(name) = &escalation.signal else { continue };
        let mut breakers = snapshot.policies.iter().filter(|it| it.breaker().is_some()).map(|it| &it.origin);
        if !breakers.any(|it| it.name == *name && it.namespace == policy.origin.namespace) {
            gaps.push(Reason::TargetNotFound.because(format!("escalate names no CircuitBreakerPolicy: {name}")));
        }
    }
    gaps
}
