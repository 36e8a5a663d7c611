#![expect(clippy::duplicated_attributes, reason = "each printer column has its own type")]

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use weir_engine::snapshot::{self, FailureMode, Mode, OnMissingKey, Scope};

use super::{Match, PLAIN_NAME, PRINTABLE, PolicyStatus, TOKEN, TargetRef, cel, cel_one_of};
use crate::units::{DURATION_PATTERN, RATE_PATTERN};

pub(crate) const KEY_PARTS: [&str; 5] = ["header", "query", "cookie", "jwtClaim", "request"];
pub(crate) const COSTS: [&str; 4] = ["fixed", "header", "responseHeader", "llmTokens"];
pub(crate) const LIMITS: [&str; 5] = ["tokenBucket", "fixedWindow", "slidingWindow", "leakyBucket", "concurrency"];

pub(crate) const MAX_REPLACED: usize = 256;

/// Messages that the API server and the compiler both give.
pub(crate) mod message {
    pub const TARGETS_OR_DOMAIN: &str = "set exactly one of targetRefs and domain";
    pub const RESERVED_DOMAIN: &str = "domains that start with weir.dev/ are Weir's own";
    pub const DESCRIPTOR_WITH_DOMAIN: &str =
        "every rule of a domain policy needs a descriptor, and no other rule has one";
    pub const DESCRIPTOR_ALONE: &str = "a rule with a descriptor sees no request, so it cannot have match, except, key, a cost that is not fixed, or scope PerProxy";
    pub const DESCRIPTOR_STATUS: &str =
        "with hand-written descriptors the status is set in your Envoy filter, as rate_limited_status";
    pub const LIMITS_OR_UNLIMITED: &str = "set limits, or on a rule with a descriptor, unlimited: true or deny: true";
    pub const REPLACES_NEEDS_DESCRIPTOR: &str = "replaces goes only with a descriptor";
    pub const MISSING_KEY_NEEDS_KEY: &str = "onMissingKey needs a key";
    pub const PER_PROXY_TOKEN_BUCKETS: &str = "scope PerProxy takes only tokenBucket limits";
    pub const LONE_ESTIMATE: &str = "estimate goes only with responseHeader or llmTokens";
    pub const LATE_COST: &str =
        "a cost that is known only afterwards needs a tokenBucket, fixedWindow or slidingWindow";
    pub const PER_PROXY_COST: &str = "scope PerProxy takes only a fixed cost";
    pub const PER_PROXY_DENY: &str = "scope PerProxy cannot deny a missing key; use Shared or Skip";
    pub const CONTENT_TYPE_NEEDS_BODY: &str = "contentType needs a body";
}

/// The requests to limit, and their limits.
#[derive(CustomResource, Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[kube(
    group = "weir.dev",
    version = "v1alpha1",
    kind = "RateLimitPolicy",
    namespaced,
    shortname = "wrl",
    category = "weir",
    status = "PolicyStatus",
    doc = "Limits how often, or how many at once, requests reach a target.",
    label("gateway.networking.k8s.io/policy", "Direct"),
    printcolumn(name = "Target", type_ = "string", json_path = ".status.target"),
    printcolumn(name = "Mode", type_ = "string", json_path = ".spec.mode"),
    printcolumn(name = "Accepted", type_ = "string", json_path = ".status.conditions[?(@.type==\"Accepted\")].status"),
    printcolumn(name = "Ready", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].status"),
    printcolumn(name = "Reason", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].reason"),
    printcolumn(name = "Store", type_ = "string", json_path = ".status.conditions[?(@.type==\"StoreReady\")].reason"),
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
#[schemars(extend("x-kubernetes-validations" = cel(&[
    ("has(self.targetRefs) != has(self.domain)", message::TARGETS_OR_DOMAIN),
    ("!has(self.domain) || !self.domain.startsWith('weir.dev/')", message::RESERVED_DOMAIN),
    ("self.rules.all(r, has(r.descriptor) == has(self.domain))", message::DESCRIPTOR_WITH_DOMAIN),
])))]
pub struct RateLimitPolicySpec {
    /// The objects whose traffic is limited. They share each counter, unless a rule's key has request: Target.
    #[schemars(length(min = 1, max = 16))]
    pub target_refs: Option<Vec<TargetRef>>,
    /// In place of targetRefs, the domain of an Envoy filter with hand-written descriptors. A domain belongs to the
    /// namespace that claimed it first.
    #[schemars(length(min = 1, max = 253), pattern(PRINTABLE))]
    pub domain: Option<String>,
    /// Enforce refuses what is over a limit. Shadow decides, counts and reports, but changes no traffic.
    #[serde(default)]
    pub mode: Mode,
    /// What happens when a request cannot be counted exactly. With Redis failing, Local has each replica enforce its
    /// share of the limit, Allow lets requests pass and Deny refuses them. With memory full, the same goes for new
    /// keys, which under Local share counters. With Weir unreachable, Deny answers 503 and the others allow.
    #[serde(default)]
    pub failure_mode: FailureMode,
    /// Every rule that matches a request applies, across all policies. A refused request spends nothing.
    #[schemars(length(min = 1, max = 10_000))]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["name"]))]
    pub rules: Vec<Rule>,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = cel(&[
    (
        "!has(self.descriptor) || !(has(self.match) || has(self.except) || has(self.key) || \
         has(self.cost) && !has(self.cost.fixed) || self.scope == 'PerProxy')",
        message::DESCRIPTOR_ALONE,
    ),
    ("!has(self.descriptor) || !has(self.response) || !has(self.response.status)", message::DESCRIPTOR_STATUS),
    (
        "(has(self.unlimited) && self.unlimited ? 1 : 0) + (has(self.deny) && self.deny ? 1 : 0) + \
         (has(self.limits) ? 1 : 0) == 1 && (has(self.limits) || has(self.descriptor))",
        message::LIMITS_OR_UNLIMITED,
    ),
    ("!has(self.replaces) || has(self.descriptor)", message::REPLACES_NEEDS_DESCRIPTOR),
    ("self.onMissingKey == 'Shared' || has(self.key) && size(self.key) > 0", message::MISSING_KEY_NEEDS_KEY),
    (
        "self.scope != 'PerProxy' || !has(self.limits) || self.limits.all(l, has(l.tokenBucket))",
        message::PER_PROXY_TOKEN_BUCKETS,
    ),
    ("!has(self.cost) || !has(self.cost.estimate) || has(self.cost.responseHeader) || has(self.cost.llmTokens)", message::LONE_ESTIMATE),
    ("self.scope != 'PerProxy' || !has(self.cost) || has(self.cost.fixed)", message::PER_PROXY_COST),
    ("self.scope != 'PerProxy' || self.onMissingKey != 'Deny'", message::PER_PROXY_DENY),
])))]
pub struct Rule {
    /// Names the rule in metrics and metadata. Its counters go by this name, so a new name starts them afresh.
    #[schemars(length(max = 63), pattern(PLAIN_NAME))]
    pub name: String,
    /// This rule's own mode, in place of the policy's.
    pub mode: Option<Mode>,
    /// Global is counted by Weir, for all proxies together. PerProxy is counted inside each Envoy, with no call to
    /// Weir, and takes only token buckets.
    #[serde(default)]
    pub scope: Scope,
    /// The rule applies if any item holds. Without any, it applies to all traffic.
    #[schemars(length(max = 32))]
    pub r#match: Option<Vec<Match>>,
    /// The rule does not apply if any item holds.
    #[schemars(length(max = 32))]
    pub except: Option<Vec<Match>>,
    /// In a domain policy, the descriptor that this rule limits. The most specific rule wins, and each distinct
    /// value has its own counter.
    #[schemars(length(min = 1, max = 16))]
    pub descriptor: Option<Vec<DescriptorEntry>>,
    /// Each distinct combination of these parts has its own counter. Without a key, all requests share one.
    #[schemars(length(max = 8))]
    pub key: Option<Vec<KeyPart>>,
    /// For a request with a part of the key missing or empty: Shared counts all such requests together, Skip leaves
    /// them out of this rule, and Deny refuses them.
    #[serde(default)]
    pub on_missing_key: OnMissingKey,
    /// What one request spends from each limit. The default is 1. Concurrency always counts a request as 1.
    pub cost: Option<Cost>,
    /// All of these must have room.
    #[schemars(length(min = 1, max = 8))]
    pub limits: Option<Vec<Limit>>,
    /// In place of limits, exempts this descriptor from less specific rules.
    pub unlimited: Option<bool>,
    /// In place of limits, refuses every call with this descriptor.
    pub deny: Option<bool>,
    /// In a domain policy, names other rules of it. They are left out of any call that this rule matches too.
    #[schemars(length(max = MAX_REPLACED), inner(length(max = 63)))]
    pub replaces: Option<Vec<String>>,
    /// How a refusal looks. The default is 429 with a short JSON body.
    pub response: Option<Response>,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct DescriptorEntry {
    /// The entry's key.
    #[schemars(length(min = 1, max = 256))]
    pub key: String,
    /// The entry's value, in which * matches any run of characters. Without it, any value.
    #[schemars(length(max = 1024))]
    pub value: Option<String>,
    /// All the values that this entry matches share one counter.
    pub shared: Option<bool>,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = cel_one_of(&KEY_PARTS)))]
pub struct KeyPart {
    /// The name of a request header.
    #[schemars(length(max = 256), pattern(TOKEN))]
    pub header: Option<String>,
    /// The name of a query parameter.
    #[schemars(length(min = 1, max = 256), pattern(PRINTABLE))]
    pub query: Option<String>,
    /// The name of a cookie.
    #[schemars(length(max = 256), pattern(TOKEN))]
    pub cookie: Option<String>,
    /// The name of a top-level claim of a JWT that the proxy has verified. A list or an object counts as missing.
    #[schemars(length(min = 1, max = 256), pattern(PRINTABLE))]
    pub jwt_claim: Option<String>,
    /// A property of the request. ClientIP groups IPv6 by /64. Target gives each of targetRefs its own counter.
    pub request: Option<RequestPart>,
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize, JsonSchema)]
pub enum RequestPart {
    ClientIP,
    Principal,
    Path,
    Method,
    Host,
    Target,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[schemars(extend("x-kubernetes-validations" = cel_one_of(&COSTS)))]
#[serde(rename_all = "camelCase")]
pub struct Cost {
    /// The same cost for every request. In a domain policy, it multiplies the descriptor's hits.
    #[schemars(range(min = 1, max = 1_000_000_000))]
    pub fixed: Option<i64>,
    /// The name of a request header that holds the cost, which is never less than 1. A request with no number there
    /// costs 1, or is refused under failureMode Deny.
    #[schemars(length(max = 256), pattern(TOKEN))]
    pub header: Option<String>,
    /// The name of a response header that holds the cost. An answer with no number there costs the estimate.
    #[schemars(length(max = 256), pattern(TOKEN))]
    pub response_header: Option<String>,
    /// The tokens that an OpenAI-style or Anthropic-style answer says were used, in JSON or in server-sent events.
    pub llm_tokens: Option<LlmTokens>,
    /// What is reserved until the answer gives the cost. The default is 1 for responseHeader. For llmTokens it is a
    /// quarter of the request's bytes as input, and 256 as output.
    #[schemars(range(min = 1, max = 1_000_000_000))]
    pub estimate: Option<i64>,
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize, JsonSchema)]
pub enum LlmTokens {
    Total,
    Input,
    Output,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = cel_one_of(&LIMITS)))]
pub struct Limit {
    /// Allows a burst, and refills steadily.
    pub token_bucket: Option<TokenBucket>,
    /// Allows so many in each window. Windows are aligned to UTC, and months are the calendar's.
    pub fixed_window: Option<Window>,
    /// Allows so many in any stretch of time as long as the period.
    pub sliding_window: Option<Window>,
    /// Spaces requests evenly, by making them wait.
    pub leaky_bucket: Option<LeakyBucket>,
    /// Allows so many requests in flight at once.
    pub concurrency: Option<Concurrency>,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct TokenBucket {
    /// How fast the bucket refills, such as 10/s or 500/5m.
    #[schemars(length(max = 64), pattern(RATE_PATTERN))]
    pub rate: String,
    /// How much the bucket holds. The default is the rate's count.
    #[schemars(range(min = 1, max = u32::MAX))]
    pub burst: Option<i64>,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct Window {
    /// The count and the window's length, such as 100/min, 500/5m or 1000000/month.
    #[schemars(length(max = 64), pattern(RATE_PATTERN))]
    pub rate: String,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct LeakyBucket {
    /// The pace, such as 50/s.
    #[schemars(length(max = 64), pattern(RATE_PATTERN))]
    pub rate: String,
    /// A request that would have to wait longer than this is refused. At most 60s.
    #[serde(default = "default_max_wait")]
    #[schemars(length(max = 64), pattern(DURATION_PATTERN))]
    pub max_wait: String,
}

fn default_max_wait() -> String {
    "500ms".into()
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Concurrency {
    /// The most requests in flight.
    #[schemars(range(min = 1, max = 1_000_000))]
    pub max: i64,
    /// A slot whose request never reports its end is freed after this long. Set it above the longest request, and
    /// to at most 1d.
    #[serde(default = "default_lease_timeout")]
    #[schemars(length(max = 64), pattern(DURATION_PATTERN))]
    pub lease_timeout: String,
}

fn default_lease_timeout() -> String {
    "60s".into()
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = cel(&[
    ("has(self.body) || !has(self.contentType)", message::CONTENT_TYPE_NEEDS_BODY),
])))]
pub struct Response {
    /// The HTTP status. The default is 429. gRPC callers always get RESOURCE_EXHAUSTED.
    #[schemars(extend("enum" = snapshot::Response::STATUSES))]
    pub status: Option<i32>,
    /// The body, sent as written.
    #[schemars(length(max = 16_384))]
    pub body: Option<String>,
    /// The body's type. The default is application/json for a body that is JSON, and text/plain for any other.
    #[schemars(length(min = 1, max = 256), pattern(PRINTABLE))]
    pub content_type: Option<String>,
    /// Headers to add.
    #[schemars(length(max = 16))]
    pub headers: Option<Vec<Header>>,
    /// The name of a header in which a refusal gives its POLICY/RULE. Without it, clients are not told.
    #[schemars(length(max = 256), pattern(TOKEN))]
    pub rule_header: Option<String>,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct Header {
    /// The header's name.
    #[schemars(length(max = 256), pattern(TOKEN))]
    pub name: String,
    /// The header's value, sent as written.
    #[schemars(length(min = 1, max = 1024), pattern(PRINTABLE))]
    pub value: String,
}
