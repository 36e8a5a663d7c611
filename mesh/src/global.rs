//! Rules that Weir decides: the check before a request, and the report after it.
//!
//! A check carries raw attributes and the server does the matching. So this config depends on which parts of a request
//! the rules read, and not on any number, path or value in them.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use weir_engine::degrade::{Detour, Fallback, Trigger};
use weir_engine::limit::{Limit, MAX_WAIT};
use weir_engine::snapshot::{FailureMode, Mode, Policy, Response, Rule, Source};
use weir_engine::time::Micros;
use weir_engine::wire::{self, entry, metadata};

use crate::cel::{self, Part};
use crate::enforcement::{Attached, Claim, Destination};
use crate::proxy::Proxy;
use crate::script::Script;
use crate::{awake, cluster, dormant_filter, duration, outcome, typed};

pub const REPORT_FILTER: &str = "weir.report";
/// A check that times out lets its request through, and the timer includes the time in Envoy's own event loop. One
/// client can stretch that loop to seconds with many connections or large headers. So the timeout is only a last
/// resort, and it is the cluster's pings that detect a server which does not respond.
const CHECK_TIMEOUT: Micros = Micros::from_secs(10);
/// A report that times out before it is sent leaks its permits.
const REPORT_TIMEOUT: Micros = CHECK_TIMEOUT;

/// Envoy sets the timeout and the failure mode for a whole filter, so each combination is a filter of its own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct CheckFilter {
    paced: bool,
    closed: bool,
}

impl CheckFilter {
    pub fn name(self, proxy: &Proxy) -> String {
        let (paced, closed) = (if self.paced { ".paced" } else { "" }, if self.closed { ".closed" } else { "" });
        proxy.name(&format!("weir.check{paced}{closed}"))
    }

    pub fn to_json(self, proxy: &Proxy) -> Value {
        let timeout = if self.paced { MAX_WAIT + Micros::SECOND } else { CHECK_TIMEOUT };
        let mut config = rate_limit(wire::CHECK_DOMAIN, &proxy.name(cluster::CHECKS), timeout);
        config["rate_limited_as_resource_exhausted"] = true.into();
        if self.closed {
            config["failure_mode_deny"] = true.into();
            config["status_on_error"] = json!({"code": "ServiceUnavailable"});
        }
        dormant_filter(&self.name(proxy), &config)
    }
}

pub fn report_filter(proxy: &Proxy) -> Value {
    let config = rate_limit(wire::REPORT_DOMAIN, &proxy.name(cluster::REPORTS), REPORT_TIMEOUT);
    dormant_filter(&proxy.name(REPORT_FILTER), &config)
}

fn rate_limit(domain: &str, cluster: &str, timeout: Micros) -> Value {
    let service = json!({"envoy_grpc": {"cluster_name": cluster, "authority": "weir"}});
    let fields = json!({
        "domain": domain,
        "timeout": duration(timeout),
        "rate_limit_service": {"transport_api_version": "V3", "grpc_service": service},
    });
    typed("envoy.extensions.filters.http.ratelimit.v3.RateLimit", fields)
}

/// The mappers by which an answer's metadata picks the status of a refusal.
pub fn status_mappers() -> impl Iterator<Item = Value> {
    Response::STATUSES.into_iter().filter(|&status| status != Response::DEFAULT_STATUS).map(|status| {
        let matcher = json!({
            "filter": metadata::NAMESPACE,
            "path": [{"key": metadata::STATUS}],
            "value": {"string_match": {"exact": status.to_string()}},
        });
        let filter = json!({"metadata_filter": {"match_if_key_not_found": false, "matcher": matcher}});
        json!({"filter": filter, "status_code": status})
    })
}

/// What the rules on one route need of its check.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[expect(clippy::struct_excessive_bools, reason = "every combination occurs")]
pub struct Needs {
    pub filter: CheckFilter,
    leases: bool,
    tickets: bool,
    bills: bool,
    pub scripts: BTreeSet<Script>,
    /// Those that the proxy has a route for.
    pub detours: BTreeSet<Detour>,
    /// The answer must set the breakers' timeout.
    pub is_untimed: bool,
    /// A script may hold a whole body: a request's to change its model, or an error's while its fallback is fetched.
    pub holds_bodies: bool,
    /// Each with the key of its entry.
    targets: BTreeSet<(&'static str, Claim)>,
    provides: BTreeSet<String>,
    sources: BTreeSet<Source>,
}

impl Needs {
    pub fn add_rule(&mut self, policy: &Policy, rule: &Rule) {
        let enforced = rule.mode == Mode::Enforce;
        self.filter.paced |= enforced && rule.limits.iter().any(|limit| matches!(limit, Limit::LeakyBucket { .. }));
        self.filter.closed |= enforced && policy.failure_mode == FailureMode::Deny;
        self.leases |= rule.takes_leases();
        self.tickets |= rule.takes_tickets();
        self.bills |= rule.measure().is_some();
        let holds_bodies = rule.relief().is_some_and(|relief| relief.events.contains(&Trigger::UpstreamError))
            || rule.fallbacks().any(|it| matches!(it, Fallback::Reroute { model: Some(_), .. }));
        self.holds_bodies |= enforced && holds_bodies;
        let scripts = [
            (Script::Caller, rule.is_keeping()),
            (Script::Request, rule.changes_requests()),
            (Script::Response, self.tickets || self.bills || rule.relief().is_some()),
        ];
        self.scripts.extend(scripts.into_iter().filter_map(|(script, is_needed)| is_needed.then_some(script)));
        self.sources.extend(rule.sources());
        self.provides.extend(rule.needs());
    }

    pub fn reports(&self) -> bool {
        self.leases || self.tickets || self.bills
    }

    pub fn add_targets(&mut self, attached: &Attached) {
        self.targets.extend(attached.targets.iter().map(|claim| (entry::TARGET, claim.clone())));
        self.targets.extend(attached.later.iter().map(|claim| (entry::LATER, claim.clone())));
    }

    /// The route's entries for `typed_per_filter_config`.
    pub fn route_config(&self, proxy: &Proxy) -> impl Iterator<Item = (String, Value)> + use<> {
        let per_route = |descriptors: Vec<Value>| {
            typed("envoy.extensions.filters.http.ratelimit.v3.RateLimitPerRoute", json!({"rate_limits": descriptors}))
        };
        let fixed = |key: &str, value: &str| json!({"generic_key": {"descriptor_key": key, "descriptor_value": value}});
        let targets = self.targets.iter().map(|(key, Claim { name, only_to })| match only_to.as_slice() {
            [] => fixed(key, name),
            _ => cel::action(key, &format!("{} ? {} : \"\"", Destination::any_is_picked(only_to), cel::quote(name))),
        });
        // Envoy refuses an empty value.
        let provides: Vec<_> = self.provides.iter().map(String::as_str).chain([entry::TARGET]).collect();
        let mut actions: Vec<_> = targets.chain([fixed(entry::PROVIDES, &provides.join("\n"))]).collect();
        actions.extend(self.sources.iter().flat_map(|source| actions_for(source, proxy)));
        actions.extend(self.scripts.contains(&Script::Response).then(outcome::actions).into_iter().flatten());
        actions.extend(self.scripts.contains(&Script::Caller).then(|| outcome::note(entry::CALLER)));
        let detours: Vec<_> = self.detours.iter().map(ToString::to_string).collect();
        actions.extend((!detours.is_empty()).then(|| fixed(entry::DETOURS, &detours.join("\n"))));
        actions.extend(self.is_untimed.then(|| fixed(entry::UNTIMED, "true")));
        let descriptors = [actions].into_iter().chain(self.sources.iter().flat_map(members));
        let check =
            (self.filter.name(proxy), per_route(descriptors.map(|actions| json!({"actions": actions})).collect()));

        // Neither a lease nor a ticket has a default, so a request with none sends no report.
        let lease = metadata_action(entry::LEASE, (metadata::NAMESPACE, metadata::LEASE), false);
        let lease = self.leases.then(|| json!({"apply_on_stream_done": true, "actions": [lease]}));
        let outcomes = self.tickets.then(outcome::descriptors).into_iter().flatten();
        let report = per_route(lease.into_iter().chain(outcomes).chain(self.bills.then(outcome::bills)).collect());
        let scripts: Vec<_> = self.scripts.iter().map(|script| (script.name(proxy), awake())).collect();
        let report = self.reports().then(|| (proxy.name(REPORT_FILTER), report));
        report.into_iter().chain([check]).chain(scripts)
    }
}

/// An action that gives a field of the dynamic metadata. Unless it is optional, its absence drops the descriptor.
pub fn metadata_action(key: &str, (namespace, field): (&str, &str), is_optional: bool) -> Value {
    let mut action = json!({"descriptor_key": key, "metadata_key": {"key": namespace, "path": [{"key": field}]}});
    if is_optional {
        action["skip_if_absent"] = true.into();
    }
    json!({"metadata": action})
}

pub fn header(name: &str, key: &str) -> Value {
    json!({"request_headers": {"header_name": name, "descriptor_key": key, "skip_if_absent": true}})
}

/// Envoy's CEL cannot loop or join, so each member of a list is an action. They go in descriptors of their own, which
/// Envoy drops at their first action when the claim is no list, or a short one.
fn members(source: &Source) -> Vec<Vec<Value>> {
    const SHORT_LIST: usize = 8;
    let Source::JwtClaimOrMember(name) = source else { return vec![] };
    let (key, list) = (format!("{}{name}", entry::JWT_MEMBER), Part::raw_claim(name).value);
    let run = |first: usize, last: usize| {
        let rest = (first + 1..=last).map(|index| cel::action(&key, &format!("{list}[{index}]")));
        [cel::gate(&key, &format!("{list}[{first}]"))].into_iter().chain(rest).collect()
    };
    vec![run(0, SHORT_LIST - 1), run(SHORT_LIST, entry::MAX_MEMBERS)]
}

/// No action here may fail: Envoy would drop the descriptor, and with it the check.
fn actions_for(source: &Source, proxy: &Proxy) -> Vec<Value> {
    match source {
        Source::Target | Source::Query(_) | Source::Cookie(_) | Source::JwtClaimOrMember(_) => vec![],
        Source::Path => vec![header(":path", entry::PATH)],
        Source::Method => vec![header(":method", entry::METHOD)],
        Source::Host => vec![header(":authority", entry::HOST)],
        Source::ClientIp => match proxy.client_address() {
            Some(address) => vec![cel::action(entry::CLIENT_IP, &address)],
            None => vec![json!({"remote_address": {}})],
        },
        Source::Principal => vec![cel::action(entry::PRINCIPAL, &proxy.principal().value)],
        Source::JwtClaim(name) => vec![cel::action(&format!("{}{name}", entry::JWT_CLAIM), &Part::claim(name).value)],
        Source::Header(name) => {
            // Without a comma the header has one value, which the first action sends.
            let joined = Part::header(name).value;
            vec![
                header(name, &format!("{}{name}", entry::FIRST_HEADER)),
                cel::action(
                    &format!("{}{name}", entry::HEADER),
                    &format!("{joined}.contains(\",\") ? {joined} : \"\""),
                ),
            ]
        }
    }
}
