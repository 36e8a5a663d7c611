#![expect(clippy::duplicated_attributes, reason = "each printer column has its own type")]

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{MicroTime, Time};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use weir_engine::breaker::Switch;
use weir_engine::breaker::record::{Cause, State};
use weir_engine::snapshot::Mode;

use super::{Match, PolicyStatus, TargetRef, cel};
use crate::units::DURATION_PATTERN;

pub(crate) const HOSTS_ONLY: &str = "outlierDetection and connectionPool act on a host's endpoints, so every target must \
    be a Service or a ServiceEntry";
pub(crate) const EMPTY_POOL: &str = "set maxConnections, maxPendingRequests or maxRequests";

/// The calls to watch, when to cut them off, and how to let them back.
#[derive(CustomResource, Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[kube(
    group = "weir.dev",
    version = "v1alpha1",
    kind = "CircuitBreakerPolicy",
    namespaced,
    shortname = "wcb",
    category = "weir",
    status = "BreakerPolicyStatus",
    doc = "Cuts off a failing dependency for all its callers at once, and probes it until it is well.",
    label("gateway.networking.k8s.io/policy", "Direct"),
    printcolumn(name = "Target", type_ = "string", json_path = ".status.target"),
    printcolumn(name = "Mode", type_ = "string", json_path = ".spec.mode"),
    printcolumn(name = "State", type_ = "string", json_path = ".status.state"),
    printcolumn(name = "Failure rate", type_ = "string", json_path = ".status.failureRate"),
    printcolumn(name = "Next probe", type_ = "string", json_path = ".status.nextProbeTime"),
    printcolumn(name = "Ready", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].status"),
    printcolumn(name = "Reason", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].reason"),
    printcolumn(name = "Last call", type_ = "date", json_path = ".status.lastCalledTime"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"),
    printcolumn(
        name = "Message",
        type_ = "string",
        json_path = ".status.conditions[?(@.type==\"Ready\")].message",
        priority = 1
    )
)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = cel(&[(
    "!has(self.outlierDetection) && !has(self.connectionPool) || self.targetRefs.all(t, t.kind.startsWith('Service'))",
    HOSTS_ONLY,
)])))]
pub struct CircuitBreakerPolicySpec {
    /// The objects whose traffic is watched. They share the one breaker.
    #[schemars(length(min = 1, max = 16))]
    pub target_refs: Vec<TargetRef>,
    /// Enforce refuses calls while the breaker is open. Shadow runs the breaker and reports it, but changes no traffic.
    #[serde(default)]
    pub mode: Mode,
    /// The breaker has the calls for which any item holds. Without any, it has all of them.
    #[schemars(length(max = 32))]
    pub r#match: Option<Vec<Match>>,
    /// It leaves out the calls for which any item holds.
    #[schemars(length(max = 32))]
    pub except: Option<Vec<Match>>,
    /// The sliding time over which results are counted, from 1s to 1h. The default is 10s.
    #[schemars(length(max = 32), pattern(DURATION_PATTERN))]
    pub window: Option<String>,
    /// The fewest calls in the window for a percentage to trip it, and the fewest that must hang. The default is 20.
    #[schemars(range(min = 1, max = 1_000_000_000))]
    pub minimum_calls: Option<i64>,
    /// Any one of these opens the breaker, on being reached. The default is an errorPercent of 50.
    pub trip: Option<Trip>,
    /// Which answers are errors. Timeouts, resets and having no healthy host always are.
    pub failures: Option<Failures>,
    /// How long calls are refused.
    pub open: Option<Open>,
    /// The calls that test the dependency after that.
    pub half_open: Option<HalfOpen>,
    /// After closing, the time over which the share of calls that pass grows from a tenth to all. The default is 0s.
    #[schemars(length(max = 32), pattern(DURATION_PATTERN))]
    pub ramp_up: Option<String>,
    /// Auto follows the calls' results. ForcedOpen refuses every call, and ForcedClosed none.
    #[serde(default)]
    pub state: Switch,
    /// How long each proxy waits for a whole answer, with its retries, in place of the route's own timeout. It cuts
    /// off streams too.
    #[schemars(length(max = 32), pattern(DURATION_PATTERN))]
    pub timeout: Option<String>,
    /// Has each proxy stop using single endpoints that fail. It covers all calls to the target, whatever match says.
    pub outlier_detection: Option<OutlierDetection>,
    /// Limits what each proxy has under way to the target, whatever match says. It needs Istio 1.31 or later.
    pub connection_pool: Option<ConnectionPool>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Trip {
    /// The share of the window's calls that failed.
    #[schemars(range(min = 1, max = 100))]
    pub error_percent: Option<i64>,
    /// The share of the window's calls that were slow.
    pub slow_calls: Option<SlowCalls>,
    /// Errors in a row, across all callers.
    #[schemars(range(min = 1, max = 1_000_000_000))]
    pub consecutive_errors: Option<i64>,
    /// Errors in the window.
    #[schemars(range(min = 1, max = 1_000_000_000))]
    pub error_count: Option<i64>,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SlowCalls {
    /// From the end of the request to the start of the answer.
    #[schemars(length(max = 32), pattern(DURATION_PATTERN))]
    pub longer_than: String,
    /// The default is 50.
    #[schemars(range(min = 1, max = 100))]
    pub percent: Option<i64>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Failures {
    /// HTTP statuses, each as 429, 500-504 or 5xx. The default is 500-599.
    #[schemars(length(max = 32))]
    pub statuses: Option<Vec<IntOrString>>,
    /// gRPC codes, by name or number. The default is UNKNOWN, DEADLINE_EXCEEDED, INTERNAL, UNAVAILABLE and DATA_LOSS.
    #[schemars(length(max = 32))]
    pub grpc_codes: Option<Vec<IntOrString>>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Open {
    /// After a trip. It doubles after each round of probes that fails. The default is 30s.
    #[schemars(length(max = 32), pattern(DURATION_PATTERN))]
    pub duration: Option<String>,
    /// Where the doubling stops. The default is 5m, or the duration if that is longer.
    #[schemars(length(max = 32), pattern(DURATION_PATTERN))]
    pub max_duration: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
pub struct HalfOpen {
    /// How many calls pass, across the whole fleet. All must succeed for the breaker to close. The default is 3.
    #[schemars(range(min = 1, max = 100))]
    pub probes: Option<i64>,
    /// A probe whose answer has not begun by then has failed. The default is 10s, or the timeout if that is longer.
    #[schemars(length(max = 32), pattern(DURATION_PATTERN))]
    pub timeout: Option<String>,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct OutlierDetection {
    /// The 5xx answers, timeouts and resets in a row that eject an endpoint. The default is 5.
    #[schemars(range(min = 1, max = 1_000_000_000))]
    pub consecutive_errors: Option<i64>,
    /// For how long. An endpoint that fails again at once is ejected for longer, up to 5m. The default is 30s.
    #[schemars(length(max = 32), pattern(DURATION_PATTERN))]
    pub eject_for: Option<String>,
    /// The most endpoints that may be ejected at once, rounded down: 10 ejects none of 9. The default is 50.
    #[schemars(range(min = 1, max = 100))]
    pub max_ejected_percent: Option<i64>,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = cel(&[(
    "has(self.maxConnections) || has(self.maxPendingRequests) || has(self.maxRequests)",
    EMPTY_POOL,
)])))]
pub struct ConnectionPool {
    /// Connections.
    #[schemars(range(min = 1, max = 1_000_000_000))]
    pub max_connections: Option<i64>,
    /// Requests that are waiting for a connection.
    #[schemars(range(min = 1, max = 1_000_000_000))]
    pub max_pending_requests: Option<i64>,
    /// Requests in flight.
    #[schemars(range(min = 1, max = 1_000_000_000))]
    pub max_requests: Option<i64>,
}

/// What the operator made of the policy, and where its breaker stands.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct BreakerPolicyStatus {
    #[serde(flatten)]
    pub policy: PolicyStatus,
    #[serde(flatten)]
    pub breaker: BreakerStatus,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct BreakerStatus {
    /// Closed, Open, HalfOpen, ForcedOpen or ForcedClosed. Where replicas differ, the most open.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub state: Option<String>,
    /// The share of the window's calls that failed, or that had when it last tripped. It is updated every few seconds.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failure_rate: Option<String>,
    /// While it is open, when calls are next let through to test the dependency.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub next_probe_time: Option<Time>,
    /// Its latest changes of state, oldest first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub transitions: Vec<Transition>,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
pub struct Transition {
    /// The state that it went to.
    pub state: State,
    /// When.
    pub time: MicroTime,
    /// Why.
    pub cause: Cause,
}
