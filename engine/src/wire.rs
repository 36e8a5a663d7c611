//! The names that generated Envoy config and the server agree on.

/// Domains and descriptor keys that start with this are Weir's own.
pub const RESERVED_PREFIX: &str = "weir.dev/";
/// The domain of a check. Its descriptors together hold one request's raw attributes.
pub const CHECK_DOMAIN: &str = "weir.dev/check";
/// The domain of the report that Envoy sends when a leased request ends.
pub const REPORT_DOMAIN: &str = "weir.dev/report";
/// Where a proxy posts that an answer has begun, with headers named as a report's entries are.
pub const BEGUN_PATH: &str = "/weir.dev/begun";
/// As the last entry of a hand-written descriptor, marks its hits as already spent.
pub const SPENT: &str = "weir.dev/spent";

/// A check's `target`, without any token.
pub fn target_id(target: &[u8]) -> &[u8] {
    &target[..memchr::memchr(b'@', target).unwrap_or(target.len())]
}

/// The keys of a check's entries.
pub mod entry {
    /// One for each target that the route belongs to: its id, and in a mesh, `@` and its token.
    pub const TARGET: &str = "target";
    /// The id of a target that the request is bound for, and that the next proxy enforces.
    pub const LATER: &str = "later";
    /// What the proxy's config provides, a line each, as in [`crate::snapshot::Rule::needs`].
    pub const PROVIDES: &str = "provides";
    /// With the query.
    pub const PATH: &str = "path";
    pub const METHOD: &str = "method";
    pub const HOST: &str = "host";
    /// Envoy's own name for it.
    pub const CLIENT_IP: &str = "remote_address";
    pub const PRINCIPAL: &str = "principal";
    /// Before a header's name: all of its values, joined by commas. It may be empty if they contain no comma.
    pub const HEADER: &str = "h:";
    /// Before a header's name: its first value. This tells a repeated header from one value with a comma in it.
    pub const FIRST_HEADER: &str = "h1:";
    /// Before a claim's name.
    pub const JWT_CLAIM: &str = "jwt:";
    /// Before a claim's name: one for each member of a list, up to one more than [`MAX_MEMBERS`].
    pub const JWT_MEMBER: &str = "jwt[]:";
    pub const MAX_MEMBERS: usize = 64;
    /// On a route with a breaker, so that a gRPC caller can be given its own code.
    pub const CONTENT_TYPE: &str = "content-type";
    /// On such a route too: the caller's `grpc-timeout`, which the router later writes over, and the body's length.
    pub const DEADLINE: &str = "deadline";
    pub const CONTENT_LENGTH: &str = "content-length";
    /// The route's own config could not be given its breakers' timeout, so the answer must set it.
    pub const UNTIMED: &str = "untimed";
    /// On a route with a stale fallback: all that could tell this caller, or this request, from another.
    pub const CALLER: &str = "caller";
    /// The Services that the proxy can reroute to, a line each.
    pub const DETOURS: &str = "detours";

    /// In a report, for costs that are known only afterwards, with a dot between them. The next three go with it.
    pub const BILLS: &str = "bills";
    /// The bytes of the request's body, whether or not it declared them.
    pub const SIZE: &str = "size";
    pub const USAGE: &str = "usage";
    pub const COSTS: &str = "costs";
    /// In a report, for concurrency limits.
    pub const LEASE: &str = "lease";
    /// In a report, for breakers, with a dot between them. The entries below go with it.
    pub const TICKETS: &str = "tickets";
    pub const STATUS: &str = "status";
    pub const FLAGS: &str = "flags";
    pub const GRPC_CODE: &str = "grpc-code";
    pub const REFUSED: &str = "refused";
    /// Each has a descriptor of its own, whose hits are milliseconds.
    pub const UPLOAD: &str = "upload";
    pub const WAIT: &str = "wait";
}

/// The fields of an answer's dynamic metadata.
pub mod metadata {
    /// Where Envoy files them.
    pub const NAMESPACE: &str = "envoy.filters.http.ratelimit";
    pub const POLICY: &str = "policy";
    pub const RULE: &str = "rule";
    pub const SHADOW_POLICY: &str = "shadow_policy";
    pub const SHADOW_RULE: &str = "shadow_rule";
    /// The HTTP status of a refusal, when it is not 429.
    pub const STATUS: &str = "status";
    pub const LEASE: &str = "lease";
    pub const TICKETS: &str = "tickets";
    /// Set if the proxy is to say when the answer begins.
    pub const WATCH: &str = "watch";
    /// The rule whose fallback serves the request. One of the next three says how.
    pub const DEGRADED: &str = "degraded";
    /// The status for a reply that comes with the answer.
    pub const MADE_UP: &str = "made_up";
    pub const DETOUR: &str = "detour";
    pub const LEVEL: &str = "level";
    pub const MODEL: &str = "model";
    /// What the proxy posts back with an upstream's error, and with a good reply.
    pub const RESCUE: &str = "rescue";
    pub const KEEP: &str = "keep";
    pub const BILLS: &str = "bills";
    /// What the bills are measured by.
    pub const COST_HEADERS: &str = "cost_headers";
    pub const TOKENS: &str = "tokens";
}

/// The headers that tell a client where it stands.
pub mod header {
    pub const LIMIT: &str = "x-ratelimit-limit";
    pub const REMAINING: &str = "x-ratelimit-remaining";
    pub const RESET: &str = "x-ratelimit-reset";
    pub const RETRY_AFTER: &str = "retry-after";
    /// On every refusal of Weir's, so that a breaker in an earlier proxy does not take it for the upstream's.
    pub const REFUSAL: &str = "x-weir-refusal";
}
