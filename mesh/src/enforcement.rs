//! What a route needs so that its policies hold, and what its connection manager needs for that.
//!
//! These are small values that compare equal when the config would be the same. The JSON is made only on demand.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Map, Value, json};
use weir_engine::degrade::Detour;
use weir_engine::snapshot::{Mode, Policy, Rule, Scope};
use weir_engine::time::Micros;
use weir_engine::wire;

use crate::cel::{self, quote};
use crate::detour;
use crate::global::{self, CheckFilter, Needs};
use crate::per_proxy::LocalLimit;
use crate::proxy::{PEER_HEADERS, Proxy, Role};
use crate::script::Script;

/// Envoy's default, for both directions. Istio's `EDGE` profile lowers that to 32 KiB on gateways.
const BUFFER_BYTES: u32 = 1 << 20;

/// A policy that reaches a route.
pub struct Attached<'a> {
    pub policy: &'a Policy,
    /// The targets by which it does.
    pub targets: Vec<Claim>,
    /// Its targets that a later proxy enforces. A request that is bound for one is charged there, and not here.
    pub later: Vec<Claim>,
    /// All the traffic here is that of one of its targets, and no wider place holds it.
    pub is_sole: bool,
}

impl Attached<'_> {
    /// Those of its rules that are on one of these targets.
    fn rules(&self) -> impl Iterator<Item = &Rule> {
        let is_here =
            |id: String| self.targets.iter().any(|claim| wire::target_id(claim.name.as_bytes()) == id.as_bytes());
        self.policy.rules.iter().filter(move |rule| rule.on.is_none() || self.policy.target_ids_of(rule).any(is_here))
    }

    /// The timeout that it enforces, and whether that is for every request here.
    fn timeout(&self) -> Option<(Micros, bool)> {
        let (rule, breaker) = self.policy.breaker().filter(|(rule, _)| rule.mode == Mode::Enforce)?;
        Some((breaker.timeout?, self.is_sole && rule.matches.is_empty() && rule.except.is_empty()))
    }
}

/// A target, as a check names it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Claim {
    pub name: String,
    /// If there are any, the target has only the requests that are bound for one of these.
    pub only_to: Vec<Destination>,
}

/// A host in the mesh, on one port or on all.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Destination {
    pub host: String,
    pub port: Option<u16>,
}

impl Destination {
    /// CEL for whether the route has picked one of these. Istio names a cluster `outbound|PORT|SUBSET|HOST`.
    pub(crate) fn any_is_picked(destinations: &[Self]) -> String {
        let picked = destinations.iter().map(|Self { host, port }| {
            let ends = format!("xds.cluster_name.endsWith({})", quote(&format!("|{host}")));
            cel::all(
                [ends].into_iter().chain(port.map(|port| format!("xds.cluster_name.startsWith(\"outbound|{port}|\")"))),
            )
        });
        cel::any(picked)
    }
}

/// What one route needs. However many policies reach it, it makes one check.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Route {
    locals: Vec<LocalLimit>,
    check: Option<Needs>,
    reads_peer: bool,
    /// For its own config. One that is for only some of its requests comes with Weir's answers.
    pub timeout: Option<Micros>,
}

impl Route {
    /// `reaches` says whether the proxy can reroute a request there.
    pub fn new(attached: &[Attached], proxy: &Proxy, reaches: impl Fn(&Detour) -> bool) -> Self {
        let mut route = Self::default();
        let rules = || attached.iter().flat_map(Attached::rules);
        // A caller's sidecar verifies no token, and so could not tell what is protected.
        let is_blind = proxy.role == Role::Outbound && rules().any(Rule::protects_by_claim);
        let may_degrade = !is_blind && rules().any(|rule| rule.relief().is_some());
        for attached in attached {
            let mut is_checked = false;
            for rule in attached.rules().filter(|rule| may_degrade || rule.degrade.is_none()) {
                route.reads_peer |= rule.sources().any(|source| proxy.reads_peer(&source));
                match rule.scope {
                    Scope::PerProxy => route.locals.extend(LocalLimit::all_of(attached, rule)),
                    Scope::Global => route.check.get_or_insert_default().add_rule(attached.policy, rule),
                }
                for to in detour::all_of(rule).filter(|to| reaches(to)) {
                    route.check.get_or_insert_default().detours.insert(to.clone());
                }
                is_checked |= rule.scope == Scope::Global;
            }
            if is_checked {
                route.check.get_or_insert_default().add_targets(attached);
            }
        }
        match attached.iter().filter_map(Attached::timeout).collect::<Vec<_>>()[..] {
            [] => {}
            [(timeout, true)] => route.timeout = Some(timeout),
            _ => route.check.get_or_insert_default().is_untimed = true,
        }
        route
    }

    pub fn detours(&self) -> impl Iterator<Item = &Detour> {
        self.check.iter().flat_map(|check| &check.detours)
    }

    /// The fields to merge into a route or a virtual host.
    pub fn to_json(&self, proxy: &Proxy) -> Map<String, Value> {
        let mut config: Map<_, _> = self.locals.iter().map(LocalLimit::route_config).collect();
        config.extend(self.reads_peer.then(Proxy::peer_route_config));
        config.extend(self.check.iter().flat_map(|check| check.route_config(proxy)));
        let removed = self.reads_peer.then(|| ("request_headers_to_remove".into(), json!(PEER_HEADERS)));
        let holding = self.check.as_ref().filter(|check| check.holds_bodies);
        let room = holding.map(|_| ("request_body_buffer_limit".into(), BUFFER_BYTES.into()));
        [("typed_per_filter_config".into(), config.into())].into_iter().chain(removed).chain(room).collect()
    }
}

/// The filters that routes ask for. Each is disabled, so a route with no policy runs none.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Filters {
    locals: BTreeMap<(bool, u32, String), LocalLimit>,
    checks: BTreeSet<CheckFilter>,
    reports: bool,
    scripts: BTreeSet<Script>,
    reads_peer: bool,
}

impl Filters {
    pub fn add(&mut self, route: &Route) {
        self.locals.extend(route.locals.iter().map(|limit| (limit.order(), limit.clone())));
        self.checks.extend(route.check.iter().map(|check| check.filter));
        self.reports |= route.check.as_ref().is_some_and(Needs::reports);
        self.scripts.extend(route.check.iter().flat_map(|check| &check.scripts));
        self.reads_peer |= route.reads_peer;
    }

    pub fn calls_weir(&self) -> bool {
        !self.checks.is_empty()
    }

    /// The names of the filters whose name another proxy's config would not share.
    pub fn own_names(&self, proxy: &Proxy) -> impl Iterator<Item = String> {
        let report = self.reports.then(|| proxy.name(global::REPORT_FILTER));
        self.checks
            .iter()
            .map(|check| check.name(proxy))
            .chain(report)
            .chain(self.scripts.iter().map(|script| script.name(proxy)))
    }

    /// The HTTP filters, in order. Local limits come first, to shed a flood before it reaches Weir. The report comes
    /// before the check, so that it is still sent when the client leaves during the check.
    pub fn to_json(&self, proxy: &Proxy) -> Vec<Value> {
        let mut filters: Vec<_> = self.reads_peer.then(Proxy::peer_filter).into_iter().collect();
        filters.extend(self.locals.values().map(|limit| limit.filter(proxy)));
        filters.extend(self.reports.then(|| global::report_filter(proxy)));
        filters.extend(self.scripts.range(..Script::Request).map(|script| script.filter(proxy)));
        filters.extend(self.checks.iter().map(|check| check.to_json(proxy)));
        filters.extend(self.scripts.range(Script::Request..).map(|script| script.filter(proxy)));
        filters
    }

    /// The mappers for `local_reply_config`.
    pub fn mappers(&self) -> Vec<Value> {
        let statuses = self.calls_weir().then(global::status_mappers).into_iter().flatten();
        self.locals.values().map(LocalLimit::mapper).chain(statuses).collect()
    }
}
