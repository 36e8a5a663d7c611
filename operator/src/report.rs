//! Writes a policy's status, and an Event for what is news.

use k8s_openapi::api::core::v1::ObjectReference;
use k8s_openapi::api::events::v1::Event;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, MicroTime};
use k8s_openapi::jiff::Timestamp;
use kube::api::{ObjectMeta, Patch, PatchParams, PostParams};
use kube::{Api, Client};
use serde_json::json;
use weir_engine::breaker::record::{Cause, State};
use weir_engine::snapshot::Origin;
use weir_policy::crd::{self, BreakerStatus, LevelStatus, PolicyStatus, SwitchState, SwitchStatus};

use crate::MANAGER;
use crate::policies::{Observed, PolicyObject};
use crate::status::{ACCEPTED, NO_MESH, NOT_ACCEPTED, PROGRAMMED, Status};

const MAX_NOTE_BYTES: usize = 1024;

/// `Ready` and `StoreReady` have no Events: one frozen replica would make one for every policy.
fn is_news(condition: &Condition, before: &PolicyStatus) -> bool {
    let old = before.conditions.iter().find(|old| old.type_ == condition.type_);
    match condition.type_.as_str() {
        ACCEPTED => old != Some(condition),
        PROGRAMMED if condition.reason == NOT_ACCEPTED => false,
        PROGRAMMED => {
            old.map_or(condition.status != "True" && condition.reason != NO_MESH, |old| old.reason != condition.reason)
        }
        _ => false,
    }
}

/// Whether each new state is good news, its name, and why it came.
fn breaker_news(before: &BreakerStatus, status: &BreakerStatus) -> Vec<(bool, String, String)> {
    let known = before.transitions.last().map(|last| &last.time);
    let new = status.transitions.iter().filter(|it| Some(&it.time) > known && it.cause != Cause::Forced);
    let moves = new.map(|it| {
        let cause = match it.cause {
            Cause::ErrorPercent => "The share of errors reached trip.errorPercent.",
            Cause::SlowCalls => "The share of slow calls reached trip.slowCalls.percent.",
            Cause::ConsecutiveErrors => "Errors in a row reached trip.consecutiveErrors.",
            Cause::ErrorCount => "Errors in the window reached trip.errorCount.",
            Cause::NoAnswer => "Calls hang, and none is answered.",
            Cause::ProbeFailed => "A probe failed.",
            Cause::ProbeTimedOut => "A probe had no answer within halfOpen.timeout.",
            Cause::OpenTimeOver => "The open time is over, so probes may pass.",
            Cause::ProbesPassed | Cause::Forced => "Every probe succeeded.",
        };
        (it.state != State::Open, format!("{:?}", it.state), cause.into())
    });
    let forced =
        status.state.iter().filter(|state| state.starts_with("Forced") && before.state.as_ref() != Some(state));
    moves.chain(forced.map(|state| (false, state.clone(), "spec.state or a switch forces it.".into()))).collect()
}

fn level_news(before: &LevelStatus, status: &LevelStatus) -> Option<(bool, String, String)> {
    let old = before.level.unwrap_or_default();
    let new = status.level.filter(|&new| new != old)?;
    let cause = status.level_cause.as_ref().map_or_default(|cause| format!(" The cause is {cause}."));
    let reason = if new > old { "LevelRaised" } else { "LevelLowered" };
    Some((new < old, reason.into(), format!("The level went from {old} to {new}.{cause}")))
}

fn switch_news(observed: &Observed, status: &PolicyStatus) -> Vec<(bool, String, String)> {
    let [before, now] = [&observed.status.policy, status]
        .map(|status| status.switches.iter().filter(|it| it.state != SwitchState::Ending).collect::<Vec<_>>());
    let new = now.iter().filter(|it| !before.iter().any(|old| old.message == it.message)).map(|it| match it.state {
        SwitchState::Refused => (false, "SwitchRefused".into(), format!("{}: {}", it.name, it.message)),
        _ => (false, "SwitchOn".into(), it.message.clone()),
    });
    let has_ended = |old: &SwitchStatus| old.state != SwitchState::Refused && !now.iter().any(|it| it.name == old.name);
    let ended = before.iter().filter(|old| has_ended(old)).map(|old| {
        let note = match observed.switches.get(&old.name) {
            Some(Ok(written)) if written.to_string() == old.message => format!("Its time is over: {}", old.message),
            Some(Ok(written)) => format!("{} was ended early: {}", written.effect, written.grounds()),
            _ => format!("Its annotation was removed: {}", old.message),
        };
        (true, "SwitchOff".into(), note)
    });
    new.chain(ended).collect()
}

/// Returns `status` and the object's new resource version. The uid keeps a status off a new object that has the old
/// one's name.
pub(crate) fn write(
    client: Client,
    observed: &Observed,
    status: Status,
) -> impl Future<Output = kube::Result<(Status, Option<String>)>> + use<> {
    let (origin, before) = (&observed.origin, &observed.status);
    let conditions = status.policy.conditions.iter().filter(|condition| is_news(condition, &before.policy));
    let conditions = conditions.map(|condition| {
        let note = format!("Generation {}: {}", origin.generation, condition.message);
        (condition.status == "True", condition.reason.clone(), note)
    });
    let moves =
        breaker_news(&before.breaker, &status.breaker).into_iter().chain(level_news(&before.level, &status.level));
    let events = conditions.chain(switch_news(observed, &status.policy)).chain(moves).collect();
    write_status_and_events(client, origin.clone(), status, events)
}

async fn write_status_and_events(
    client: Client,
    origin: Origin,
    status: Status,
    notes: Vec<(bool, String, String)>,
) -> kube::Result<(Status, Option<String>)> {
    let resource = crd::resource(origin.kind);
    let object = json!({
        "apiVersion": resource.api_version,
        "kind": resource.kind,
        "metadata": {"name": origin.name, "uid": origin.uid},
        "status": status,
    });
    let api = Api::<PolicyObject>::namespaced_with(client.clone(), &origin.namespace, &resource);
    let written = api.patch_status(&origin.name, &PatchParams::apply(MANAGER).force(), &Patch::Apply(object)).await?;

    let reference = ObjectReference {
        api_version: Some(resource.api_version),
        kind: Some(resource.kind),
        namespace: Some(origin.namespace.clone()),
        name: Some(origin.name.clone()),
        uid: Some(origin.uid.clone()),
        ..ObjectReference::default()
    };
    let events = Api::namespaced(client.clone(), &origin.namespace);
    for (is_good, reason, mut note) in notes {
        note.truncate(note.floor_char_boundary(MAX_NOTE_BYTES));
        // kube's Recorder counts a second bad edit under the first one's note, and fails on a long name.
        let now = Timestamp::now();
        let name = format!("{}.{:x}", origin.uid, now.as_nanosecond());
        let event = Event {
            metadata: ObjectMeta { name: Some(name), ..ObjectMeta::default() },
            event_time: Some(MicroTime(now)),
            type_: Some(if is_good { "Normal" } else { "Warning" }.into()),
            reason: Some(reason),
            note: Some(note),
            action: Some("Reconcile".into()),
            regarding: Some(reference.clone()),
            reporting_controller: Some(MANAGER.into()),
            reporting_instance: Some(MANAGER.into()),
            ..Event::default()
        };
        if let Err(error) = events.create(&PostParams::default(), &event).await {
            tracing::warn!(%error, policy = origin.full_name(), "cannot publish an Event");
        }
    }
    Ok((status, written.metadata.resource_version))
}
