#![expect(clippy::duplicated_attributes, reason = "each printer column has its own type")]

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use weir_engine::degrade::Trigger;
use weir_engine::snapshot::Mode;

use super::{Header, Match, OBJECT_NAME, PLAIN_NAME, PRINTABLE, PolicyStatus, TargetRef, cel, cel_one_of};
use crate::units::{DURATION_PATTERN, RATE_PATTERN};

pub(crate) const SIGNALS: [&str; 4] = ["requestRateAbove", "p99LatencyAbove", "errorPercentAbove", "breakerOpen"];
pub(crate) const FALLBACKS: [&str; 4] = ["stale", "respond", "reroute", "signal"];
pub(crate) const NO_TRIGGER: &str = "set levelAtLeast or events";
pub(crate) const LATE_REROUTE: &str =
    "reroute cannot follow an UpstreamError, because Envoy has sent the request's body by then; use BreakerOpen";
pub(crate) const LATE_SIGNAL: &str =
    "signal passes the request on, which an event has already ruled out or done; use it with levelAtLeast alone";
/// A ConfigMap needs this label for a fallback to take its body from it.
pub const BODY_LABEL: &str = "weir.dev/fallback";

/// When to give up what is not core, and what to answer in its place.
#[derive(CustomResource, Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[kube(
    group = "weir.dev",
    version = "v1alpha1",
    kind = "DegradePolicy",
    namespaced,
    shortname = "wdp",
    category = "weir",
    status = "DegradePolicyStatus",
    doc = "Sheds what is not core by levels, and answers when a breaker, a limit or the upstream will not.",
    label("gateway.networking.k8s.io/policy", "Direct"),
    printcolumn(name = "Target", type_ = "string", json_path = ".status.target"),
    printcolumn(name = "Mode", type_ = "string", json_path = ".spec.mode"),
    printcolumn(name = "Level", type_ = "integer", json_path = ".status.level"),
    printcolumn(name = "For", type_ = "date", json_path = ".status.levelSince"),
    printcolumn(name = "Cause", type_ = "string", json_path = ".status.levelCause"),
    printcolumn(name = "Ready", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].status"),
    printcolumn(name = "Reason", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].reason"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[serde(rename_all = "camelCase")]
pub struct DegradePolicySpec {
    /// The objects whose traffic may be degraded.
    #[schemars(length(min = 1, max = 16))]
    pub target_refs: Vec<TargetRef>,
    /// Enforce serves fallbacks. Shadow follows the level and counts what it would serve, but changes no traffic.
    #[serde(default)]
    pub mode: Mode,
    /// The manual switch. The level in force is the highest of this and those that escalate has raised.
    #[schemars(range(min = 0, max = 3))]
    pub level: Option<i64>,
    /// When the manual level ends by itself.
    pub until: Option<Time>,
    /// Signals that raise the level.
    #[schemars(length(max = 16))]
    pub escalate: Option<Vec<Escalate>>,
    /// Calm for this long steps a raised level down by one. The default is 60s.
    #[schemars(length(max = 32), pattern(DURATION_PATTERN))]
    pub recover_after: Option<String>,
    /// Requests that no rule of any policy on these targets may degrade.
    #[schemars(length(max = 32))]
    pub protect: Option<Vec<Match>>,
    /// The first rule that matches a request and is triggered applies.
    #[schemars(length(max = 256))]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["name"]))]
    pub rules: Option<Vec<DegradeRule>>,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = cel_one_of(&SIGNALS)))]
pub struct Escalate {
    /// The level to raise to.
    #[schemars(range(min = 1, max = 3))]
    pub level: i64,
    /// Whose traffic to measure, in this namespace. The default is the policy's targets.
    pub watch: Option<TargetRef>,
    /// Requests that are made, whether or not they are served.
    #[schemars(length(max = 64), pattern(RATE_PATTERN))]
    pub request_rate_above: Option<String>,
    /// The time until answers begin, over 10s.
    #[schemars(length(max = 32), pattern(DURATION_PATTERN))]
    pub p99_latency_above: Option<String>,
    /// The share of calls that end in a 5xx, a timeout or a reset, over 10s.
    #[schemars(range(min = 0, max = 99))]
    pub error_percent_above: Option<i64>,
    /// The name of a CircuitBreakerPolicy in this namespace, for as long as it is not closed.
    #[schemars(length(max = 253), pattern(OBJECT_NAME))]
    pub breaker_open: Option<String>,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[schemars(extend("x-kubernetes-validations" = cel(&[
    ("!has(self.when.events) || !('UpstreamError' in self.when.events) || self.fallback.all(f, !has(f.reroute))", LATE_REROUTE),
    ("!has(self.when.events) || self.fallback.all(f, !has(f.signal))", LATE_SIGNAL),
])))]
pub struct DegradeRule {
    /// Names the rule in metrics and in x-weir-degraded.
    #[schemars(length(max = 63), pattern(PLAIN_NAME))]
    pub name: String,
    /// This rule's own mode, in place of the policy's.
    pub mode: Option<Mode>,
    /// The rule applies if any item holds. Without any, it applies to all traffic.
    #[schemars(length(max = 32))]
    pub r#match: Option<Vec<Match>>,
    /// The rule does not apply if any item holds.
    #[schemars(length(max = 32))]
    pub except: Option<Vec<Match>>,
    /// Any one of these triggers it.
    pub when: When,
    /// The first that can serve does. If none can, the request goes on as it would have.
    #[schemars(length(min = 1, max = 8))]
    pub fallback: Vec<Fallback>,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = cel(&[("has(self.levelAtLeast) || has(self.events)", NO_TRIGGER)])))]
pub struct When {
    /// The policy's level is this or higher.
    #[schemars(range(min = 1, max = 3))]
    pub level_at_least: Option<i64>,
    /// A breaker or a limit refuses this request, or the upstream fails it with a 5xx, a timeout or no host.
    #[schemars(length(min = 1, max = 3))]
    pub events: Option<Vec<Trigger>>,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[schemars(extend("x-kubernetes-validations" = cel_one_of(&FALLBACKS)))]
pub struct Fallback {
    /// The last good reply to the same GET from the same caller.
    pub stale: Option<Stale>,
    /// A fixed reply. A status below 307 answers only GET and HEAD, unless the rule's match names the method.
    pub respond: Option<Respond>,
    /// Sends the request to another Service.
    pub reroute: Option<Reroute>,
    /// Passes the request on with x-weir-degrade-level.
    pub signal: Option<Signal>,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct Signal {}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Stale {
    /// The oldest reply to serve, from 1s to 1d. The default is 10m.
    #[schemars(length(max = 32), pattern(DURATION_PATTERN))]
    pub max_age: Option<String>,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Respond {
    /// The HTTP status. The default is 503.
    #[schemars(range(min = 200, max = 599))]
    pub status: Option<i32>,
    /// The body, sent as written.
    #[schemars(length(max = 16_384))]
    pub body: Option<String>,
    /// In place of body, up to 256 KiB of text from a ConfigMap in this namespace with the label weir.dev/fallback.
    pub body_from: Option<BodyFrom>,
    /// The body's type. The default is application/json for a body that is JSON, and text/plain for any other.
    #[schemars(length(min = 1, max = 256), pattern(PRINTABLE))]
    pub content_type: Option<String>,
    /// Headers to add.
    #[schemars(length(max = 16))]
    pub headers: Option<Vec<Header>>,
    /// The error that gRPC callers get, by name or number. The default is UNAVAILABLE, unless the status is a 2xx.
    pub grpc_code: Option<IntOrString>,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct BodyFrom {
    /// The ConfigMap's name.
    #[schemars(length(max = 253), pattern(OBJECT_NAME))]
    pub config_map: String,
    /// The key in its data.
    #[schemars(length(min = 1, max = 253))]
    pub key: String,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct Reroute {
    /// A Service in this namespace.
    #[schemars(length(max = 63), pattern(OBJECT_NAME))]
    pub service: String,
    /// Its port.
    #[schemars(range(min = 1, max = 65_535))]
    pub port: u16,
    /// Replaces the top-level model of a JSON body, which must declare a length under 1 MB.
    #[schemars(length(min = 1, max = 256), pattern(PRINTABLE))]
    pub model: Option<String>,
}

/// What the operator made of the policy, and its level.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
pub struct DegradePolicyStatus {
    #[serde(flatten)]
    pub policy: PolicyStatus,
    #[serde(flatten)]
    pub level: LevelStatus,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct LevelStatus {
    /// The level in force. Where replicas differ, the highest.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub level: Option<u8>,
    /// What raised it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub level_cause: Option<String>,
    /// When it last changed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub level_since: Option<Time>,
}
