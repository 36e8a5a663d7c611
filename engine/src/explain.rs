//! What each rule makes of a request that somebody describes.

use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::check::{Check, Descriptor};
use crate::key::{self, KeyId};
use crate::matcher;
use crate::request::{Pair, Request};
use crate::rulebook::Rulebook;
use crate::serving::Store;
use crate::snapshot::{Mode, Policy, PolicyKind, Rule, Scope, Snapshot, Target, TargetKind};
use crate::time::Micros;
use crate::wire::{CHECK_DOMAIN, entry};

/// Targets as a person names them: `[KIND/]NAME[:SECTION]`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Pick {
    kind: Option<String>,
    name: String,
    section: Option<String>,
}

impl FromStr for Pick {
    type Err = std::convert::Infallible;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (kind, rest) = text.split_once('/').map_or((None, text), |(kind, rest)| (Some(kind.into()), rest));
        let (name, section) = rest.split_once(':').map_or((rest, None), |(name, it)| (name, Some(it.into())));
        Ok(Self { kind, name: name.into(), section })
    }
}

impl Pick {
    pub fn names(&self, target: &Target) -> bool {
        let kind = if target.kind == TargetKind::IstioGateway { TargetKind::Gateway } else { target.kind };
        self.name == target.name
            && self.kind.as_ref().is_none_or(|it| it.eq_ignore_ascii_case(&format!("{kind:?}")))
            && (self.section.is_none() || target.section.is_none() || self.section == target.section)
    }
}

pub type Entries = Vec<(String, String)>;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Question {
    /// `entries` are a check's, without its targets. With no namespace, the targets are those of any.
    Request {
        namespace: Option<String>,
        targets: Vec<Pick>,
        entries: Entries,
    },
    Call {
        domain: String,
        descriptors: Vec<Entries>,
    },
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Explanation {
    pub verdict: Verdict,
    pub store: Store,
    pub rules: Vec<Finding>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Verdict {
    #[default]
    Allowed,
    Refused,
    Degraded,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Finding {
    pub kind: PolicyKind,
    pub policy: String,
    pub rule: String,
    pub mode: Mode,
    pub matches: bool,
    /// It would refuse or degrade the request now, if it were enforced.
    pub acts: bool,
    /// Why it does not match, or else what it would do.
    pub because: String,
    pub limits: Vec<Use>,
    /// In the rulebook, if it matches and the server decides it.
    #[serde(skip)]
    pub index: Option<usize>,
}

/// Where one key stands with one limit.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Use {
    pub limit: String,
    pub key: String,
    pub key_id: KeyId,
    pub used: u32,
    pub remaining: u32,
    pub reset_micros: Micros,
}

fn pairs(entries: &Entries) -> impl Iterator<Item = Pair<'_>> {
    entries.iter().map(|(key, value)| (key.as_bytes(), value.as_bytes()))
}

impl Question {
    /// Those of the check that a request would cause. A call with hand-written descriptors has none.
    pub fn entries(&self) -> impl Iterator<Item = Pair<'_>> {
        let entries = if let Self::Request { entries, .. } = self { Some(entries) } else { None };
        entries.into_iter().flat_map(pairs)
    }

    /// The ids of a policy's targets that the request passes.
    fn targets_in(&self, policy: &Policy) -> Vec<String> {
        let Self::Request { namespace, targets, .. } = self else { return Vec::new() };
        let is_here = namespace.as_ref().is_none_or(|it| *it == policy.origin.namespace);
        let picked = policy.targets().iter().filter(|target| is_here && targets.iter().any(|it| it.names(target)));
        picked.map(|target| policy.target_id(target)).collect()
    }

    /// The check that a proxy would cause, and a finding for each rule that it passes. Those with an index need a store.
    pub fn put<'a>(&'a self, snapshot: &Snapshot, book: &'a Rulebook) -> (Check<'a>, Vec<Finding>) {
        let policies = snapshot.policies.iter().map(|policy| (policy, self.targets_in(policy)));
        let (names, mut request): (Vec<_>, Vec<_>);
        let check = match self {
            Self::Request { entries, .. } => {
                names =
                    policies.clone().flat_map(|(_, ids)| ids).filter_map(|id| snapshot.name_in_checks(&id)).collect();
                request = names.iter().map(|name| (entry::TARGET.as_bytes(), name.as_bytes())).collect();
                request.extend(pairs(entries));
                let mut check = Check::new(book, CHECK_DOMAIN.as_bytes()).naming_keys();
                check.add(Descriptor::of(&request));
                check
            }
            Self::Call { domain, descriptors } => {
                request = Vec::new();
                let mut check = Check::new(book, domain.as_bytes()).naming_keys();
                for descriptor in descriptors {
                    check.add(Descriptor::of(&pairs(descriptor).collect::<Vec<_>>()));
                }
                check
            }
        };
        let applied: Vec<_> = check.rules().collect();
        let mut findings = Vec::new();
        for (policy, ids) in policies {
            let is_called = matches!(self, Self::Call { domain, .. } if policy.domain() == Some(domain));
            let is_passed = |rule: &&Rule| is_called || policy.target_ids_of(rule).any(|id| ids.contains(&id));
            let first = findings.len();
            for rule in policy.rules.iter().filter(is_passed).filter(|rule| !rule.is_meter()) {
                let id = policy.origin.rule_id(&rule.name);
                let index = applied.iter().copied().find(|&index| book.rules()[index].id == id);
                let miss = matcher::why_not(rule, &mut Request::new(&request), &book.regexes);
                let (matches, because) = match (index, miss) {
                    (Some(_), _) => (true, String::new()),
                    (None, Some(why)) => (false, why),
                    (None, None) if is_called => (false, unpicked(rule)),
                    (None, None) if ids.iter().all(|id| snapshot.name_in_checks(id).is_none()) => {
                        (false, "no proxy enforces its target".into())
                    }
                    (None, None) => passed_over(rule),
                };
                let (kind, mode) = (policy.origin.kind, rule.mode);
                let (policy, rule) = (policy.origin.full_name(), rule.name.clone());
                findings.push(Finding { kind, policy, rule, mode, matches, because, index, ..Finding::default() });
            }
            // A fallback for a limit is a rule in the callers' proxies, and another in the Service's own.
            let mut own = findings.split_off(first);
            own.dedup_by(|later, earlier| later.rule == earlier.rule);
            findings.extend(own);
        }
        (check, findings)
    }
}

fn unpicked(rule: &Rule) -> String {
    let entries = rule.descriptor.iter().map(|it| {
        format!(
            "{}={}",
            it.key,
            it.value.as_ref().map_or("*".into(), |value| key::shown(&it.key, None, value.as_bytes()))
        )
    });
    format!(
        "no descriptor is {}, or another rule is more specific or replaces it",
        entries.collect::<Vec<_>>().join(",")
    )
}

/// For a rule whose conditions hold, and that still has no part in the check.
fn passed_over(rule: &Rule) -> (bool, String) {
    let (matches, because) = match &rule.degrade {
        _ if rule.scope == Scope::PerProxy => (true, "each proxy counts it by itself, so what is used is not known"),
        Some(crate::degrade::Role::Protect) => (true, "the request is never degraded"),
        Some(_) => (false, "the request is protected"),
        None => (false, "its key is missing, and onMissingKey is Skip"),
    };
    (matches, because.into())
}
