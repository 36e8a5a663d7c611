//! Writes a decision in the terms of Envoy's API.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use prost::Message;
use weir_engine::breaker::ticket::Ticket;
use weir_engine::check::Note;
use weir_engine::decision::{Decision, Refusal, Verdict, tightest};
use weir_engine::lease::Lease;
use weir_engine::receipt::Receipt;
use weir_engine::rulebook::ActiveRule;
use weir_engine::snapshot::Response;
use weir_engine::step::{Charge, Fault};
use weir_engine::time::Micros;
use weir_engine::wire::{header, metadata};

use crate::breakers::Passage;
use crate::call::Caller;
use crate::proto::rate_limit_response::{Code, DescriptorStatus, HeaderValue, RateLimit};
use crate::proto::{RateLimitResponse, Unit};

/// The parts of a reply that are the same for every call that a rule decides.
pub(crate) struct RuleReply {
    /// Encoded metadata, for when the rule allows, refuses, and would have refused.
    allowing: Bytes,
    refusing: Bytes,
    shadowing: Bytes,
    headers: Vec<HeaderValue>,
    body: Option<Bytes>,
}

impl RuleReply {
    pub fn new(active: &ActiveRule) -> Self {
        let (policy, rule, response) = (active.policy.origin.full_name(), &active.rule.name, &active.rule.response);
        let named = [(metadata::POLICY, policy.clone()), (metadata::RULE, rule.clone())];
        let status = response.status.map(|status| (metadata::STATUS, status.to_string()));
        let content_type = ("content-type", response.content_type.as_deref().unwrap_or(Response::DEFAULT_CONTENT_TYPE));
        let headers = response.headers.iter().map(|(name, value)| (name.as_str(), value.as_str()));
        Self {
            allowing: encode(named.clone()),
            refusing: encode(named.into_iter().chain(status)),
            shadowing: encode([(metadata::SHADOW_POLICY, policy), (metadata::SHADOW_RULE, rule.clone())]),
            headers: headers
                .chain([
                    content_type,
                    (header::REFUSAL, if active.rule.breaker.is_some() { "breaker" } else { "limit" }),
                ])
                .map(|(name, value)| HeaderValue { key: name.to_owned().into(), value: value.to_owned().into() })
                .collect(),
            body: response.body.as_ref().map(share_body),
        }
    }
}

/// Converts a body without copying it.
pub(crate) fn share_body(body: &Arc<str>) -> Bytes {
    Bytes::from_owner(Arc::<[u8]>::from(Arc::clone(body)))
}

/// The response to a check that the server has no memory to receive. An error would let the request through.
pub(crate) fn build_overload_denial() -> RateLimitResponse {
    let headers = [("content-type", Response::DEFAULT_CONTENT_TYPE), (header::REFUSAL, "limit")];
    RateLimitResponse {
        overall_code: Code::OverLimit.into(),
        response_headers_to_add: headers
            .map(|(key, value)| HeaderValue { key: key.into(), value: value.into() })
            .into(),
        raw_body: default_body(Refusal::Fault(Fault::WorkLimitExceeded)).into(),
        ..RateLimitResponse::default()
    }
}

/// A `google.protobuf.Struct`. Two of these, one after the other, decode as one with the fields of both.
fn encode(fields: impl IntoIterator<Item = (&'static str, String)>) -> Bytes {
    let fields = fields.into_iter().map(|(name, text)| (name.to_owned(), text.into())).collect();
    prost_types::Struct { fields }.encode_to_vec().into()
}

/// OK, for each of so many descriptors.
pub(crate) fn plain(descriptors: usize) -> RateLimitResponse {
    let status = DescriptorStatus { code: Code::Ok.into(), ..DescriptorStatus::default() };
    RateLimitResponse { overall_code: Code::Ok.into(), statuses: vec![status; descriptors], ..Default::default() }
}

impl RateLimitResponse {
    /// `charges` are in order of descriptor.
    pub(crate) fn set_statuses(&mut self, charges: &[Charge], notes: &[Note]) {
        for note in notes {
            if let Note::Unlimited { descriptor, .. } = *note {
                self.statuses[descriptor].limit_remaining = u32::MAX;
            }
        }
        for charge in charges.chunk_by(|a, b| a.descriptor == b.descriptor).filter_map(|same| tightest(same.iter())) {
            self.statuses[charge.descriptor] = status(charge);
        }
    }

    pub(crate) fn set_decision(&mut self, decision: &Decision, lease: Option<&Lease>, rules: &[RuleReply]) {
        if let Some(charge) = decision.decisive {
            let rule = &rules[charge.rule];
            if charge.touches_counter() {
                let standing = charge.outcome.standing;
                self.response_headers_to_add = vec![
                    number(header::LIMIT, charge.limit.capacity().into()),
                    number(header::REMAINING, standing.remaining.into()),
                    number(header::RESET, standing.reset.ceil_secs()),
                ];
            }
            match decision.verdict {
                Verdict::Allow { .. } => self.add_metadata(&rule.allowing),
                Verdict::Refuse(refusal) => self.refuse(refusal, rule),
            }
        }
        if let Some(charge) = decision.shadow {
            self.add_metadata(&rules[charge.rule].shadowing);
        }
        if let Some(lease) = lease {
            self.add_metadata(&encode([(metadata::LEASE, lease.encode())]));
        }
    }

    pub(crate) fn set_passage(&mut self, passage: &Passage, tickets: &[Ticket], caller: Caller, rules: &[RuleReply]) {
        if let Some(rule) = passage.shadow {
            self.add_metadata(&rules[rule].shadowing);
        }
        if let Some((retry_after, rule)) = passage.refusal {
            self.refuse(Refusal::OverLimit { retry_after }, &rules[rule]);
            self.statuses[0].code = Code::OverLimit.into();
            self.response_headers_to_add.extend(caller.is_grpc.then(|| grpc_status(None)));
        } else if let Some(timeout) = passage.timeout.filter(|_| caller.is_untimed) {
            let timeout = if caller.deadline > Micros::ZERO { timeout.min(caller.deadline) } else { timeout };
            self.request_headers_to_add.push(number("x-envoy-upstream-rq-timeout-ms", timeout.0.div_ceil(1000)));
        }
        if !tickets.is_empty() {
            let texts: Vec<_> = tickets.iter().map(Receipt::encode).collect();
            let watch = tickets.iter().any(|ticket| ticket.watched > 0).then(|| (metadata::WATCH, "true".into()));
            self.add_metadata(&encode([(metadata::TICKETS, texts.join("."))].into_iter().chain(watch)));
        }
    }

    fn refuse(&mut self, refusal: Refusal, rule: &RuleReply) {
        self.overall_code = Code::OverLimit.into();
        if let Refusal::OverLimit { retry_after } = refusal {
            self.response_headers_to_add.push(number(header::RETRY_AFTER, retry_after.ceil_secs()));
        }
        self.response_headers_to_add.extend_from_slice(&rule.headers);
        self.raw_body = rule.body.clone().unwrap_or_else(|| default_body(refusal).into());
        self.add_metadata(&rule.refusing);
    }

    pub(crate) fn add_fields(&mut self, fields: impl IntoIterator<Item = (&'static str, String)>) {
        self.add_metadata(&encode(fields));
    }

    fn add_metadata(&mut self, more: &Bytes) {
        let known = &self.dynamic_metadata;
        self.dynamic_metadata = if known.is_empty() { more.clone() } else { [&**known, more].concat().into() };
    }
}

/// Where waiting is of no use, the body says what is.
fn default_body(refusal: Refusal) -> &'static str {
    match refusal {
        Refusal::OverLimit { .. } | Refusal::Fault(Fault::ZeroLimit | Fault::StoreFull) => Response::DEFAULT_BODY,
        Refusal::Fault(Fault::Blocked) => r#"{"error":"This caller is blocked for now"}"#,
        Refusal::Fault(Fault::StoreDown) => r#"{"error":"The rate limit cannot be checked just now"}"#,
        Refusal::Fault(Fault::WorkLimitExceeded) => {
            r#"{"error":"The request is too large to check against its rate limits"}"#
        }
        Refusal::TooCostly => r#"{"error":"The request costs more than its rate limit can ever allow"}"#,
        Refusal::Fault(Fault::MissingKey) => r#"{"error":"The request lacks the key that its rate limit needs"}"#,
        Refusal::Fault(Fault::AmbiguousKey) => r#"{"error":"The request gives too many values for its key"}"#,
        Refusal::Fault(Fault::UnreadableCost) => r#"{"error":"The request does not state its cost as a number"}"#,
    }
}

/// UNAVAILABLE by default. Envoy would give `RESOURCE_EXHAUSTED`.
pub(crate) fn grpc_status(code: Option<u8>) -> HeaderValue {
    number("grpc-status", code.map_or(tonic::Code::Unavailable as u64, u64::from))
}

pub(crate) fn number(name: &'static str, value: u64) -> HeaderValue {
    HeaderValue { key: name.into(), value: Bytes::copy_from_slice(itoa::Buffer::new().format(value).as_bytes()) }
}

fn status(charge: &Charge) -> DescriptorStatus {
    let code = if charge.refuses() && !charge.shadow { Code::OverLimit } else { Code::Ok };
    let limit = charge.limit;
    let unit = Unit::KNOWN.into_iter().find(|unit| unit.period() == limit.period()).unwrap_or_default();
    let current_limit = RateLimit {
        requests_per_unit: limit.rate().map_or(limit.capacity(), |rate| rate.count.get()),
        unit: unit.into(),
    };
    let standing = charge.outcome.standing;
    DescriptorStatus {
        code: code.into(),
        current_limit: charge.touches_counter().then_some(current_limit),
        limit_remaining: standing.remaining,
        // Envoy rounds this down for its own headers, which would send a client back too soon.
        duration_until_reset: Duration::from_secs(standing.reset.ceil_secs()).try_into().ok(),
    }
}
