//! What a policy's status should say. Pure.

mod breaker;
mod level;
mod switches;

use std::collections::HashSet;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use k8s_openapi::jiff::Timestamp;
use serde::{Deserialize, Serialize};
use weir_engine::serving::Store;
use weir_engine::snapshot::{Attachment, FailureMode, GATEWAY_API, ISTIO, Policy, Rule, Source, Target, TargetKind};
use weir_mesh::istio::{Placement, Side};
use weir_policy::admit::Rejection;
use weir_policy::crd::{Ancestor, AncestorRef, BreakerStatus, LevelStatus, PolicyStatus};

use crate::mesh::{Mesh, Presence};
use crate::policies::Observed;
use crate::replicas::Fleet;

pub(crate) const ACCEPTED: &str = "Accepted";
pub(crate) const PROGRAMMED: &str = "Programmed";
pub(crate) const READY: &str = "Ready";
const STORE_READY: &str = "StoreReady";
pub(crate) const NOT_ACCEPTED: &str = "NotAccepted";
pub(crate) const NO_MESH: &str = "NoMesh";
const BUDGET_EXHAUSTED: &str = "BudgetExhausted";
const CONTROLLER: &str = "weir.dev/operator";
/// An Event's note holds 1,024 bytes.
const MAX_LIST_BYTES: usize = 880;
const MIN_CALL_UPDATE_SECONDS: usize = 60;

/// The status of a policy of any kind. The parts of other kinds are empty.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
pub(crate) struct Status {
    #[serde(flatten)]
    pub policy: PolicyStatus,
    #[serde(flatten)]
    pub breaker: BreakerStatus,
    #[serde(flatten)]
    pub level: LevelStatus,
}

/// A condition without its type and times.
#[derive(Clone)]
struct Finding {
    holds: bool,
    reason: String,
    message: String,
}

fn yes(reason: &str, message: impl Into<String>) -> Finding {
    Finding { holds: true, reason: reason.into(), message: message.into() }
}

fn no(reason: &str, message: impl Into<String>) -> Finding {
    Finding { holds: false, ..yes(reason, message) }
}

pub(crate) struct Facts<'a> {
    pub mesh: &'a Mesh,
    pub fleet: &'a Fleet,
    /// How many there are.
    pub policies: usize,
    pub now: Timestamp,
}

impl Facts<'_> {
    /// Equal to the policy's present status if nothing has changed. `None` until it has been planned.
    pub fn status_of(&self, observed: &Observed) -> Option<Status> {
        let policy = self.common_status(observed)?;
        Some(Status { policy, breaker: self.breaker_status(observed), level: self.level_status(observed) })
    }

    /// False until the mesh has been planned with the policy, and each of its EnvoyFilters has had a first write.
    pub fn is_mesh_settled(&self, observed: &Observed) -> bool {
        let active = observed.ruling.as_ref().and_then(|ruling| ruling.in_force.as_deref());
        let mut placements = active.into_iter().flat_map(|policy| {
            let targets = policy.target_ids().filter_map(|id| self.mesh.targets.get(&id));
            targets.chain(self.mesh.clusters.get(&policy.origin.key()))
        });
        self.mesh.is_planned(observed.active_since)
            && !placements.any(|placement| placement.filters.iter().any(|key| self.mesh.filters.is_pending(key)))
    }

    fn common_status(&self, observed: &Observed) -> Option<PolicyStatus> {
        let (ruling, current, origin) = (observed.ruling.as_ref()?, &observed.status.policy, &observed.origin);
        let in_force = ruling.in_force.as_deref();
        let targets = in_force.map_or_default(|policy| self.targets(policy));
        let findings = if let Some(rejection) = &ruling.rejection {
            let not_accepted = no(NOT_ACCEPTED, explain(rejection, in_force));
            [no(&format!("{:?}", rejection.reason), &not_accepted.message), not_accepted.clone(), not_accepted]
        } else {
            let programmed = self.programmed(in_force?, &targets);
            // Without a mesh, configuring the proxies is the user's part.
            let ready = if programmed.holds || self.mesh.presence == Presence::Absent {
                self.confirmed(&origin.key(), observed.revision.as_deref()?)
            } else {
                programmed.clone()
            };
            [yes(ACCEPTED, "The policy is in the snapshot that the servers read."), programmed, ready]
        };
        let conditions = [ACCEPTED, PROGRAMMED, READY].into_iter().zip(findings);
        let conditions =
            conditions.chain(in_force.map(|policy| (STORE_READY, self.store(policy, &current.conditions))));
        let conditions =
            conditions.map(|(kind, finding)| self.condition(kind, finding, origin.generation, &current.conditions));
        let generation = in_force.map(|policy| policy.origin.generation);
        let ancestors = targets.into_iter().map(|(target, findings)| {
            let ancestor_ref = reference(target, &origin.namespace);
            let before = current
                .ancestors
                .iter()
                .find(|old| old.ancestor_ref == ancestor_ref)
                .map_or(&[][..], |old| &old.conditions);
            let conditions = [ACCEPTED, PROGRAMMED].into_iter().zip(findings);
            let conditions =
                conditions.map(|(kind, finding)| self.condition(kind, finding, generation.unwrap_or_default(), before));
            Ancestor { ancestor_ref, controller_name: CONTROLLER.into(), conditions: conditions.collect() }
        });
        let is_confirmed = observed.revision.as_ref().is_none_or(|it| self.confirmed(&origin.key(), it).holds);
        Some(PolicyStatus {
            switches: self.switches(observed, is_confirmed),
            conditions: conditions.collect(),
            ancestors: ancestors.collect(),
            accepted_generation: generation,
            target: in_force.map(summary),
            last_called_time: self.last_called(&origin.key(), current.last_called_time.clone()),
        })
    }

    fn condition(&self, kind: &str, finding: Finding, generation: i64, before: &[Condition]) -> Condition {
        let status = if finding.holds { "True" } else { "False" };
        let unchanged = before.iter().find(|old| old.type_ == kind && old.status == status);
        let this_second = || Time(Timestamp::from_second(self.now.as_second()).unwrap_or(self.now));
        Condition {
            type_: kind.into(),
            status: status.into(),
            reason: finding.reason,
            message: finding.message,
            observed_generation: Some(generation),
            last_transition_time: unchanged.map_or_else(this_second, |old| old.last_transition_time.clone()),
        }
    }

    /// Whether each target is accepted, and whether it is programmed. None without a mesh.
    fn targets<'p>(&self, policy: &'p Policy) -> Vec<(&'p Target, [Finding; 2])> {
        let placed = policy
            .targets()
            .iter()
            .zip(policy.target_ids())
            .filter_map(|(target, id)| Some((target, self.mesh.targets.get(&id)?)));
        let findings = placed.map(|(target, placement)| {
            let gaps = || listed(placement.gaps.iter().map(|gap| format!("{target}: {}", gap.message)));
            let accepted = match placement.gaps.first() {
                Some(gap) if placement.sides.is_empty() => no(&format!("{:?}", gap.reason), format!("{}.", gaps())),
                _ => yes(ACCEPTED, format!("{target} can be limited.")),
            };
            let programmed = match placement.filters.iter().find_map(|key| self.mesh.filters.fault(key)) {
                _ if !accepted.holds => accepted.clone(),
                Some(fault) => no("WriteFailed", format!("{}.", listed([fault]))),
                None if placement.gaps.is_empty() => yes(PROGRAMMED, describe(placement, policy)),
                None => no("PartiallyProgrammed", format!("{}. The rest of its traffic is limited.", gaps())),
            };
            (target, [accepted, programmed])
        });
        // A Service may be there twice, as its callers and as its own sidecars see it.
        let mut distinct: Vec<(&Target, [Finding; 2])> = Vec::new();
        for (target, found) in findings {
            match distinct.iter_mut().find(|(known, _)| known.to_string() == target.to_string()) {
                Some((_, known)) if known[1].holds && !found[1].holds => *known = found,
                Some(_) => {}
                None => distinct.push((target, found)),
            }
        }
        distinct
    }

    fn programmed(&self, policy: &Policy, targets: &[(&Target, [Finding; 2])]) -> Finding {
        let failed: Vec<_> = targets.iter().map(|(_, [_, programmed])| programmed).filter(|it| !it.holds).collect();
        match (self.mesh.presence, failed.first()) {
            _ if policy.domain().is_some() => yes(PROGRAMMED, "A domain policy needs no mesh objects."),
            (Presence::Missing, _) => no("MeshNotFound", "Istio's EnvoyFilter CRD is not installed."),
            (Presence::Absent, _) => no(NO_MESH, "There is no mesh. Proxies need config from weir render envoy."),
            (_, None) if let Some(faults) = self.cluster_faults(policy) => {
                let rest = if policy.breaker().is_some() { "The breaker itself" } else { "The rest" };
                no("PartiallyProgrammed", format!("{faults}. {rest} is in force."))
            }
            (_, None) => yes(PROGRAMMED, "The mesh objects for every target are written."),
            (_, Some(first)) => {
                let reason = if failed.len() < targets.len() { "PartiallyProgrammed" } else { &first.reason };
                no(reason, format!("{}.", listed(failed.iter().map(|it| it.message.trim_end_matches('.').into()))))
            }
        }
    }

    fn confirmed(&self, name: &str, revision: &str) -> Finding {
        let Fleet { answers, silent, .. } = self.fleet;
        if !silent.is_empty() {
            no("ReplicaUnresponsive", format!("No answer from {}.", listed(silent.iter().cloned())))
        } else if answers.is_empty() {
            no("NoReplicas", "No server replica is running.")
        } else if let Some(cause) = self.fleet.served(name).find_map(|served| served.unsupported.clone()) {
            let cause = listed([cause]);
            no(
                "UnsupportedFeature",
                format!("A server replica cannot enforce this generation: {cause}. Upgrade the servers."),
            )
        } else if answers.values().all(|answer| answer.get(name).is_some_and(|served| served.revision == revision)) {
            yes(READY, "Every server replica confirms this generation.")
        } else {
            no("Pending", "Not every server replica has this generation yet.")
        }
    }

    fn store(&self, policy: &Policy, current: &[Condition]) -> Finding {
        let stores = &self.fleet.stores;
        let cause = stores.iter().find_map(|store| if let Store::RedisFailing(it) = store { Some(it) } else { None });
        let (reason, effect) = match policy.failure_mode {
            _ if policy.levels.is_some() => ("LocalLevels", "a replica has its own level and stale replies"),
            _ if policy.breaker().is_some() => ("LocalBreakers", "a replica runs its own breaker"),
            FailureMode::Local => ("LocalShares", "a replica enforces its share of each limit"),
            FailureMode::Allow => ("AllowingAll", "requests pass uncounted"),
            FailureMode::Deny => ("DenyingAll", "requests are refused"),
        };
        match cause {
            Some(cause) => {
                no(reason, format!("Redis is failing, and where it does, {effect}. {}", listed([cause.clone()])))
            }
            None if let Some(budget) = self.fleet.find_exhausted_budget(policy) => {
                // The figures change constantly, and each new message would be a write.
                let message = current.iter().find(|it| it.reason == BUDGET_EXHAUSTED).map(|it| it.message.clone());
                no(
                    BUDGET_EXHAUSTED,
                    message.unwrap_or_else(|| format!("{budget}. New keys follow failureMode until some expire.")),
                )
            }
            None if stores.is_empty() => no("NoReplicas", "No server replica answers."),
            None if stores.contains(&Store::Memory) => yes("Memory", "Each server replica counts in its own memory."),
            None => yes("Redis", "Every server replica counts in Redis."),
        }
    }

    /// It moves in steps, so that traffic causes at most about one write a second, however many policies there are.
    fn last_called(&self, name: &str, current: Option<Time>) -> Option<Time> {
        let latest = self.fleet.last_called(name);
        let step = i64::try_from(self.policies.max(MIN_CALL_UPDATE_SECONDS)).unwrap_or(i64::MAX);
        let is_due = |latest: &Timestamp| {
            current.as_ref().is_none_or(|old| *latest > old.0 && self.now.as_second() - old.0.as_second() >= step)
        };
        latest
            .and_then(|second| Timestamp::from_second(second.try_into().ok()?).ok())
            .filter(is_due)
            .map(Time)
            .or(current)
    }
}

/// Leaves out the conditions of other controllers, which are theirs to keep.
pub(crate) fn own(mut status: Status) -> Status {
    status
        .policy
        .conditions
        .retain(|condition| [ACCEPTED, PROGRAMMED, READY, STORE_READY].contains(&condition.type_.as_str()));
    status.policy.conditions.sort_by(|a, b| a.type_.cmp(&b.type_));
    status
}

fn listed(items: impl IntoIterator<Item = String>) -> String {
    let mut text = items.into_iter().collect::<Vec<_>>().join("; ");
    if text.len() > MAX_LIST_BYTES {
        text.truncate(text.floor_char_boundary(MAX_LIST_BYTES));
        text.push_str(" (and more)");
    }
    text
}

fn explain(rejection: &Rejection, in_force: Option<&Policy>) -> String {
    let problems = listed(rejection.problems.iter().map(ToString::to_string));
    match in_force {
        Some(policy) => format!("{problems}. Generation {} stays in force.", policy.origin.generation),
        None => format!("{problems}. Nothing of this policy is in force."),
    }
}

/// Where the target is enforced, and what a user might not expect of that.
fn describe(placement: &Placement, policy: &Policy) -> String {
    let places = placement.sides.iter().map(|side| match side {
        Side::Inbound => "its own sidecars",
        Side::Outbound => "its callers' sidecars",
        Side::Gateway => "gateways",
    });
    let reads_claims = policy.rules.iter().flat_map(Rule::sources).any(|source| matches!(source, Source::JwtClaim(_)));
    let no_claims = reads_claims && placement.sides.contains(&Side::Outbound);
    let notes = placement
        .notes
        .iter()
        .map(String::as_str)
        .chain(no_claims.then_some("Callers' sidecars verify no JWT, so claims are missing there."));
    let place = format!("Enforced in {}.", places.collect::<Vec<_>>().join(" and "));
    [place.as_str()].into_iter().chain(notes).collect::<Vec<_>>().join(" ")
}

fn reference(target: &Target, namespace: &str) -> AncestorRef {
    let (group, kind) = match target.kind {
        TargetKind::Service => ("", target.kind),
        TargetKind::IstioGateway => (ISTIO, TargetKind::Gateway),
        TargetKind::ServiceEntry | TargetKind::VirtualService => (ISTIO, target.kind),
        TargetKind::Gateway | TargetKind::HTTPRoute | TargetKind::GRPCRoute => (GATEWAY_API, target.kind),
    };
    let (name, section_name) = (target.name.clone(), target.section.clone());
    AncestorRef { group: group.into(), kind: format!("{kind:?}"), namespace: namespace.into(), name, section_name }
}

fn summary(policy: &Policy) -> String {
    match &policy.attachment {
        Attachment::Domain(domain) => format!("domain/{domain}"),
        Attachment::Targets(targets) => {
            let distinct: HashSet<_> = targets.iter().map(ToString::to_string).collect();
            match targets.first() {
                Some(first) if distinct.len() > 1 => format!("{first} +{}", distinct.len() - 1),
                _ => distinct.into_iter().collect(),
            }
        }
    }
}
