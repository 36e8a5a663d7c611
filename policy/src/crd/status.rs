use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// What the operator made of the policy.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct PolicyStatus {
    /// Accepted is True when this generation compiled, Programmed when the mesh objects for all its targets are
    /// written, and Ready when every server replica confirms it too. StoreReady is False while failureMode applies.
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
    /// In a mesh, the result for each target of the accepted generation.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub ancestors: Vec<Ancestor>,
    /// When a proxy last called for one of the targets, or for the domain. It is updated at most once a minute.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_called_time: Option<Time>,
    /// The generation that is in the snapshot. After a bad edit, this is the last good one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub accepted_generation: Option<i64>,
    /// The targets or the domain of the accepted generation, in short.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub target: Option<String>,
    /// The incident switches on this policy.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub switches: Vec<SwitchStatus>,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
pub struct SwitchStatus {
    /// Its annotation, without the prefix switch.weir.dev/.
    pub name: String,
    /// Live once every server replica confirms it, and Ending until none has it. Refused if it cannot be used.
    pub state: SwitchState,
    /// What it does, until when, and why. For one that is refused, what is wrong.
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
pub enum SwitchState {
    Pending,
    Live,
    Ending,
    Refused,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Ancestor {
    /// The target.
    pub ancestor_ref: AncestorRef,
    /// Who wrote this entry.
    pub controller_name: String,
    /// Accepted is True when the target exists and can be limited, and Programmed when all its HTTP traffic is.
    pub conditions: Vec<Condition>,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct AncestorRef {
    /// The kind's API group.
    pub group: String,
    /// The kind of object.
    pub kind: String,
    /// The object's namespace.
    pub namespace: String,
    /// The object's name.
    pub name: String,
    /// The port, listener or route rule.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub section_name: Option<String>,
}
