//! The matching work that a set of rules can cause for one ordinary request, for use at admission.

use std::collections::BTreeSet;

use foldhash::HashMap;

use super::RuleIndex;
use crate::matcher::{self, Regexes};
use crate::snapshot::{Condition, Rule, Source};

/// A list of networks costs as much as one condition for each this many entries.
const NETWORKS_PER_CONDITION: usize = 8;

/// A proxy sends each member of a claim that is a list, so matching on a claim counts as this many more attributes.
const ATTRIBUTES_PER_LIST: usize = 3;

/// Upper bounds for a request in which each attribute has one value.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MatchCost {
    /// A breaker, a signal or a rule with fallbacks counts as one limit.
    pub limits: usize,
    pub regexes: usize,
    pub conditions: usize,
    /// The proxy sends all of them in every check.
    pub attributes: usize,
}

impl MatchCost {
    /// The most that admission accepts for one target. Several such targets fit in [`crate::work::WorkLimit::extended`].
    pub const MAX: Self = Self { limits: 256, regexes: 256, conditions: 4096, attributes: 128 };

    /// The cost of `rules`, which are those of one target or of one domain.
    pub fn from_rules(rules: &[&Rule]) -> Self {
        let sources: BTreeSet<_> = rules.iter().flat_map(|rule| rule.sources()).collect();
        let get_weight =
            |source: &Source| if matches!(source, Source::JwtClaimOrMember(_)) { ATTRIBUTES_PER_LIST } else { 1 };
        Self { attributes: sources.iter().map(get_weight).sum(), ..Self::estimate_matching(rules) }
    }

    fn estimate_matching(rules: &[&Rule]) -> Self {
        let costs: Vec<_> = rules.iter().map(|rule| Self::from_rule(rule)).collect();
        let total = costs.iter().fold(Self::default(), |total, cost| Self {
            limits: total.limits + cost.limits,
            regexes: total.regexes + cost.regexes,
            conditions: total.conditions + cost.conditions,
            attributes: 0,
        });
        if total.find_excess().is_none() {
            return total;
        }
        if rules.iter().all(|rule| !rule.descriptor.is_empty()) {
            let mut by_descriptor = HashMap::<Vec<_>, usize>::default();
            for (rule, cost) in rules.iter().zip(&costs) {
                let descriptor = rule.descriptor.iter().map(|entry| (&entry.key, &entry.value)).collect();
                *by_descriptor.entry(descriptor).or_default() += cost.limits;
            }
            return Self { limits: by_descriptor.into_values().max().unwrap_or_default(), ..Self::default() };
        }
        let mut regexes = Regexes::default();
        for rule in rules {
            // A pattern that does not compile has no index key, so its rule counts for every request.
            _ = regexes.add(rule, None);
        }
        let index = RuleIndex::new(&rules.iter().copied().enumerate().collect::<Vec<_>>(), &regexes);
        Self {
            limits: index.compute_max_weight(|rule| costs[rule].limits),
            regexes: index.compute_max_weight(|rule| costs[rule].regexes),
            conditions: index.compute_max_weight(|rule| costs[rule].conditions),
            attributes: 0,
        }
    }

    fn from_rule(rule: &Rule) -> Self {
        let conditions = rule.matches.iter().chain(&rule.except).flatten().map(|condition| match condition {
            Condition::ClientIn(networks) => networks.len().div_ceil(NETWORKS_PER_CONDITION),
            Condition::Text(..) => 1,
        });
        Self {
            limits: rule.limits.len().max(1),
            regexes: matcher::patterns(rule).count(),
            conditions: conditions.sum(),
            attributes: 0,
        }
    }

    /// Describes the first bound that exceeds [`Self::MAX`].
    pub fn find_excess(self) -> Option<String> {
        let bounds = [
            ("match", self.limits, Self::MAX.limits, "limits"),
            ("be tested against", self.regexes, Self::MAX.regexes, "regexes"),
            ("be tested against", self.conditions, Self::MAX.conditions, "conditions"),
            ("be read for", self.attributes, Self::MAX.attributes, "headers and claims"),
        ];
        let (verb, count, max, noun) = bounds.into_iter().find(|(_, count, max, _)| count > max)?;
        Some(format!("one request could {verb} {count} {noun}, and the maximum is {max}"))
    }
}
