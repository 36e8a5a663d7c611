//! Checks one policy and puts it in the snapshot's form.

mod breaker;
mod degrade;
mod limit;
mod matching;
mod per_proxy;
mod response;
mod rule;
mod schema;

use std::collections::HashSet;

use serde::Deserialize;
use serde_json::Value;
use weir_engine::matcher::RegexBytes;
use weir_engine::snapshot::{Attachment, GATEWAY_API, ISTIO, Origin, Policy, PolicyKind, Target, TargetKind};
use weir_engine::wire::RESERVED_PREFIX;

pub use self::degrade::Bodies;
pub(crate) use self::schema::is_object_name;
use crate::crd::{self, Kind, RateLimitPolicySpec, TargetRef, message};
use crate::problem::{Field, Problem, Problems};

/// Compiles a policy's `spec`, or names every problem with it.
pub fn compile(origin: Origin, mut spec: Value, bodies: &Bodies) -> Result<Policy, Vec<Problem>> {
    let (field, mut problems) = (Field::named("spec"), Problems::default());
    schema::check_spec(origin.kind, &mut spec, &field, &mut problems);
    let has_shape = problems.all.is_empty();
    let policy = match origin.kind {
        PolicyKind::RateLimitPolicy => rate_limit(origin, spec, has_shape, &field, &mut problems),
        PolicyKind::CircuitBreakerPolicy => read(&spec, has_shape, &field, &mut problems)
            .map(|spec| breaker::compile(origin, &spec, &field, &mut problems)),
        PolicyKind::DegradePolicy => read(&spec, has_shape, &field, &mut problems)
            .map(|spec| degrade::compile(origin, spec, bodies, &field, &mut problems)),
    };
    let policy = policy.filter(|_| problems.all.is_empty()).ok_or(problems.all)?;
    Ok(Policy { regex_bytes: RegexBytes(problems.regex_bytes.into()), ..policy })
}

fn rate_limit(
    origin: Origin,
    mut spec: Value,
    has_shape: bool,
    field: &Field,
    problems: &mut Problems,
) -> Option<Policy> {
    // Rules are read one by one, so that a misshapen rule does not hide the problems of the others.
    let rules = spec.get_mut("rules").and_then(Value::as_array_mut).map_or_default(std::mem::take);
    let spec = read::<RateLimitPolicySpec>(&spec, has_shape, field, problems)?;
    let attachment = attachment(&spec, field, problems);
    let mut names = HashSet::new();
    let rules = problems.each(&field.key("rules"), &rules, |rule, field, problems| {
        let rule = read::<crd::Rule>(rule, has_shape, field, problems)?;
        if !names.insert(rule.name.clone()) {
            problems.add(&field.key("name"), format!("an earlier rule is also named {:?}", rule.name));
        }
        Some(rule::compile(rule, &spec, &origin, field, problems))
    });
    for (index, rule) in rules.iter().enumerate() {
        for name in rule.replaces.iter().filter(|&name| *name == rule.name || !names.contains(name)) {
            let field = field.key("rules").index(index).key("replaces");
            problems.add(&field, format!("no other rule of this policy is named {name:?}"));
        }
    }
    per_proxy::check_count(&rules, &field.key("rules"), problems);
    Some(Policy { failure_mode: spec.failure_mode, ..Policy::new(origin, attachment?, rules) })
}

/// If the schema found fault, it has already said why the value cannot be read.
fn read<'a, T: Deserialize<'a>>(
    value: &'a Value,
    has_shape: bool,
    field: &Field,
    problems: &mut Problems,
) -> Option<T> {
    let result = T::deserialize(value);
    if has_shape { problems.check(field, result) } else { result.ok() }
}

fn attachment(spec: &RateLimitPolicySpec, field: &Field, problems: &mut Problems) -> Option<Attachment> {
    match (&spec.target_refs, &spec.domain) {
        (Some(refs), None) => Some(Attachment::Targets(targets(refs, field, problems))),
        (None, Some(domain)) if domain.starts_with(RESERVED_PREFIX) => {
            problems.check(&field.key("domain"), Err(message::RESERVED_DOMAIN))
        }
        (None, Some(domain)) => Some(Attachment::Domain(domain.clone())),
        _ => problems.check(field, Err(message::TARGETS_OR_DOMAIN)),
    }
}

/// `field` is the spec.
fn targets(refs: &[TargetRef], field: &Field, problems: &mut Problems) -> Vec<Target> {
    let mut targets = Vec::new();
    problems.each(&field.key("targetRefs"), refs, |reference, field, problems| {
        let target = problems.check(&field.key("group"), target(reference))?;
        (!targets.contains(&target)).then(|| targets.push(target))
    });
    targets
}

fn target(reference: &TargetRef) -> Result<Target, &'static str> {
    let kind = match (reference.kind, reference.group.as_deref()) {
        (Kind::Service, None | Some("" | "core")) => TargetKind::Service,
        (Kind::Gateway, None | Some(GATEWAY_API)) => TargetKind::Gateway,
        (Kind::HTTPRoute, None | Some(GATEWAY_API)) => TargetKind::HTTPRoute,
        (Kind::GRPCRoute, None | Some(GATEWAY_API)) => TargetKind::GRPCRoute,
        (Kind::Gateway, Some(ISTIO)) => TargetKind::IstioGateway,
        (Kind::ServiceEntry, None | Some(ISTIO)) => TargetKind::ServiceEntry,
        (Kind::VirtualService, None | Some(ISTIO)) => TargetKind::VirtualService,
        _ => return Err(crd::WRONG_GROUP),
    };
    Ok(Target { kind, name: reference.name.clone(), section: reference.section_name.clone(), is_in_callers: false })
}

/// The one choice that is set. `choices` is in the order of `names`, and each is given its own field.
fn one_of<T, const N: usize>(
    names: [&str; N],
    choices: [Option<T>; N],
    field: &Field,
    problems: &mut Problems,
) -> Option<(T, Field)> {
    let mut set = choices.into_iter().zip(names).filter_map(|(choice, name)| Some((choice?, field.key(name))));
    match (set.next(), set.next()) {
        (Some(only), None) => Some(only),
        _ => problems.check(field, Err(crd::one_of_message(&names))),
    }
}
