//! One rule: which of its fields go together, its key and its cost.

use weir_engine::snapshot::{Cost, DescriptorEntry, Measure, OnMissingKey, Origin, Rule, Scope, Source};
use weir_engine::wire::RESERVED_PREFIX;

use super::{limit, matching, one_of, per_proxy, response};
use crate::crd::{self, LlmTokens, RateLimitPolicySpec, RequestPart, message};
use crate::problem::{Field, Problems};

pub(super) fn compile(
    rule: crd::Rule,
    spec: &RateLimitPolicySpec,
    origin: &Origin,
    field: &Field,
    problems: &mut Problems,
) -> Rule {
    check_combination(&rule, spec, field, problems);
    let scope = rule.scope;
    let cost = rule.cost.and_then(|cost| self::cost(cost, &field.key("cost"), problems)).unwrap_or_default();
    let label = format!("{}/{}", origin.name, rule.name);
    Rule {
        name: rule.name,
        mode: rule.mode.unwrap_or(spec.mode),
        scope,
        matches: matching::clauses(rule.r#match, scope, &field.key("match"), problems),
        except: matching::clauses(rule.except, scope, &field.key("except"), problems),
        descriptor: problems.each(&field.key("descriptor"), rule.descriptor.into_iter().flatten(), descriptor_entry),
        key: problems.each(&field.key("key"), rule.key.into_iter().flatten(), |part, field, problems| {
            key_part(part, scope, field, problems)
        }),
        on_missing_key: rule.on_missing_key,
        limits: problems.each(&field.key("limits"), rule.limits.into_iter().flatten(), |item, field, problems| {
            limit::compile(item, scope, &cost, field, problems)
        }),
        cost,
        is_denying: rule.deny == Some(true),
        replaces: rule.replaces.unwrap_or_default(),
        response: rule.response.map_or_default(|mut written| {
            let body = written.body.take().map(Into::into);
            response::compile(written, body, &label, &field.key("response"), problems)
        }),
        ..Rule::default()
    }
}

/// The CRD's CEL rules on a rule, for policies that come from files.
fn check_combination(rule: &crd::Rule, spec: &RateLimitPolicySpec, field: &Field, problems: &mut Problems) {
    let hand_written = rule.descriptor.is_some();
    let per_proxy = rule.scope == Scope::PerProxy;
    let header_cost = rule.cost.as_ref().is_some_and(|cost| cost.fixed.is_none());
    let is_late = rule.cost.as_ref().is_some_and(|cost| cost.response_header.is_some() || cost.llm_tokens.is_some());
    let has_estimate = rule.cost.as_ref().is_some_and(|cost| cost.estimate.is_some());
    let has_turns = rule.limits.iter().flatten().any(|it| it.leaky_bucket.is_some() || it.concurrency.is_some());
    let reads_request = rule.r#match.is_some() || rule.except.is_some() || rule.key.is_some() || header_cost;
    let has_status = rule.response.as_ref().is_some_and(|response| response.status.is_some());
    let choices = [rule.unlimited == Some(true), rule.deny == Some(true), rule.limits.is_some()];
    let limits_are_right = choices.iter().filter(|it| **it).count() == 1 && (hand_written || rule.limits.is_some());
    let keyless = rule.key.as_ref().is_none_or(Vec::is_empty);
    let faults = [
        (hand_written != spec.domain.is_some(), "descriptor", message::DESCRIPTOR_WITH_DOMAIN),
        (hand_written && (reads_request || per_proxy), "descriptor", message::DESCRIPTOR_ALONE),
        (hand_written && has_status, "response", message::DESCRIPTOR_STATUS),
        (!limits_are_right, "limits", message::LIMITS_OR_UNLIMITED),
        (rule.replaces.is_some() && !hand_written, "replaces", message::REPLACES_NEEDS_DESCRIPTOR),
        (keyless && rule.on_missing_key != OnMissingKey::Shared, "onMissingKey", message::MISSING_KEY_NEEDS_KEY),
        (has_estimate && !is_late, "cost", message::LONE_ESTIMATE),
        (is_late && has_turns, "cost", message::LATE_COST),
        (per_proxy && header_cost, "cost", message::PER_PROXY_COST),
        (per_proxy && rule.on_missing_key == OnMissingKey::Deny, "onMissingKey", message::PER_PROXY_DENY),
    ];
    for (_, name, cause) in faults.into_iter().filter(|(found, ..)| *found) {
        problems.add(&field.key(name), cause);
    }
}

fn descriptor_entry(entry: crd::DescriptorEntry, field: &Field, problems: &mut Problems) -> Option<DescriptorEntry> {
    if entry.key.starts_with(RESERVED_PREFIX) {
        return problems.check(&field.key("key"), Err("keys that start with weir.dev/ are Weir's own"));
    }
    let value = entry.value.filter(|value| !value.is_empty());
    Some(DescriptorEntry { key: entry.key, value, is_shared: entry.shared == Some(true) })
}

fn key_part(part: crd::KeyPart, scope: Scope, field: &Field, problems: &mut Problems) -> Option<Source> {
    let request = part.request.map(|request| match request {
        RequestPart::ClientIP => Source::ClientIp,
        RequestPart::Principal => Source::Principal,
        RequestPart::Path => Source::Path,
        RequestPart::Method => Source::Method,
        RequestPart::Host => Source::Host,
        RequestPart::Target => Source::Target,
    });
    let choices = [
        part.header.as_deref().map(matching::header),
        part.query.map(Source::Query).map(Ok),
        part.cookie.map(Source::Cookie).map(Ok),
        part.jwt_claim.map(Source::JwtClaim).map(Ok),
        request.map(Ok),
    ];
    let (source, field) = one_of(crd::KEY_PARTS, choices, field, problems)?;
    problems.check(&field, source.and_then(|source| per_proxy::check_key(scope, &source).map(|()| source)))
}

fn cost(cost: crd::Cost, field: &Field, problems: &mut Problems) -> Option<Cost> {
    let late = |measure| Ok(Cost::Late { measure, estimate: cost.estimate.map(limit::count) });
    let choices = [
        cost.fixed.map(|fixed| Ok(Cost::Fixed(limit::count(fixed)))),
        cost.header.map(|name| matching::header(&name).map(Cost::Read)),
        cost.response_header.map(|name| late(Measure::Header(name.to_ascii_lowercase()))),
        cost.llm_tokens.map(|tokens| match tokens {
            LlmTokens::Total => late(Measure::TotalTokens),
            LlmTokens::Input => late(Measure::InputTokens),
            LlmTokens::Output => late(Measure::OutputTokens),
        }),
    ];
    let (cost, field) = one_of(crd::COSTS, choices, field, problems)?;
    problems.check(&field, cost)
}
