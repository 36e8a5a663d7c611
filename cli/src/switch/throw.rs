//! Writes a switch onto policies, and waits until every server replica confirms it.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use futures::{StreamExt, stream};
use k8s_openapi::api::authentication::v1::SelfSubjectReview;
use k8s_openapi::jiff::Timestamp;
use kube::api::{Patch, PatchParams, PostParams};
use kube::{Api, ResourceExt};
use serde::Serialize;
use serde_json::{Value, json};
use tokio::time::Instant;
use weir_engine::snapshot::{FailureMode, Mode, Policy, Scope};
use weir_engine::switch::Effect;
use weir_engine::time::Micros;
use weir_policy::compile::{Bodies, compile};
use weir_policy::crd::SwitchState;
use weir_policy::switches::{self, MANAGER, MAX_REASON_CHARACTERS, PREFIX, Written};

use crate::access::{Access, Cluster, Object, plainly};
use crate::output::{Output, between};

const WRITES_AT_ONCE: usize = 32;
const POLL: Duration = Duration::from_millis(50);
/// Since the last policy that was confirmed.
const PATIENCE: Duration = Duration::from_secs(8);

#[derive(clap::Args)]
pub struct Terms {
    /// How long it lasts, up to 30d [default: 1h].
    #[arg(long = "for", value_name = "DURATION", value_parser = length)]
    length: Option<Micros>,
    /// Why, for the Event and for weir status.
    #[arg(long, default_value = "", hide_default_value = true, value_parser = reason)]
    reason: String,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    pub access: Access,
}

pub struct Order {
    effect: Effect,
    /// It ends the switch that has this effect's name.
    ends: bool,
    usual_length: Micros,
}

#[derive(Serialize)]
struct Thrown {
    policy: String,
    result: Progress,
    switch: Option<Written>,
    notes: Vec<String>,
    #[serde(skip)]
    key: String,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Progress {
    Live,
    Ended,
    Unconfirmed,
    Failed,
}

fn length(text: &str) -> Result<Micros> {
    let length = weir_policy::units::duration(text)?;
    ensure!((Micros::SECOND..=switches::MAX_LENGTH).contains(&length), "it must be from 1s to 30d");
    Ok(length)
}

fn reason(text: &str) -> Result<String> {
    ensure!(text.chars().count() <= MAX_REASON_CHARACTERS, "it may have {MAX_REASON_CHARACTERS} characters");
    Ok(text.into())
}

/// `None` if its latest edit is not valid, or needs a ConfigMap. The operator has the last word either way.
pub fn compiled(object: &Object) -> Option<Policy> {
    compile(object.origin.clone(), object.whole.data["spec"].clone(), &Bodies::new()).ok()
}

impl Order {
    pub fn new(effect: Effect, ends: bool) -> Self {
        Self { effect, ends, usual_length: Micros::HOUR }
    }

    pub fn lasting(self, length: Micros) -> Self {
        Self { usual_length: length.max(self.usual_length), ..self }
    }
}

impl Terms {
    pub async fn throw(&self, cluster: &Cluster, policies: Vec<Object>, order: Order) -> Result<()> {
        let review =
            Api::all(cluster.client.clone()).create(&PostParams::default(), &SelfSubjectReview::default()).await;
        let by = review.ok().and_then(|it| it.status?.user_info?.username).unwrap_or_default();
        let since = Timestamp::from_millisecond(Timestamp::now().as_millisecond())?;
        let length = if order.ends { Micros::ZERO } else { self.length.unwrap_or(order.usual_length) };
        let until = since + Duration::from(length);
        let wanted = Written { effect: order.effect, since, until, reason: self.reason.clone(), by };

        let writes = stream::iter(&policies).map(async |object| {
            let (policy, key) = (object.full_name(), object.origin.key());
            match write(cluster, object, &wanted).await {
                Ok((switch, notes)) => Thrown { policy, result: Progress::Unconfirmed, switch, notes, key },
                Err(error) => {
                    Thrown { policy, result: Progress::Failed, switch: None, notes: vec![format!("{error:#}")], key }
                }
            }
        });
        let mut thrown: Vec<_> = writes.buffered(WRITES_AT_ONCE).collect().await;
        let confirmed = confirm(cluster, &policies, &wanted, &mut thrown).await;
        self.output.print(&json!({"switches": thrown}), || thrown.iter().flat_map(text).collect())?;
        confirmed?;
        ensure!(thrown.iter().all(|it| it.result != Progress::Failed), "not every switch could be set");
        Ok(())
    }
}

/// Returns what was written, if anything was, and what the user might not expect of it.
async fn write(cluster: &Cluster, object: &Object, wanted: &Written) -> Result<(Option<Written>, Vec<String>)> {
    let (name, all) = (switches::name(&wanted.effect), switches::read(object.whole.annotations()));
    let on = |name: &str| all.get(name)?.as_ref().ok().filter(|old| old.is_on(wanted.since));
    let (mut written, mut notes) = (wanted.clone(), Vec::new());
    if !wanted.is_on(wanted.since) {
        let Some(old) = on(&name) else { return Ok((None, notes)) };
        (written.effect, written.since) = (old.effect.clone(), old.since);
    } else if let Some(policy) = compiled(object) {
        written.compile(&policy).map_err(|cause| anyhow!(cause))?;
        notes = caveats(&policy, &wanted.effect, on("pause").is_some());
    }
    // Those for keys would pile up. One that ended long ago is not one that somebody else is setting just now.
    let is_old =
        |it: &Written| matches!(it.effect, Effect::Key { .. }) && !it.is_on(wanted.since - Duration::from_mins(1));
    let old = all.iter().filter(|(_, it)| it.as_ref().is_ok_and(is_old)).map(|(name, _)| (name, Value::Null));
    let changes = old.chain([(&name, serde_json::to_string(&written)?.into())]);
    let annotations: serde_json::Map<_, _> = changes.map(|(name, value)| (format!("{PREFIX}{name}"), value)).collect();
    let patch = Patch::Merge(json!({"metadata": {"uid": object.origin.uid, "annotations": annotations}}));
    let params = PatchParams { field_manager: Some(MANAGER.into()), ..PatchParams::default() };
    let api = cluster.api(object.origin.kind, Some(&object.origin.namespace));
    api.patch_metadata(&object.origin.name, &params, &patch).await.map_err(plainly)?;
    Ok((Some(written), notes))
}

fn caveats(policy: &Policy, effect: &Effect, is_paused: bool) -> Vec<String> {
    let mut rules = policy.rules.iter().filter(|rule| !rule.is_meter());
    let is_tuned =
        policy.breaker().is_some_and(|(_, it)| it.timeout.is_some() || it.outliers.is_some() || it.pool.is_some());
    let notes = match effect {
        Effect::Pause => vec![
            (rules.any(|it| it.scope == Scope::PerProxy), "Its PerProxy rules are each proxy's own, and go on."),
            (policy.failure_mode == FailureMode::Deny, "A proxy that cannot reach Weir still denies its requests."),
            (is_tuned, "Its timeout, outlierDetection and connectionPool are each proxy's own, and go on."),
        ],
        _ if is_paused => vec![(true, "The policy is paused, so no traffic changes until the pause ends.")],
        Effect::Key { rule, .. } => {
            vec![(
                rules.any(|it| it.name == *rule && it.mode == Mode::Shadow),
                "The rule is in shadow, so no traffic changes.",
            )]
        }
        _ => vec![(rules.all(|it| it.mode == Mode::Shadow), "The policy is in shadow, so no traffic changes.")],
    };
    notes.into_iter().filter(|(holds, _)| *holds).map(|(_, note)| note.into()).collect()
}

/// It goes by each policy's status, so it needs no rights in Weir's own namespace.
async fn confirm(cluster: &Cluster, policies: &[Object], wanted: &Written, thrown: &mut [Thrown]) -> Result<()> {
    let mut kinds: Vec<_> = policies.iter().map(|policy| policy.origin.kind).collect();
    kinds.sort();
    kinds.dedup();
    let only = policies
        .first()
        .map(|first| &first.origin.name)
        .filter(|name| policies.iter().all(|it| it.origin.name == **name));
    let (name, mut give_up) = (switches::name(&wanted.effect), Instant::now() + PATIENCE);
    while thrown.iter().any(|it| it.result == Progress::Unconfirmed) {
        if give_up < Instant::now() {
            bail!("it is written, but not every server replica has confirmed it; run weir doctor");
        }
        let asked = Instant::now();
        let now = cluster.policies(&kinds, only.map(String::as_str)).await.context("it is written, but unconfirmed")?;
        let now: std::collections::HashMap<_, _> = now.iter().map(|it| (it.origin.key(), &it.status)).collect();
        for one in thrown.iter_mut().filter(|it| it.result == Progress::Unconfirmed) {
            let Some(status) = now.get(&one.key) else { continue };
            let listed = status.switches.iter().find(|it| it.name == name);
            one.result = match wanted.state_in(status) {
                _ if !wanted.is_on(wanted.since) && listed.is_none_or(|it| it.state == SwitchState::Refused) => {
                    Progress::Ended
                }
                Some(SwitchState::Live) => Progress::Live,
                Some(SwitchState::Refused) => {
                    one.notes.extend(listed.map(|it| it.message.clone()));
                    one.notes.push("It takes effect if that is mended in time, unless you end it.".into());
                    Progress::Failed
                }
                _ => continue,
            };
            give_up = Instant::now() + PATIENCE;
        }
        if thrown.iter().any(|it| it.result == Progress::Unconfirmed) {
            // A long list must leave the API server time for the operator.
            tokio::time::sleep(POLL.max(asked.elapsed())).await;
        }
    }
    Ok(())
}

fn text(Thrown { policy, result, switch, notes, .. }: &Thrown) -> Vec<String> {
    let said = match (switch, *result) {
        (_, Progress::Failed) => "failed".into(),
        (None, _) => "no such switch is on".into(),
        (Some(it), Progress::Live) => {
            format!("{} is live for {}, until {:.0}", it.effect, between(it.since, it.until), it.until)
        }
        (Some(it), Progress::Ended) => format!("{} has ended", it.effect),
        (Some(it), _) => format!("{} is not confirmed", it.effect),
    };
    [format!("{policy}: {said}")].into_iter().chain(notes.iter().map(|note| format!("  {note}"))).collect()
}
