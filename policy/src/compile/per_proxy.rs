//! What `scope: PerProxy` can do. Envoy's local filter has to match and count by itself, so a rule that it could
//! not hold a client to is refused.

use weir_engine::limit::Limit;
use weir_engine::snapshot::{Condition, Rule, Scope, Source, TextTest};
use weir_engine::time::Micros;

use crate::crd::message;
use crate::problem::{Field, Problems};

/// Each is a filter of its own in Envoy.
const MAX_RULES: usize = 16;
/// Envoy refuses a shorter fill interval.
const MIN_PERIOD: Micros = Micros::from_millis(50);
/// Keeps a rule's CEL expression well inside the limits of Envoy's parser.
const MAX_CONDITIONS: usize = 32;

pub(super) fn check_count(rules: &[Rule], field: &Field, problems: &mut Problems) {
    let per_proxy: Vec<_> = rules.iter().filter(|rule| rule.scope == Scope::PerProxy).collect();
    if per_proxy.len() > MAX_RULES {
        problems.add(field, format!("a policy may have at most {MAX_RULES} PerProxy rules"));
    }
    for rule in per_proxy {
        if rule.matches.iter().chain(&rule.except).flatten().count() > MAX_CONDITIONS {
            problems.add(field, format!("PerProxy rule {} may test at most {MAX_CONDITIONS} things", rule.name));
        }
    }
}

pub(super) fn check_limit(scope: Scope, limit: Limit) -> Result<(), &'static str> {
    match limit {
        _ if scope == Scope::Global => Ok(()),
        Limit::TokenBucket { rate, .. } if rate.period.length() >= MIN_PERIOD => Ok(()),
        Limit::TokenBucket { .. } => Err("scope PerProxy needs a period of at least 50ms"),
        _ => Err(message::PER_PROXY_TOKEN_BUCKETS),
    }
}

pub(super) fn check_key(scope: Scope, source: &Source) -> Result<(), &'static str> {
    match source {
        _ if scope == Scope::Global => Ok(()),
        Source::Header(_) | Source::JwtClaim(_) | Source::ClientIp | Source::Principal | Source::Method => Ok(()),
        _ => Err("scope PerProxy can key only on header, jwtClaim, ClientIP, Principal and Method"),
    }
}

pub(super) fn check_condition(scope: Scope, condition: &Condition) -> Result<(), &'static str> {
    const CANNOT: &str = "scope PerProxy can match only on path, methods, headers, principals and grpc.service, \
                          with no regex or wildcard";
    match condition {
        _ if scope == Scope::Global => Ok(()),
        Condition::Text(_, TextTest::Regex(_)) => Err(CANNOT),
        Condition::Text(Source::Path, TextTest::OneOf(paths)) => paths.iter().try_for_each(|path| check_path(path)),
        Condition::Text(Source::Path, TextTest::Prefix(path)) => check_path(path),
        Condition::Text(Source::Path | Source::Method | Source::Header(_) | Source::Principal, _) => Ok(()),
        _ => Err(CANNOT),
    }
}

/// Envoy decodes only these characters, so a path with any other has spellings that it cannot compare.
fn check_path(path: &str) -> Result<(), &'static str> {
    if path.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"/-._~".contains(&byte)) {
        Ok(())
    } else {
        Err("scope PerProxy can match only paths made of letters, digits and / - . _ ~")
    }
}
