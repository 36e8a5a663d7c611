//! `weir status`.

use anyhow::Result;
use k8s_openapi::jiff::Timestamp;
use serde::Serialize;
use weir_engine::serving::{BreakerView, LevelView, Serving};
use weir_engine::snapshot::PolicyKind;
use weir_engine::switch::Effect;
use weir_policy::crd::{BreakerStatus, LevelStatus, SwitchState, SwitchStatus};
use weir_policy::switches::{self, Written};
use weir_policy::time::timestamp;

use crate::access::{Access, Cluster, Object};
use crate::output::{Output, between};

#[derive(clap::Args)]
pub struct Status {
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    access: Access,
}

#[derive(Serialize)]
struct Report {
    policies: Vec<Row>,
    warnings: Vec<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Row {
    kind: PolicyKind,
    namespace: String,
    name: String,
    target: Option<String>,
    mode: String,
    ready: bool,
    reason: String,
    message: String,
    #[serde(flatten)]
    state: State,
    last_called: Option<Timestamp>,
    switches: Vec<SwitchRow>,
    #[serde(skip)]
    short_name: String,
}

/// Of a breaker, or a level.
#[derive(Default, Serialize)]
struct State {
    #[serde(rename = "state")]
    name: Option<String>,
    cause: Option<String>,
    since: Option<Timestamp>,
}

#[derive(Serialize)]
struct SwitchRow {
    state: SwitchState,
    #[serde(flatten)]
    written: Written,
}

impl Status {
    pub async fn run(&self) -> Result<()> {
        let cluster = self.access.connect().await?;
        let (policies, (answers, mut warnings)) =
            tokio::join!(cluster.policies(&PolicyKind::ALL, None), live(&cluster));
        let now = Timestamp::now();
        let rows = policies?.into_iter().map(|policy| {
            for SwitchStatus { name, state, message } in &policy.status.switches {
                let is_wanted = policy.switches_on(now).any(|it| switches::name(&it.effect) == *name);
                let trouble = match state {
                    SwitchState::Refused => "is refused",
                    _ if is_wanted || switches::has_run_out(message, now) => continue,
                    _ => "was ended, but may still be in force",
                };
                warnings.push(format!("{}: the switch {name} {trouble}: {message}", policy.full_name()));
            }
            row(&policy, &answers, now)
        });
        let report = Report { policies: rows.collect(), warnings };
        self.output.print(&report, || text(&report, &cluster, now))
    }
}

/// The replicas' own word, which holds while the operator is down too.
async fn live(cluster: &Cluster) -> (Vec<Serving>, Vec<String>) {
    let asked = async {
        let servers = cluster.servers().await?;
        let (answers, missing) = servers.gather("/serving", None).await?;
        anyhow::Ok((answers.into_iter().map(|(_, answer)| answer).collect(), missing))
    };
    let (asked, has_leader) = tokio::join!(asked, cluster.has_leader());
    let secondhand = |error| (Vec::new(), vec![format!("States are as the operator last wrote them: {error:#}")]);
    let (answers, mut warnings) = asked.unwrap_or_else(secondhand);
    if has_leader.is_ok_and(|has| !has) {
        warnings.push("No operator is running, so READY may be out of date and new switches wait.".into());
    }
    (answers, warnings)
}

fn row(policy: &Object, answers: &[Serving], now: Timestamp) -> Row {
    let written = policy.switches_on(now);
    let switches = written
        .map(|written| SwitchRow { state: written.state_in(&policy.status).unwrap_or(SwitchState::Pending), written });
    let switches: Vec<_> = switches.collect();
    let is_paused = switches.iter().any(|it| it.written.effect == Effect::Pause && it.state == SwitchState::Live);
    let mode = if is_paused { "Paused" } else { policy.whole.data["spec"]["mode"].as_str().unwrap_or_default() };
    let ((ready, reason, message), origin) = (policy.readiness(), policy.origin.clone());
    Row {
        kind: origin.kind,
        namespace: origin.namespace,
        name: origin.name,
        target: policy.status.target.clone(),
        mode: mode.into(),
        ready,
        reason: reason.into(),
        message: message.into(),
        state: state(policy, answers),
        last_called: policy.last_called(answers),
        switches,
        short_name: policy.short_name(),
    }
}

fn state(policy: &Object, answers: &[Serving]) -> State {
    let status = &policy.whole.data["status"];
    let breaker: BreakerStatus = serde_json::from_value(status.clone()).unwrap_or_default();
    let level: LevelStatus = serde_json::from_value(status.clone()).unwrap_or_default();
    if let Some(view) = BreakerView::most_open(policy.served(answers)) {
        let last = view.transitions.last().map(|it| (format!("{:?}", it.cause), timestamp(it.at)));
        return State::of_breaker(view.name(), last);
    }
    if let Some(state) = breaker.state {
        return State::of_breaker(state, breaker.transitions.last().map(|it| (format!("{:?}", it.cause), it.time.0)));
    }
    let view = LevelView::highest(policy.served(answers));
    let current = view.map(|view| view.level).or(level.level);
    State {
        name: current.map(|level| format!("Level {level}")),
        cause: view.map(|view| view.cause.clone()).or(level.level_cause).filter(|cause| !cause.is_empty()),
        since: level.level_since.filter(|_| current == level.level).map(|time| time.0),
    }
}

impl State {
    /// Transitions say nothing of a state that is forced.
    fn of_breaker(state: String, last: Option<(String, Timestamp)>) -> Self {
        let (cause, since) = last.filter(|_| !state.starts_with("Forced")).unzip();
        Self { name: Some(state), cause, since }
    }
}

fn text(report: &Report, cluster: &Cluster, now: Timestamp) -> Vec<String> {
    let (rows, none) = (&report.policies, || "-".to_owned());
    let age = |time: Option<Timestamp>| time.map(|time| between(time, now));
    let name = |row: &Row| match cluster.namespace {
        Some(_) => row.short_name.clone(),
        None => format!("{}\t{}", row.namespace, row.short_name),
    };
    let head = if cluster.namespace.is_some() { "POLICY" } else { "NAMESPACE\tPOLICY" };
    let mut lines = vec![format!("{head}\tTARGET\tMODE\tREADY\tSTATE\tFOR\tCAUSE\tLAST CALL")];
    lines.extend(rows.iter().map(|row| {
        let State { name: state, cause, since } = &row.state;
        let ready = if row.ready { "True" } else { &row.reason };
        let known = [row.target.clone(), Some(row.mode.clone()), Some(ready.into()), state.clone(), age(*since)];
        let cells = known.into_iter().chain([cause.clone()]).map(|cell| cell.unwrap_or_else(none));
        let called = age(row.last_called).map_or_else(|| "never".into(), |age| format!("{age} ago"));
        format!("{}\t{}\t{called}", name(row), cells.collect::<Vec<_>>().join("\t"))
    }));
    if rows.is_empty() {
        lines = vec![format!("There are no policies in {}.", cluster.place())];
    }
    if rows.iter().any(|row| !row.switches.is_empty()) {
        lines.extend([String::new(), format!("{head}\tSWITCH\tSTATE\tAGE\tENDS IN\tREASON")]);
    }
    for (row, SwitchRow { state, written }) in rows.iter().flat_map(|row| row.switches.iter().map(move |it| (row, it)))
    {
        let (age, left) = (between(written.since, now), between(now, written.until));
        lines.push(format!("{}\t{}\t{state:?}\t{age}\t{left}\t{}", name(row), written.effect, written.grounds()));
    }
    let unready =
        rows.iter().filter(|row| !row.ready).map(|it| format!("{}/{}: {}", it.namespace, it.name, it.message));
    let remarks: Vec<_> = unready.chain(report.warnings.iter().cloned()).collect();
    lines.extend((!remarks.is_empty()).then(String::new).into_iter().chain(remarks));
    lines
}
