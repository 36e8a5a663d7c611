//! Fallbacks: which one serves a request, and the answer that tells the proxy so.

pub(crate) mod hooks;
mod levels;
mod shelf;

use std::time::{Duration, Instant};

use bytes::Bytes;
use weir_engine::check::Relieved;
use weir_engine::degrade::{Fallback, Trigger};
use weir_engine::rulebook::ActiveRule;
use weir_engine::snapshot::{Mode, Response};
use weir_engine::time::Micros;
use weir_engine::wire::{header, metadata};

pub(crate) use self::levels::{LevelMetrics, Levels};
pub(crate) use self::shelf::Shelf;
use crate::call::Caller;
use crate::limiter::{Limiter, Loaded};
use crate::proto::RateLimitResponse;
use crate::proto::rate_limit_response::{Code, HeaderValue};
use crate::reply::{self, number};

/// Envoy puts the body into `grpc-message`, and a client drops its whole connection over a long header.
const MAX_GRPC_MESSAGE_BYTES: usize = 1024;

/// What decides which of a rule's fallbacks can serve a request.
#[derive(Default)]
pub(crate) struct Asker {
    caller: Caller,
    /// The keys of its stale replies: its own, and the one for a public reply.
    names: Option<[u128; 2]>,
    /// Whether a made-up success may answer it.
    may_succeed: bool,
    is_head: bool,
    /// The detours that its proxy has a route for, a line each.
    detours: String,
    is_supposed: bool,
}

pub(crate) enum Served<'a> {
    Reply { status: u16, grpc_code: Option<u8>, headers: Vec<HeaderValue>, body: Bytes },
    Detour(String, Option<&'a String>),
    Signal,
}

/// A request that rules with fallbacks match.
pub(crate) struct Plea {
    pub relieved: Relieved,
    pub caller: Caller,
    /// Redis is not waited for after this.
    pub until: Instant,
    /// Somebody is only asking. Nothing is counted, and a stale reply and a detour's route are taken to be there.
    pub is_supposed: bool,
}

fn label(active: &ActiveRule) -> String {
    format!("{}/{}", active.policy.origin.name, active.rule.name)
}

fn text(name: &str, value: &str) -> HeaderValue {
    HeaderValue { key: name.to_owned().into(), value: value.to_owned().into() }
}

impl Plea {
    fn asker(&self, active: &ActiveRule, may_succeed: bool) -> Asker {
        // A reply is kept for one policy, so no other can have it served.
        let names = self.relieved.names.map(|names| names.map(|name| name ^ u128::from(active.policy_id)));
        Asker {
            caller: self.caller,
            names,
            may_succeed,
            is_head: self.relieved.is_head,
            detours: self.relieved.detours.clone(),
            is_supposed: self.is_supposed,
        }
    }
}

impl Limiter {
    /// What serves a request before its limits are asked. A signal passes it on, which an open breaker does not allow.
    pub(crate) async fn choose_first<'a>(
        &self,
        loaded: &'a Loaded,
        plea: &Plea,
        is_open: bool,
    ) -> Option<(usize, Served<'a>)> {
        let open = is_open.then_some(Trigger::BreakerOpen);
        match self.choose(loaded, plea, true, open).await {
            Some((_, Served::Signal)) if is_open => self.choose(loaded, plea, false, open).await,
            served => served,
        }
    }

    /// The first rule that the level or `event` triggers, and what it serves. A rule in shadow only counts.
    pub(crate) async fn choose<'a>(
        &self,
        loaded: &'a Loaded,
        plea: &Plea,
        by_level: bool,
        event: Option<Trigger>,
    ) -> Option<(usize, Served<'a>)> {
        for &(rule, may_succeed) in &plea.relieved.rules {
            let active = &loaded.book.rules()[rule];
            let relief = active.rule.relief()?;
            let is_level = by_level && relief.level_at_least.is_some_and(|it| loaded.levels.of(active.policy_id) >= it);
            if is_level || event.is_some_and(|event| relief.events.contains(&event)) {
                let served = self
                    .relieve(
                        loaded,
                        rule,
                        &plea.asker(active, may_succeed),
                        plea.until.saturating_duration_since(Instant::now()),
                    )
                    .await;
                if active.rule.mode == Mode::Enforce {
                    return served.map(|served| (rule, served));
                }
            }
        }
        None
    }

    /// The first of a rule's fallbacks that can serve, which is counted. `None` for a rule in shadow.
    async fn relieve<'a>(
        &self,
        loaded: &'a Loaded,
        rule: usize,
        asker: &Asker,
        patience: Duration,
    ) -> Option<Served<'a>> {
        let active = &loaded.book.rules()[rule];
        for fallback in &active.rule.relief()?.fallbacks {
            let served = match fallback {
                Fallback::Stale { .. } if asker.is_supposed => {
                    asker.names.map(|_| Served::kept(Vec::new(), Bytes::new()))
                }
                Fallback::Stale { max_age } => self.stale(loaded, active, asker, *max_age, patience).await,
                Fallback::Respond { response, grpc_code } => respond(response, *grpc_code, asker),
                Fallback::Reroute { to, model } => {
                    let (to, can_rewrite) =
                        (to.to_string(), asker.caller.length.is_some() && !asker.caller.is_uploading());
                    let has_route = asker.is_supposed || asker.detours.lines().any(|line| line == to);
                    (has_route && (model.is_none() || can_rewrite)).then(|| Served::Detour(to, model.as_ref()))
                }
                Fallback::Signal => Some(Served::Signal),
            };
            let is_shadow = active.rule.mode == Mode::Shadow;
            // Shadow has taken no replies, but the rule would have if it were enforced.
            if served.is_some() || is_shadow && matches!(fallback, Fallback::Stale { .. }) && asker.names.is_some() {
                if !asker.is_supposed {
                    loaded.tallies[rule].count_fallback(is_shadow);
                }
                return served.filter(|_| !is_shadow);
            }
        }
        None
    }

    async fn stale(
        &self,
        loaded: &Loaded,
        active: &ActiveRule,
        asker: &Asker,
        max_age: Micros,
        patience: Duration,
    ) -> Option<Served<'static>> {
        let now = loaded.breakers.now();
        let mut kept = self.shelf.find(active.into(), asker.names?, now, patience).await?;
        let age = Some(now - Micros(kept.micros)).filter(|&age| age <= max_age)?;
        kept.headers.push(number("age", age.0 / Micros::SECOND.0));
        Some(Served::kept(kept.headers, kept.body))
    }

    /// Has the proxy come back with an error of the upstream's, and with a good reply if one is wanted.
    pub(crate) fn prepare(&self, loaded: &Loaded, plea: &Plea, may_keep: bool, reply: &mut RateLimitResponse) {
        let rules = plea.relieved.rules.iter().map(|&(rule, may_succeed)| (&loaded.book.rules()[rule], may_succeed));
        // In shadow, no script may hold up a response.
        let rules = rules.filter(|(active, _)| active.rule.mode == Mode::Enforce);
        let rules = rules.filter_map(|(active, may_succeed)| Some((active, active.rule.relief()?, may_succeed)));
        if let Some((active, _, may_succeed)) =
            rules.clone().find(|(_, it, _)| it.events.contains(&Trigger::UpstreamError))
            && !plea.caller.is_grpc
        {
            reply.add_fields([(metadata::RESCUE, hooks::token(active.id, &plea.asker(active, may_succeed)))]);
        }
        let keeping = rules.filter(|(_, relief, _)| may_keep && relief.keeps_for().is_some());
        let mut askers = keeping.map(|(active, ..)| (active, plea.asker(active, false)));
        if let Some((rule, asker)) = askers.find(|(active, it)| {
            it.names.is_some_and(|names| self.shelf.wants((*active).into(), names, loaded.breakers.now()))
        }) {
            reply.add_fields([(metadata::KEEP, hooks::token(rule.id, &asker))]);
        }
    }
}

fn respond(response: &Response, grpc_code: Option<u8>, asker: &Asker) -> Option<Served<'static>> {
    let status = response.status?;
    // A client follows the redirects below 307 with a GET, and would take its 200 for the write's.
    let can_serve =
        if asker.caller.is_grpc { status >= 300 || grpc_code.is_some() } else { status >= 307 || asker.may_succeed };
    let content_type =
        response.body.as_ref().map(|_| response.content_type.as_deref().unwrap_or(Response::DEFAULT_CONTENT_TYPE));
    let headers = response.headers.iter().map(|(name, value)| text(name, value));
    can_serve.then(|| Served::Reply {
        status,
        grpc_code,
        headers: headers.chain(content_type.map(|kind| text("content-type", kind))).collect(),
        body: response.body.as_ref().map_or_default(reply::share_body),
    })
}

impl Served<'_> {
    fn kept(headers: Vec<HeaderValue>, body: Bytes) -> Self {
        Self::Reply { status: 200, grpc_code: None, headers, body }
    }

    /// Puts it into an answer that so far allows the request.
    pub fn write(self, loaded: &Loaded, rule: usize, caller: Caller, reply: &mut RateLimitResponse) {
        let active = &loaded.book.rules()[rule];
        reply.add_fields([(metadata::DEGRADED, label(active))]);
        match self {
            Self::Reply { status, grpc_code, headers, body } => {
                let body = if caller.is_grpc && body.len() > MAX_GRPC_MESSAGE_BYTES { Bytes::new() } else { body };
                (reply.overall_code, reply.raw_body) = (Code::OverLimit.into(), body);
                reply.response_headers_to_add.extend(headers);
                reply.response_headers_to_add.push(text(header::REFUSAL, "fallback"));
                reply.response_headers_to_add.extend(caller.is_grpc.then(|| reply::grpc_status(grpc_code)));
                reply.add_fields([(metadata::MADE_UP, if caller.is_grpc { 200 } else { status }.to_string())]);
            }
            Self::Detour(to, model) => {
                reply.add_fields(
                    [(metadata::DETOUR, to)].into_iter().chain(model.map(|it| (metadata::MODEL, it.clone()))),
                );
            }
            Self::Signal => reply.add_fields([(metadata::LEVEL, loaded.levels.of(active.policy_id).to_string())]),
        }
    }
}
