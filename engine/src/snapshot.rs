//! The snapshot: every accepted policy, with defaults filled in and text parsed.
//!
//! These types are a stored format. A change that an older snapshot cannot be read into needs a new
//! [`FORMAT_VERSION`] and a migration.

mod codec;
mod memory;
mod needs;

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::sync::Arc;

use ipnet::IpNet;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::codec::{DecodeError, FORMAT_VERSION, UnsupportedPolicy};
use crate::breaker::Breaker;
use crate::degrade::{Fallback, Levels, Role};
use crate::digest::{Digest, Secret};
use crate::limit::Limit;
use crate::matcher::RegexBytes;
use crate::switch::Switch;

/// The API groups of the targets that are not Services.
pub const GATEWAY_API: &str = "gateway.networking.k8s.io";
pub const ISTIO: &str = "networking.istio.io";

/// Policies in order of precedence: oldest first.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Snapshot {
    pub policies: Vec<Arc<Policy>>,
    /// In a mesh, what a proxy must show to speak for a target, by the target's id. Nobody speaks for one with none.
    pub tokens: Option<BTreeMap<String, String>>,
    /// By [`Origin::key`].
    pub switches: BTreeMap<String, Vec<Switch>>,
    /// The stored policies that this release cannot enforce as they are written. It is never stored.
    pub unsupported: Vec<UnsupportedPolicy>,
}

impl Snapshot {
    /// Combines snapshots that have no policy, token or switch in common.
    pub fn from_shards<'a>(shards: impl IntoIterator<Item = &'a Self>) -> Self {
        let mut merged = Self::default();
        for shard in shards {
            merged.policies.extend_from_slice(&shard.policies);
            if let Some(tokens) = &shard.tokens {
                merged.tokens.get_or_insert_default().extend(tokens.clone());
            }
            merged.switches.extend(shard.switches.clone());
            merged.unsupported.extend_from_slice(&shard.unsupported);
        }
        merged.sort_by_precedence();
        merged
    }

    /// Oldest first, then by kind. Policies from files and from format 1 have no creation time, and keep their order.
    pub fn sort_by_precedence(&mut self) {
        self.policies.sort_by_key(|policy| policy.origin.created_at.map(|time| (time, policy.origin.kind)));
    }

    /// Differs whenever a server would treat calls for this policy differently.
    pub fn revision(&self, policy: &Policy) -> String {
        let named = Digest::new(&Secret([0; 16])).and(&policy.origin.uid);
        let tokens = self.tokens.iter().flat_map(|tokens| policy.target_ids().map(|id| tokens.get(&id)));
        let digest = tokens.fold(named, |digest, token| digest.and(token.map_or("", String::as_str)));
        // A body from a ConfigMap changes with no new generation.
        let bodies = policy.rules.iter().flat_map(Rule::fallbacks).filter_map(|fallback| match fallback {
            Fallback::Respond { response, .. } => response.body.as_ref(),
            _ => None,
        });
        let digest = bodies.fold(digest, |digest, body| digest.and(body.as_bytes()));
        let switches = self.switches_of(policy).iter();
        let digest = switches.fold(digest, |digest, it| digest.and(serde_json::to_vec(it).unwrap_or_default()));
        format!("{}-{:x}", policy.origin.generation, digest.finish() >> 64)
    }

    /// What a check must say to speak for the target with this id. `None` if nobody may.
    pub fn name_in_checks(&self, id: &str) -> Option<String> {
        self.tokens.as_ref().map_or_else(|| Some(id.into()), |tokens| tokens.get(id).map(|it| format!("{id}@{it}")))
    }
}

/// Which object a policy came from, and which edit of it. Files have no `uid` or `generation`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Origin {
    #[serde(default)]
    pub kind: PolicyKind,
    pub namespace: String,
    pub name: String,
    pub uid: String,
    pub generation: i64,
    /// In seconds since the epoch.
    #[serde(default, rename = "createdAt", skip_serializing_if = "Option::is_none")]
    pub created_at: Option<i64>,
}

impl Origin {
    /// `namespace/name`.
    pub fn full_name(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }

    /// Tells it from a policy of another kind with the same name.
    pub fn key(&self) -> String {
        format!("{:?}/{}", self.kind, self.full_name())
    }

    /// The same through edits and on every replica. In a cluster, only those who can read the policy can work it out.
    pub fn id(&self) -> u64 {
        (Digest::new(&Secret([0; 16])).and(self.key()).and(&self.uid).finish() >> 64) as u64
    }

    /// The same, for one of its rules.
    pub fn rule_id(&self, rule: &str) -> u64 {
        (Digest::new(&Secret([0; 16])).and(self.id().to_be_bytes()).and(rule).finish() >> 64) as u64
    }
}

/// Spelled as in Kubernetes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum PolicyKind {
    #[default]
    RateLimitPolicy,
    CircuitBreakerPolicy,
    DegradePolicy,
}

impl PolicyKind {
    pub const ALL: [Self; 3] = [Self::RateLimitPolicy, Self::CircuitBreakerPolicy, Self::DegradePolicy];
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Policy {
    pub origin: Origin,
    pub attachment: Attachment,
    pub failure_mode: FailureMode,
    pub rules: Vec<Rule>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub levels: Option<Levels>,
    /// Names behaviour that a replica must implement to enforce the policy, and that no new field or variant reveals.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub required_features: Vec<String>,
    #[serde(skip)]
    pub regex_bytes: RegexBytes,
}

impl Policy {
    /// One with no levels, and the default `failure_mode`.
    pub fn new(origin: Origin, attachment: Attachment, rules: Vec<Rule>) -> Self {
        let (failure_mode, levels, required_features, regex_bytes) = Default::default();
        Self { origin, attachment, failure_mode, rules, levels, required_features, regex_bytes }
    }

    pub fn domain(&self) -> Option<&str> {
        match &self.attachment {
            Attachment::Domain(domain) => Some(domain),
            Attachment::Targets(_) => None,
        }
    }

    pub fn target_ids(&self) -> impl Iterator<Item = String> {
        self.targets().iter().map(|target| self.target_id(target))
    }

    /// How a proxy names a target in a check. A Service has two names, since its callers must not speak for it.
    pub fn target_id(&self, target: &Target) -> String {
        format!("{}/{target}{}", self.origin.namespace, if target.is_in_callers { ">callers" } else { "" })
    }

    /// The ids of the targets that one of its rules is on.
    pub fn target_ids_of(&self, rule: &Rule) -> impl Iterator<Item = String> {
        let is_on = |index: &usize| rule.on.as_ref().is_none_or(|on| on.contains(index));
        self.target_ids().enumerate().filter(move |(index, _)| is_on(index)).map(|(_, id)| id)
    }

    /// A CircuitBreakerPolicy's one rule, and its settings.
    pub fn breaker(&self) -> Option<(&Rule, &Breaker)> {
        let rule = self.rules.first().filter(|_| self.origin.kind == PolicyKind::CircuitBreakerPolicy)?;
        Some((rule, rule.breaker.as_deref()?))
    }

    /// The rules that have counters in the server.
    pub fn counting_rules(&self) -> impl Iterator<Item = &Rule> {
        self.rules.iter().filter(|rule| rule.scope == Scope::Global && !rule.limits.is_empty())
    }

    pub fn targets(&self) -> &[Target] {
        match &self.attachment {
            Attachment::Domain(_) => &[],
            Attachment::Targets(targets) => targets,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Attachment {
    Targets(Vec<Target>),
    Domain(String),
}

/// An object in the policy's own namespace.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Target {
    pub kind: TargetKind,
    pub name: String,
    pub section: Option<String>,
    #[serde(default, rename = "inCallers", skip_serializing_if = "std::ops::Not::not")]
    pub is_in_callers: bool,
}

impl Target {
    pub fn is_gateway(&self) -> bool {
        matches!(self.kind, TargetKind::Gateway | TargetKind::IstioGateway)
    }

    /// Breakers and fallbacks must work when a Service's pods are gone, so they run on the routes that lead there.
    #[must_use]
    pub fn in_callers(self) -> Self {
        Self { is_in_callers: self.kind == TargetKind::Service, ..self }
    }
}

impl std::fmt::Display for Target {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:?}/{}", self.kind, self.name)?;
        self.section.iter().try_for_each(|section| write!(f, "/{section}"))
    }
}

/// Spelled as in Kubernetes, since these names go into target ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum TargetKind {
    Service,
    ServiceEntry,
    Gateway,
    IstioGateway,
    HTTPRoute,
    GRPCRoute,
    VirtualService,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum FailureMode {
    #[default]
    Local,
    Allow,
    Deny,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Rule {
    pub name: String,
    pub mode: Mode,
    pub scope: Scope,
    /// Any one must hold. None means all traffic.
    pub matches: Vec<Clause>,
    pub except: Vec<Clause>,
    /// For a domain policy, in place of matches and a key.
    pub descriptor: Vec<DescriptorEntry>,
    pub key: Vec<Source>,
    pub on_missing_key: OnMissingKey,
    pub cost: Cost,
    /// None exempts a descriptor.
    pub limits: Vec<Limit>,
    pub response: Response,
    /// In place of limits, refuses a descriptor.
    #[serde(rename = "deny", skip_serializing_if = "std::ops::Not::not")]
    pub is_denying: bool,
    /// The policy's rules that are left out of a call which this one matches.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub replaces: Vec<String>,
    /// In place of limits.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub breaker: Option<Box<Breaker>>,
    /// In place of limits.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub degrade: Option<Role>,
    /// Indices into the policy's targets, if it is not on all of them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub on: Option<Vec<usize>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Mode {
    #[default]
    Enforce,
    Shadow,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Scope {
    #[default]
    Global,
    PerProxy,
}

/// Conditions that must all hold.
pub type Clause = Vec<Condition>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Condition {
    Text(Source, TextTest),
    ClientIn(Vec<IpNet>),
}

impl Condition {
    pub fn source(&self) -> &Source {
        match self {
            Self::Text(source, _) => source,
            Self::ClientIn(_) => &Source::ClientIp,
        }
    }
}

/// A part of a request.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Source {
    Target,
    Path,
    Method,
    Host,
    ClientIp,
    Principal,
    /// In lower case.
    Header(String),
    Query(String),
    Cookie(String),
    /// A claim that is one text, number or flag.
    JwtClaim(String),
    /// The same, or each member of a claim that is a list.
    JwtClaimOrMember(String),
}

impl Source {
    /// Without what kind of part it is.
    pub(crate) fn name(&self) -> String {
        match self {
            Self::Header(name) | Self::Query(name) | Self::Cookie(name) | Self::JwtClaim(name) => name.clone(),
            other => other.to_string(),
        }
    }
}

impl std::fmt::Display for Source {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Target => write!(f, "target"),
            Self::Path => write!(f, "path"),
            Self::Method => write!(f, "method"),
            Self::Host => write!(f, "host"),
            Self::ClientIp => write!(f, "client address"),
            Self::Principal => write!(f, "principal"),
            Self::Header(name) => write!(f, "header {name}"),
            Self::Query(name) => write!(f, "parameter {name}"),
            Self::Cookie(name) => write!(f, "cookie {name}"),
            Self::JwtClaim(name) | Self::JwtClaimOrMember(name) => write!(f, "claim {name}"),
        }
    }
}

/// Literal text is in the form that [`crate::request`] gives to the source.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum TextTest {
    OneOf(Vec<String>),
    Prefix(String),
    Regex(String),
    Present(bool),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DescriptorEntry {
    pub key: String,
    /// `None` matches any value, and `*` within a value matches any run of characters.
    pub value: Option<String>,
    /// All the values that it matches count together.
    #[serde(default, rename = "shared", skip_serializing_if = "std::ops::Not::not")]
    pub is_shared: bool,
}

impl DescriptorEntry {
    /// Whether it tells one of its rule's keys from another.
    pub fn can_vary(&self) -> bool {
        !self.is_shared && self.value.as_ref().is_none_or(|value| value.contains('*'))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum OnMissingKey {
    #[default]
    Shared,
    Skip,
    Deny,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Cost {
    Fixed(NonZeroU32),
    Read(Source),
    /// Known only from the answer. Until then, the estimate is reserved.
    Late {
        measure: Measure,
        estimate: Option<NonZeroU32>,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Measure {
    InputTokens,
    OutputTokens,
    TotalTokens,
    /// Of the response, in lower case.
    Header(String),
}

impl Default for Cost {
    fn default() -> Self {
        Self::Fixed(NonZeroU32::MIN)
    }
}

/// How a refusal looks. What is unset takes the default when the reply is made.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Response {
    pub status: Option<u16>,
    /// Shared, because many fallbacks may name one ConfigMap key.
    pub body: Option<Arc<str>>,
    pub content_type: Option<String>,
    pub headers: Vec<(String, String)>,
}

impl Response {
    pub const DEFAULT_STATUS: u16 = 429;
    pub const DEFAULT_BODY: &str = r#"{"error":"Too many requests"}"#;
    pub const DEFAULT_CONTENT_TYPE: &str = "application/json";

    /// The statuses that a refusal can have. Envoy needs a mapper for each, and always has all of them, so that
    /// changing a policy's status changes no proxy config.
    pub const STATUSES: [u16; 24] = [
        400, 401, 402, 403, 404, 405, 406, 408, 409, 410, 412, 413, 418, 420, 422, 423, 429, 451, 500, 502, 503, 504,
        509, 529,
    ];
}
