//! The items of `match` or `except`. Literal text is put in the form that requests are read in.

use std::net::IpAddr;

use ipnet::IpNet;
use weir_engine::pattern::Pattern;
use weir_engine::request::{self, path};
use weir_engine::snapshot::{Clause, Condition, Scope, Source, TextTest};

use super::{one_of, per_proxy};
use crate::crd;
use crate::problem::{Field, Problems};

/// Bounds the time to compile one policy.
const MAX_REGEXES_BYTES: usize = 128 << 20;

pub(super) fn clauses(
    items: Option<Vec<crd::Match>>,
    scope: Scope,
    field: &Field,
    problems: &mut Problems,
) -> Vec<Clause> {
    problems.each(field, items.into_iter().flatten(), |item, field, problems| compile(item, scope, field, problems))
}

fn compile(item: crd::Match, scope: Scope, field: &Field, problems: &mut Problems) -> Option<Clause> {
    let mut found: Vec<(Option<Condition>, Field)> = Vec::new();
    for (name, source, written) in [("path", Source::Path, item.path), ("host", Source::Host, item.host)] {
        let field = field.key(name);
        found.extend(written.map(|written| (text(source, written, &field, problems), field)));
    }
    let lists: [(_, _, fn(&str) -> _); 3] = [
        ("headers", item.headers, header),
        ("query", item.query, |name| Ok(Source::Query(name.into()))),
        ("jwtClaims", item.jwt_claims, |name| Ok(Source::JwtClaimOrMember(name.into()))),
    ];
    for (name, list, source) in lists {
        found.extend(problems.each(&field.key(name), list.into_iter().flatten(), |named, field, problems| {
            let source = problems.check(&field.key("name"), source(&named.name));
            Some((source.and_then(|source| text(source, named.text, field, problems)), field.clone()))
        }));
    }
    if let Some(methods) = item.methods {
        let methods = methods.iter().map(|method| method.to_ascii_uppercase()).collect();
        found.push((Some(Condition::Text(Source::Method, TextTest::OneOf(methods))), field.key("methods")));
    }
    if let Some(written) = item.client_cidrs {
        let field = field.key("clientCIDRs");
        let networks = problems.each(&field, &written, |text, field, problems| problems.check(field, network(text)));
        found.push((Some(Condition::ClientIn(networks)), field));
    }
    if let Some(written) = item.principals {
        let field = field.key("principals");
        let condition = principals(&written, problems);
        found.push((problems.check(&field, condition), field));
    }
    if let Some(written) = item.grpc {
        let field = field.key("grpc");
        let condition = grpc(written, problems);
        found.push((problems.check(&field, condition), field));
    }

    if found.is_empty() {
        return problems.check(field, Err("is empty; set at least one field, or remove the item"));
    }
    let conditions = found.into_iter().filter_map(|(condition, field)| {
        let condition = condition?;
        problems.check(&field, per_proxy::check_condition(scope, &condition).map(|()| condition))
    });
    Some(conditions.collect())
}

/// The part of a request that a header's name stands for.
pub(super) fn header(name: &str) -> Result<Source, &'static str> {
    let name = name.to_ascii_lowercase();
    match name.as_str() {
        "host" => Ok(Source::Host),
        "x-forwarded-for" => Err("a client can forge x-forwarded-for; use request: ClientIP or clientCIDRs"),
        _ if name.starts_with("x-weir-") => Err("headers that start with x-weir- are Weir's own"),
        _ if http::HeaderName::try_from(&name).is_err() => Err("is not the name of a header"),
        _ => Ok(Source::Header(name)),
    }
}

fn text(source: Source, written: crd::TextMatch, field: &Field, problems: &mut Problems) -> Option<Condition> {
    let choices = [
        written.exact.map(|text| literal(&source, &text).map(|text| TextTest::OneOf(vec![text]))),
        written.prefix.map(|text| match source {
            // A final dot is part of a prefix such as `api.`.
            Source::Host => literal(&source, &text).map(|_| TextTest::Prefix(text.to_ascii_lowercase())),
            _ => literal(&source, &text).map(TextTest::Prefix),
        }),
        written.regex.map(|text| regex(if source == Source::Host { format!("(?i){text}") } else { text }, problems)),
        written.present.map(|present| Ok(TextTest::Present(present))),
    ];
    let (test, field) = one_of(crd::TEXT_TESTS, choices, field, problems)?;
    Some(Condition::Text(source, problems.check(&field, test)?))
}

fn literal(source: &Source, text: &str) -> Result<String, String> {
    let normal = match source {
        Source::Path | Source::Host if text.contains('*') => {
            Err("has a *, which is no wildcard here; use prefix or regex")
        }
        Source::Path if !text.starts_with('/') => Err("must start with /"),
        Source::Path if text.contains(['?', '#']) => Err("has a query or fragment; match parameters with query"),
        Source::Path => Ok(path::without_final_slash(&path::normalize(text.as_bytes())).to_vec()),
        Source::Host if text.contains('/') => Err("must be a host alone, with no scheme or path"),
        Source::Host if text.rsplit(']').next().is_some_and(|end| end.contains(':')) => {
            Err("has a port, and hosts are matched without theirs; pick a port with sectionName")
        }
        Source::Host => Ok(request::host(text.as_bytes()).into_owned()),
        _ => return Ok(text.into()),
    };
    let normal = normal.and_then(|bytes| String::from_utf8(bytes).map_err(|_| "does not decode to UTF-8"));
    normal.map_err(|cause| format!("{text:?} {cause}"))
}

fn regex(pattern: String, problems: &mut Problems) -> Result<TextTest, String> {
    // Past the limit, nothing more is compiled.
    if problems.regex_bytes <= MAX_REGEXES_BYTES {
        let compiled =
            Pattern::compile(&pattern).map_err(|cause| format!("{pattern:?} is not a usable regex: {cause}"))?;
        problems.regex_bytes += compiled.memory_bytes();
        if problems.regex_bytes > MAX_REGEXES_BYTES {
            return Err(format!(
                "with this one, the policy's regexes take over {} MiB compiled",
                MAX_REGEXES_BYTES >> 20
            ));
        }
    }
    Ok(TextTest::Regex(pattern))
}

fn network(text: &str) -> Result<IpNet, String> {
    let network = text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from));
    match network.map_err(|_| format!("{text:?} is not a network such as 192.0.2.0/24, or an address"))? {
        IpNet::V6(network) if network.addr().to_ipv4_mapped().is_some() => {
            Err(format!("{text:?} is IPv4 in IPv6 form; write it as IPv4"))
        }
        network => Ok(network.trunc()),
    }
}

fn principals(written: &[String], problems: &mut Problems) -> Result<Condition, String> {
    let bare = written.iter().map(|text| String::from_utf8_lossy(request::principal(text.as_bytes())).into_owned());
    let test = if written.iter().any(|text| text.contains('*')) {
        regex(bare.map(|glob| regex::escape(&glob).replace(r"\*", ".*")).collect::<Vec<_>>().join("|"), problems)?
    } else {
        TextTest::OneOf(bare.collect())
    };
    Ok(Condition::Text(Source::Principal, test))
}

/// By path alone: a client must not escape the rule by changing its content type.
fn grpc(written: crd::GrpcMatch, problems: &mut Problems) -> Result<Condition, String> {
    let test = match (written.service, written.method) {
        (Some(service), Some(method)) => TextTest::OneOf(vec![format!("/{service}/{method}")]),
        (Some(service), None) => TextTest::Prefix(format!("/{service}")),
        (None, Some(method)) => regex(format!("/[^/]+/{}", regex::escape(&method)), problems)?,
        (None, None) => return Err("set service, method or both".into()),
    };
    Ok(Condition::Text(Source::Path, test))
}
