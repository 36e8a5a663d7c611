//! Whether a request meets a rule's `match` and `except`.

use std::sync::{Arc, OnceLock};

use foldhash::HashMap;

use crate::key;
use crate::pattern::{Pattern, PatternError};
use crate::request::{Request, path};
use crate::snapshot::{Clause, Condition, Policy, Rule, Source, TextTest};
use crate::work::{self, WorkMeter};

pub(crate) fn patterns(rule: &Rule) -> impl Iterator<Item = &String> {
    let conditions = rule.matches.iter().chain(&rule.except).flatten();
    conditions.filter_map(|it| if let Condition::Text(_, TextTest::Regex(pattern)) = it { Some(pattern) } else { None })
}

/// Remembers [`Policy::regex_bytes`]. That follows from the rest of a policy, so it tells no two apart.
#[derive(Clone, Debug, Default, Eq)]
pub struct RegexBytes(pub OnceLock<usize>);

impl PartialEq for RegexBytes {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Policy {
    /// What its regexes take compiled.
    pub fn regex_bytes(&self) -> usize {
        let each = self.rules.iter().flat_map(patterns).flat_map(|pattern| Pattern::compile(pattern));
        *self.regex_bytes.0.get_or_init(|| each.map(|regex| regex.memory_bytes()).sum())
    }
}

/// The compiled form of each pattern in a set of rules.
#[derive(Default)]
pub(crate) struct Regexes(HashMap<String, Arc<Pattern>>);

impl Regexes {
    /// Adds a rule's patterns. One that `previous` has is not compiled again.
    pub fn add(&mut self, rule: &Rule, previous: Option<&Self>) -> Result<(), PatternError> {
        for pattern in patterns(rule) {
            if !self.0.contains_key(pattern) {
                let known = previous.and_then(|previous| previous.0.get(pattern)).cloned();
                self.0.insert(pattern.clone(), known.map_or_else(|| Pattern::compile(pattern).map(Arc::new), Ok)?);
            }
        }
        Ok(())
    }

    pub fn get(&self, pattern: &str) -> Option<&Pattern> {
        self.0.get(pattern).map(AsRef::as_ref)
    }

    fn is_match(&self, pattern: &str, text: &[u8], meter: &mut WorkMeter) -> bool {
        meter.consume_units(work::RULE + pattern.len())
            && self.get(pattern).is_some_and(|regex| regex.is_match(text, meter))
    }
}

/// How many of a part's readings must pass. Either way, a doubtful request is limited.
#[derive(Clone, Copy)]
enum Need {
    Any,
    All,
}

/// The result is meaningless if the request's work meter is exhausted afterwards.
pub(crate) fn applies<'a>(rule: &'a Rule, request: &mut Request<'a>, regexes: &Regexes) -> bool {
    let mut any_clause = |clauses: &'a [Clause], need| {
        clauses.iter().any(|clause| clause.iter().all(|condition| holds(condition, need, request, regexes)))
    };
    (rule.matches.is_empty() || any_clause(&rule.matches, Need::Any)) && !any_clause(&rule.except, Need::All)
}

/// Why a rule does not apply, in words that hold nothing of the request. `None` if it does.
pub(crate) fn why_not<'a>(rule: &'a Rule, request: &mut Request<'a>, regexes: &Regexes) -> Option<String> {
    let mut unmet = |clause: &'a Clause, need| clause.iter().find(|it| !holds(it, need, request, regexes));
    if let Some(index) = rule.except.iter().position(|clause| unmet(clause, Need::All).is_none()) {
        return Some(format!("except[{index}] holds"));
    }
    let misses = rule.matches.iter().map(|clause| unmet(clause, Need::Any).map(denial));
    misses.collect::<Option<Vec<_>>>().filter(|all| !all.is_empty()).map(|all| all.join(", and "))
}

fn denial(condition: &Condition) -> String {
    let shown = |text: &String| key::shown(&condition.source().name(), Some(condition.source()), text.as_bytes());
    let said = match condition {
        Condition::ClientIn(networks) => {
            format!("is not in {}", networks.iter().map(ToString::to_string).collect::<Vec<_>>().join(" or "))
        }
        Condition::Text(_, TextTest::OneOf(values)) => {
            format!("is not {}", values.iter().map(shown).collect::<Vec<_>>().join(" or "))
        }
        Condition::Text(_, TextTest::Prefix(prefix)) => format!("does not start with {}", shown(prefix)),
        Condition::Text(_, TextTest::Regex(pattern)) => format!("does not match {}", shown(pattern)),
        Condition::Text(_, TextTest::Present(true)) => "is missing".into(),
        Condition::Text(_, TextTest::Present(false)) => "is present".into(),
    };
    format!("the {} {said}", condition.source())
}

fn holds<'a>(condition: &'a Condition, need: Need, request: &mut Request<'a>, regexes: &Regexes) -> bool {
    match condition {
        _ if !request.meter.consume_units(work::LOOKUP) => false,
        Condition::ClientIn(networks) => {
            request.meter.consume_units(work::RULE + 4 * networks.len() + request.entry_count())
                && request.client_ip().is_some_and(|address| networks.iter().any(|network| network.contains(&address)))
        }
        Condition::Text(source, TextTest::Present(wanted)) => request.readings(source).is_absent() != *wanted,
        Condition::Text(source, test) => {
            let (readings, meter) = request.readings_with_meter(source);
            let passes = |text| passes(source, test, text, regexes, meter);
            match need {
                Need::Any => readings.truncated || readings.iter().any(passes),
                // The issuer wrote these, so no member is in doubt.
                Need::All if matches!(source, Source::JwtClaimOrMember(_)) => readings.iter().any(passes),
                Need::All => !readings.truncated && !readings.is_absent() && readings.iter().all(passes),
            }
        }
    }
}

fn passes(source: &Source, wanted: &TextTest, text: &[u8], regexes: &Regexes, meter: &mut WorkMeter) -> bool {
    let is_path = *source == Source::Path;
    let bare = if is_path { path::without_final_slash(text) } else { text };
    match wanted {
        _ if !meter.consume_units(work::LOOKUP) => false,
        TextTest::OneOf(values) => {
            meter.consume_units(4 * values.len()) && values.iter().any(|value| value.as_bytes() == bare)
        }
        TextTest::Prefix(prefix) if is_path => path::has_prefix(text, prefix.as_bytes()),
        TextTest::Prefix(prefix) => text.starts_with(prefix.as_bytes()),
        TextTest::Regex(pattern) => {
            regexes.is_match(pattern, text, meter)
                || (bare.len() < text.len() && regexes.is_match(pattern, bare, meter))
        }
        TextTest::Present(present) => *present,
    }
}
