//! What a replica says of itself, to the operator and to people.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::breaker::Switch;
use crate::breaker::record::{State, Transition};
use crate::fairness::format_bytes;
use crate::key::KeyId;
use crate::time::Micros;

/// To see keys at the admin port, a caller shows the pass that is in the replica's Lease. So RBAC decides who may.
pub const PASS_HEADER: &str = "x-weir-pass";

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Serving {
    /// Tells this replica from one that had its address before.
    pub replica: String,
    /// By [`crate::snapshot::Origin::key`]. `None` until the first snapshot, and so until the replica takes traffic.
    pub policies: Option<BTreeMap<String, Served>>,
    pub store: Store,
    #[serde(default, skip_serializing_if = "Vec::is_empty", rename = "exhaustedBudgets")]
    pub exhausted_budgets: Vec<ExhaustedBudget>,
    /// Pass it as the `since` parameter of the next request to get only the policies that have changed.
    #[serde(default)]
    pub sequence: u64,
    /// True if `policies` has only those that have changed since the request's `since`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not", rename = "isIncremental")]
    pub is_incremental: bool,
}

/// A namespace or a policy that has used its budget for counters, so that its new keys follow `failureMode`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ExhaustedBudget {
    pub namespace: String,
    /// The name of a RateLimitPolicy, if the rest of the namespace is not affected.
    pub policy: Option<String>,
    pub is_in_redis: bool,
    pub used_bytes: usize,
    pub budget_bytes: usize,
}

impl std::fmt::Display for ExhaustedBudget {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &self.policy {
            Some(policy) => write!(f, "The counters of policy {}/{policy}", self.namespace)?,
            None => write!(f, "The counters of namespace {}", self.namespace)?,
        }
        let store = if self.is_in_redis { "Redis" } else { "a server's memory" };
        write!(
            f,
            " use {} in {store}, and its budget is {}",
            format_bytes(self.used_bytes),
            format_bytes(self.budget_bytes)
        )
    }
}

/// Where a replica counts.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Store {
    #[default]
    Memory,
    Redis,
    /// Some checks or all follow their policy's `failureMode`, for this reason.
    RedisFailing(String),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Served {
    /// From [`crate::snapshot::Snapshot::revision`]. It is empty for a policy that is unsupported.
    pub revision: String,
    /// Why this replica cannot enforce the stored version of the policy.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unsupported: Option<String>,
    /// When a proxy last called for one of the policy's targets or for its domain, in seconds since the epoch.
    pub last_called: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub breaker: Option<BreakerView>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub level: Option<LevelView>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LevelView {
    pub level: u8,
    pub cause: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct BreakerView {
    pub state: State,
    pub switch: Switch,
    pub transitions: Vec<Transition>,
    pub next_probe: Option<Micros>,
    /// Of the calls in its window, if there are any.
    pub failure_percent: Option<u64>,
}

impl LevelView {
    /// The one that speaks for a fleet.
    pub fn highest<'a>(all: impl Iterator<Item = &'a Served>) -> Option<&'a Self> {
        all.filter_map(|served| served.level.as_ref()).max_by_key(|view| (view.level, &view.cause))
    }
}

impl BreakerView {
    /// The one that speaks for a fleet.
    pub fn most_open<'a>(all: impl Iterator<Item = &'a Served>) -> Option<&'a Self> {
        let views = all.filter_map(|served| served.breaker.as_ref());
        views.max_by_key(|view| (view.in_effect(), view.transitions.last().map(|last| last.at)))
    }

    pub fn in_effect(&self) -> State {
        self.switch.over(self.state)
    }

    pub fn name(&self) -> String {
        if self.switch == Switch::Auto { format!("{:?}", self.state) } else { format!("{:?}", self.switch) }
    }
}

/// One key's traffic of the last few seconds, by the second.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TopKey {
    pub namespace: String,
    pub policy: String,
    pub rule: String,
    pub id: KeyId,
    /// Masked, if it may be a secret.
    pub key: String,
    pub requests: f64,
    /// Also those that a rule in shadow would have refused.
    pub refused: f64,
}

impl TopKey {
    /// Adds up the rows for each key, and puts the busiest first.
    pub fn merged(rows: impl IntoIterator<Item = Self>) -> Vec<Self> {
        let mut all = BTreeMap::<_, Self>::new();
        for row in rows {
            all.entry((row.id, row.rule.clone()))
                .and_modify(|it| (it.requests, it.refused) = (it.requests + row.requests, it.refused + row.refused))
                .or_insert(row);
        }
        let mut all: Vec<_> = all.into_values().collect();
        all.sort_by(|a, b| b.requests.total_cmp(&a.requests));
        all
    }

    /// Those of `rows` that are refused, the most refused first.
    pub fn most_refused(rows: &[Self]) -> Vec<Self> {
        let mut refused: Vec<_> = rows.iter().filter(|row| row.refused > 0.0).cloned().collect();
        refused.sort_by(|a, b| b.refused.total_cmp(&a.refused));
        refused
    }
}
