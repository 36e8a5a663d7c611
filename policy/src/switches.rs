//! Incident switches as annotations on a policy. Their text is a stored format.

use std::collections::BTreeMap;

use k8s_openapi::jiff::Timestamp;
use serde::{Deserialize, Serialize};
use weir_engine::snapshot::{Origin, Policy, PolicyKind};
use weir_engine::switch::{Change, Effect, Switch};
use weir_engine::time::Micros;

use crate::time::micros;

use crate::crd::{PolicyStatus, SwitchState};

pub const PREFIX: &str = "switch.weir.dev/";
/// Not the operator's, and not one that a GitOps tool takes over.
pub const MANAGER: &str = "weir-switch";
/// Of one policy. Kubernetes allows an object 256 KiB of annotations.
pub const MAX_SWITCHES: usize = 200;
pub const MAX_REASON_CHARACTERS: usize = 200;
/// A reset may wait for as long as a yearly quota lasts.
pub const MAX_RESET: Micros = Micros::from_secs(372 * 86_400);
pub const MAX_LENGTH: Micros = Micros::from_secs(30 * 86_400);

/// One that is ended early stays, with its end moved, so that the reason for that is on record too.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Written {
    pub effect: Effect,
    pub since: Timestamp,
    pub until: Timestamp,
    #[serde(default)]
    pub reason: String,
    /// As the API server knows the user. The command writes it, so it is no proof.
    #[serde(default)]
    pub by: String,
}

/// A policy's switches by name, or why each cannot be read.
pub type Switches = BTreeMap<String, Result<Written, String>>;

/// The end of its annotation's name. A switch takes the place of another with the same name.
pub fn name(effect: &Effect) -> String {
    match effect {
        Effect::Pause => "pause".into(),
        Effect::Breaker(_) => "breaker".into(),
        Effect::Level(_) => "level".into(),
        Effect::Key { rule, id, change } => {
            let verb = if *change == Change::Reset { "reset" } else { "key" };
            format!("{verb}-{id}-{:016x}", Origin::default().rule_id(rule))
        }
    }
}

pub fn read(annotations: &BTreeMap<String, String>) -> Switches {
    let own = annotations.iter().filter_map(|(key, text)| Some((key.strip_prefix(PREFIX)?, text)));
    let parse = |key: &str, text: &str| {
        let written: Written = serde_json::from_str(text).map_err(|error| format!("it does not parse: {error}"))?;
        let wanted = name(&written.effect);
        if wanted == key { Ok(written) } else { Err(format!("its name must be {PREFIX}{wanted}")) }
    };
    own.map(|(key, text)| (key.into(), parse(key, text))).collect()
}

/// For the message of an entry in a status, which stays there while no operator runs.
pub fn has_run_out(message: &str, now: Timestamp) -> bool {
    let until = message.split_once(" until ").and_then(|(_, rest)| rest.split(": ").next()?.parse::<Timestamp>().ok());
    until.is_some_and(|until| until <= now)
}

impl Written {
    pub fn is_on(&self, now: Timestamp) -> bool {
        now < self.until
    }

    /// What the servers need of it, or why it cannot be used on this policy.
    pub fn compile(&self, policy: &Policy) -> Result<Switch, String> {
        let (since, until) = (micros(self.since), micros(self.until));
        let longest = if let Effect::Key { change: Change::Reset, .. } = self.effect { MAX_RESET } else { MAX_LENGTH };
        match &self.effect {
            _ if until - since > longest => Err(format!("it may last at most {longest}")),
            Effect::Breaker(_) if policy.origin.kind != PolicyKind::CircuitBreakerPolicy => {
                Err("only a CircuitBreakerPolicy has a breaker".into())
            }
            Effect::Level(level) if policy.levels.is_none() || *level > 3 => {
                Err("only a DegradePolicy has a level, from 0 to 3".into())
            }
            Effect::Key { rule, .. } if !policy.counting_rules().any(|it| it.name == *rule) => {
                Err(format!("the policy has no rule {rule:?} with limits that Weir counts"))
            }
            effect => Ok(Switch { effect: effect.clone(), since, until }),
        }
    }

    /// What the operator has made of it. `None` until it has seen this very one.
    pub fn state_in(&self, status: &PolicyStatus) -> Option<SwitchState> {
        status.switches.iter().find(|it| it.message.starts_with(&self.head())).map(|it| it.state)
    }

    /// What its entry in a status starts with.
    pub fn head(&self) -> String {
        format!("{} until {:.3}", self.effect, self.until)
    }

    /// Who set it and why, on one line.
    pub fn grounds(&self) -> String {
        let plain = |text: &str| -> String {
            text.chars().take(MAX_REASON_CHARACTERS).map(|it| if it.is_control() { ' ' } else { it }).collect()
        };
        let reason = if self.reason.is_empty() { "no reason given".into() } else { plain(&self.reason) };
        if self.by.is_empty() { reason } else { format!("{reason} ({})", plain(&self.by)) }
    }
}

impl std::fmt::Display for Written {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}: {}", self.head(), self.grounds())
    }
}
