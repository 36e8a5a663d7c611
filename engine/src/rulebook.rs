//! A snapshot, indexed so that finding a request's rules takes no longer with more of them.

mod descriptor_tree;
mod match_cost;
mod rule_index;

use std::collections::BTreeSet;
use std::sync::Arc;

use foldhash::HashMap;

pub(crate) use self::descriptor_tree::DescriptorTree;
pub use self::match_cost::MatchCost;
pub(crate) use self::rule_index::RuleIndex;
use crate::bill::Bill;
use crate::check::overrides::{self, Override};
use crate::degrade::Role;
use crate::digest::{Digest, Secret, limit_id};
use crate::fairness::NamespaceId;
use crate::key::KeyId;
use crate::limit::Limit;
use crate::matcher::Regexes;
use crate::rate::Period;
use crate::snapshot::{Measure, Mode, Policy, Rule, Scope, Snapshot, UnsupportedPolicy};
use crate::step::{Action, Charge, Outcome};
use crate::switch::Switch;
use crate::wire;

/// The name under which a descriptor's own `limit` is reported. No rule can have it.
pub const OVERRIDE_RULE: &str = "(override)";

/// The policies with a regex that does not compile.
#[derive(Debug, thiserror::Error)]
#[error("cannot compile the regexes of {} policies: {:?}", .0.len(), .0)]
pub struct RuleRegexError(pub Vec<UnsupportedPolicy>);

pub struct Rulebook {
    rules: Vec<ActiveRule>,
    /// By what a check must say: the target's id, with its token if `has_tokens`.
    targets: HashMap<Box<[u8]>, TargetRules>,
    has_tokens: bool,
    doors: Vec<Door>,
    /// The rules with fallbacks, by their id.
    reliefs: HashMap<u64, usize>,
    /// The rule of each limit whose cost is known only afterwards.
    billed: HashMap<u128, (usize, Limit)>,
    pub(crate) domains: HashMap<Box<[u8]>, Domain>,
    pub(crate) regexes: Regexes,
    /// Keyed, and otherwise empty.
    pub(crate) digest: Digest,
}

/// A rule that the server decides, with the identity of each of its limits.
pub struct ActiveRule {
    pub policy: Arc<Policy>,
    pub rule: Rule,
    pub id: u64,
    pub policy_id: u64,
    pub namespace_id: NamespaceId,
    /// True if the rule can deny or degrade a request, so that a check must not omit it.
    pub(crate) is_enforcing: bool,
    pub(crate) limit_ids: Box<[u128]>,
    pub(crate) target_ids: Arc<[String]>,
    pub(crate) needs: BTreeSet<String>,
    pub(crate) overrides: HashMap<KeyId, Override>,
    /// The ids of the rules that it replaces.
    pub(crate) replaces: Box<[u64]>,
}

/// What a call can name: a target or a domain.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Door {
    Target(String),
    Domain(String),
}

impl Door {
    pub fn all_of(policy: &Policy) -> impl Iterator<Item = Self> {
        policy.target_ids().map(Self::Target).chain(policy.domain().map(|domain| Self::Domain(domain.into())))
    }
}

pub(crate) struct TargetRules {
    pub door: usize,
    pub index: RuleIndex,
    /// The rule that a check reports if it exceeds its work limit in `index`: the first enforcing one, or else the first.
    pub representative_rule: Option<usize>,
}

pub(crate) struct Domain {
    pub door: usize,
    pub tree: DescriptorTree,
    /// Stands for the `limit` that a descriptor may bring with it.
    pub override_rule: usize,
}

impl Rulebook {
    /// `snapshot` is from [`Snapshot::at`], if it has switches. `previous` only saves work.
    pub fn new(snapshot: &Snapshot, secret: &Secret, previous: Option<&Self>) -> Result<Self, RuleRegexError> {
        let mut book = Self {
            rules: Vec::new(),
            targets: HashMap::default(),
            has_tokens: snapshot.tokens.is_some(),
            doors: Vec::new(),
            reliefs: HashMap::default(),
            billed: HashMap::default(),
            domains: HashMap::default(),
            regexes: Regexes::default(),
            digest: Digest::new(secret),
        };
        let mut by_target: HashMap<String, Vec<usize>> = HashMap::default();
        let mut unsupported = Vec::new();
        for policy in &snapshot.policies {
            let first = book.rules.len();
            let switches = snapshot.switches_of(policy);
            let target_ids: Arc<[_]> = policy.target_ids().collect();
            for rule in policy.rules.iter().filter(|rule| rule.scope == Scope::Global) {
                if let Err(error) = book.regexes.add(rule, previous.map(|previous| &previous.regexes)) {
                    let cause = format!("rule {} has a regex that does not compile: {error}", rule.name);
                    unsupported.push(UnsupportedPolicy::new(&policy.origin, cause));
                }
                let own =
                    if rule.on.is_some() { policy.target_ids_of(rule).collect() } else { Arc::clone(&target_ids) };
                book.push(policy, rule.clone(), own, switches);
            }
            let added = first..book.rules.len();
            for id in target_ids.iter() {
                by_target
                    .entry(id.clone())
                    .or_default()
                    .extend(added.clone().filter(|&it| book.rules[it].target_ids.contains(id)));
            }
            if let Some(domain) = policy.domain() {
                book.add_to_domain(domain, policy, added);
            }
        }
        if !unsupported.is_empty() {
            return Err(RuleRegexError(unsupported));
        }
        for (target, indices) in by_target {
            let representative_rule = indices.iter().copied().min_by_key(|&index| !book.rules[index].is_enforcing);
            let rules: Vec<_> = indices.into_iter().map(|index| (index, &book.rules[index].rule)).collect();
            let name = snapshot.name_in_checks(&target);
            let rules = TargetRules {
                door: book.doors.len(),
                index: RuleIndex::new(&rules, &book.regexes),
                representative_rule,
            };
            book.targets.extend(name.map(|name| (name.into_bytes().into(), rules)));
            book.doors.push(Door::Target(target));
        }
        Ok(book)
    }

    /// Charges and decisions refer to rules by their index here.
    pub fn rules(&self) -> &[ActiveRule] {
        &self.rules
    }

    /// Checks refer to doors by their index here.
    pub fn doors(&self) -> &[Door] {
        &self.doors
    }

    /// The index of the rule with this id, if it has fallbacks.
    pub fn relief(&self, id: u64) -> Option<usize> {
        self.reliefs.get(&id).copied()
    }

    /// The charge that turns what a bill reserved into what it cost. `None` if they are equal, or its limit has gone.
    pub fn settlement(&self, bill: &Bill, cost: impl FnOnce(&Measure) -> u64) -> Option<Charge> {
        let &(rule, limit) = self.billed.get(&bill.limit_id)?;
        let cost = cost(self.rules[rule].rule.measure()?).min(u32::MAX.into());
        let raised = |times| Some(limit.times(times)).filter(|it| u64::from(it.capacity()) == bill.capacity);
        let limit = self.rules[rule].overrides.values().find_map(|it| raised(it.times?)).unwrap_or(limit);
        let is_surplus = cost < bill.reserved;
        (cost != bill.reserved).then(|| Charge {
            counter: bill.counter,
            limit_id: bill.limit_id,
            limit,
            action: if is_surplus { Action::Undo } else { Action::Settle },
            units: cost.abs_diff(bill.reserved),
            is_estimate: false,
            shadow: false,
            failure_mode: self.rules[rule].policy.failure_mode,
            namespace_id: self.rules[rule].namespace_id,
            policy_id: self.rules[rule].policy_id,
            rule,
            descriptor: 0,
            outcome: Outcome { spent_until: is_surplus.then_some(bill.until), ..Outcome::default() },
        })
    }

    pub fn get_namespace_id(&self, namespace: &str) -> NamespaceId {
        NamespaceId((self.digest.and(namespace).finish() >> 96) as u32)
    }

    pub(crate) fn target(&self, name: &[u8]) -> Option<&TargetRules> {
        self.targets.get(if self.has_tokens { name } else { wire::target_id(name) })
    }

    /// A counter's identity leaves out thresholds, positions and generations, so that an edit keeps what was used.
    fn push(&mut self, policy: &Arc<Policy>, rule: Rule, target_ids: Arc<[String]>, switches: &[Switch]) {
        let owner = self.digest.and(&policy.origin.namespace).and(&policy.origin.name);
        let named = owner.and(&rule.name);
        let ids = rule.limits.iter().enumerate().map(|(index, &limit)| {
            let alike = |other: &&Limit| (other.kind(), other.period()) == (limit.kind(), limit.period());
            let twins_before = rule.limits[..index].iter().filter(alike).count() as u64;
            limit_id(limit_digest(named, limit.kind(), limit.period()).and(twins_before.to_be_bytes()), owner)
        });
        let (index, id, limit_ids) = (self.rules.len(), policy.origin.rule_id(&rule.name), ids.collect::<Box<[_]>>());
        let mut needs: BTreeSet<_> = rule.needs().collect();
        if rule.relief().is_some() {
            self.reliefs.entry(id).or_insert(index);
            // A proxy that cannot yet tell what is protected degrades nothing.
            needs.extend(policy.rules.iter().filter(|it| it.degrade == Some(Role::Protect)).flat_map(Rule::needs));
        }
        if rule.measure().is_some() {
            self.billed.extend(limit_ids.iter().zip(&rule.limits).map(|(&id, &limit)| (id, (index, limit))));
        }
        self.rules.push(ActiveRule {
            policy: Arc::clone(policy),
            id,
            policy_id: policy.origin.id(),
            namespace_id: self.get_namespace_id(&policy.origin.namespace),
            is_enforcing: rule.mode == Mode::Enforce && !rule.is_meter(),
            limit_ids,
            needs,
            overrides: overrides::of_rule(switches, (&rule.name, named)),
            replaces: rule.replaces.iter().map(|name| policy.origin.rule_id(name)).collect(),
            rule,
            target_ids,
        });
    }

    fn add_to_domain(&mut self, name: &str, policy: &Arc<Policy>, added: std::ops::Range<usize>) {
        let mut domain = self.domains.remove(name.as_bytes()).unwrap_or_else(|| {
            self.push(
                policy,
                Rule { name: OVERRIDE_RULE.into(), mode: Mode::Shadow, ..Rule::default() },
                Arc::default(),
                &[],
            );
            self.doors.push(Door::Domain(name.into()));
            Domain { door: self.doors.len() - 1, tree: DescriptorTree::default(), override_rule: self.rules.len() - 1 }
        });
        for index in added {
            domain.tree.insert(&self.rules[index].rule.descriptor, index);
            // A domain that is wholly in shadow changes no traffic, even by an override.
            if self.rules[index].rule.mode == Mode::Enforce {
                self.rules[domain.override_rule].rule.mode = Mode::Enforce;
            }
        }
        self.domains.insert(name.as_bytes().into(), domain);
    }
}

pub(crate) fn limit_digest(owner: Digest, kind: &str, period: Option<Period>) -> Digest {
    let (micros, months) = match period {
        None => (0, 0),
        Some(Period::Micros(length)) => (length.get(), 0),
        Some(Period::Months(months)) => (0, months.get()),
    };
    owner.and(kind).and(micros.to_be_bytes()).and(months.to_be_bytes())
}
