//! Narrows one target's rules to the few that a request could match.
//!
//! Each `match` item is filed under one *anchor*: something that it requires of one part of the request. The index only
//! proposes rules. The matcher has the last word.

use std::collections::{BTreeMap, BTreeSet};

use aho_corasick::{AhoCorasick, AhoCorasickKind};
use foldhash::HashMap;
use ipnet::IpNet;
use smallvec::SmallVec;

use crate::matcher::Regexes;
use crate::request::Request;
use crate::snapshot::{Condition, Rule, Source, TextTest};
use crate::work::{self, WorkMeter};

const MAX_DFA_PATTERN_BYTES: usize = 32;

pub(crate) type Candidates = SmallVec<usize, 8>;

#[derive(Default)]
pub(crate) struct RuleIndex {
    /// Rules with a `match` item that has no anchor, or with no `match`.
    unanchored: Vec<usize>,
    by_value: BTreeMap<Source, Values>,
    /// A search for many texts at once, and the rules for each.
    by_text: Vec<(Source, AhoCorasick, Vec<Vec<usize>>)>,
    by_network: HashMap<IpNet, Vec<usize>>,
    prefix_lengths: BTreeSet<u8>,
}

#[derive(Default)]
struct Values {
    rules: HashMap<Box<[u8]>, Vec<usize>>,
    longest: usize,
}

#[derive(PartialEq, Eq, Hash)]
enum Anchor<'a> {
    /// The part is one of these. For a path, they are prefixes.
    OneOf(&'a Source, Vec<String>),
    Within(&'a [IpNet]),
    Holds(&'a Source, Vec<u8>),
}

fn anchors<'a>(condition: &'a Condition, regexes: &Regexes) -> Vec<Anchor<'a>> {
    match condition {
        Condition::ClientIn(networks) => vec![Anchor::Within(networks)],
        Condition::Text(source, TextTest::OneOf(values)) => vec![Anchor::OneOf(source, values.clone())],
        Condition::Text(source @ Source::Path, TextTest::Prefix(it)) => vec![Anchor::OneOf(source, vec![it.clone()])],
        Condition::Text(source, TextTest::Prefix(it)) if !it.is_empty() => {
            vec![Anchor::Holds(source, it.clone().into())]
        }
        Condition::Text(source, TextTest::Regex(pattern)) => {
            let Some(pattern) = regexes.get(pattern) else { return Vec::new() };
            let prefixes = pattern.path_prefixes.clone().filter(|_| *source == Source::Path);
            let literals = pattern.literals.iter().map(|text| Anchor::Holds(source, text.clone()));
            prefixes.map(|all| Anchor::OneOf(source, all)).into_iter().chain(literals).collect()
        }
        Condition::Text(..) => Vec::new(),
    }
}

impl RuleIndex {
    /// `regexes` has the patterns of all of `rules`.
    pub fn new(rules: &[(usize, &Rule)], regexes: &Regexes) -> Self {
        let anchors = |condition| anchors(condition, regexes);
        let clauses: Vec<Vec<Vec<_>>> = rules
            .iter()
            .map(|(_, rule)| rule.matches.iter().map(|clause| clause.iter().flat_map(anchors).collect()).collect())
            .collect();
        let mut uses: HashMap<_, usize> = HashMap::default();
        for anchor in clauses.iter().flatten().flatten() {
            *uses.entry(anchor).or_default() += 1;
        }
        let (mut index, mut texts) = (Self::default(), BTreeMap::<_, BTreeMap<_, Vec<_>>>::new());
        for (&(number, _), clauses) in rules.iter().zip(&clauses) {
            // The rarest anchor: a thousand rules for one host are told apart by their paths, and the reverse.
            let rarest = clauses.iter().map(|clause| clause.iter().min_by_key(|anchor| uses[anchor]));
            let chosen = rarest.collect::<Option<Vec<_>>>().unwrap_or_default();
            index.unanchored.extend(chosen.is_empty().then_some(number));
            for anchor in chosen {
                match anchor {
                    Anchor::OneOf(source, values) => index.add_values(source, values, number),
                    Anchor::Within(networks) => index.add_networks(networks, number),
                    Anchor::Holds(source, text) => {
                        texts.entry(*source).or_default().entry(text).or_default().push(number);
                    }
                }
            }
        }
        for (source, texts) in texts {
            // The default is a DFA for up to 100 patterns, which takes up to 1 KiB for each byte of each pattern.
            let is_small = texts.keys().map(|text| text.len()).sum::<usize>() <= MAX_DFA_PATTERN_BYTES;
            let kind = (!is_small).then_some(AhoCorasickKind::ContiguousNFA);
            match AhoCorasick::builder().kind(kind).build(texts.keys()) {
                Ok(search) => index.by_text.push((source.clone(), search, texts.into_values().collect())),
                Err(_) => index.unanchored.extend(texts.into_values().flatten()),
            }
        }
        index
    }

    fn add_values(&mut self, source: &Source, values: &[String], rule: usize) {
        let known = self.by_value.entry(source.clone()).or_default();
        for value in values {
            known.rules.entry(value.as_bytes().into()).or_default().push(rule);
            known.longest = known.longest.max(value.len());
        }
    }

    fn add_networks(&mut self, networks: &[IpNet], rule: usize) {
        for network in networks {
            self.by_network.entry(network.trunc()).or_default().push(rule);
            self.prefix_lengths.insert(network.prefix_len());
        }
    }

    /// Adds every rule that may match, some perhaps twice. The list is incomplete if the request's meter runs out.
    pub fn propose<'a>(&'a self, request: &mut Request<'a>, candidates: &mut Candidates) {
        let mut add_rules = |rules: &[usize], meter: &mut WorkMeter| {
            let has_units = meter.consume_units(work::LOOKUP * (1 + rules.len()));
            if has_units {
                candidates.extend_from_slice_copy(rules);
            }
            has_units
        };
        add_rules(&self.unanchored, &mut request.meter);
        for (source, values) in &self.by_value {
            let (readings, meter) = request.readings_with_meter(source);
            if readings.truncated {
                values.rules.values().all(|rules| add_rules(rules, meter));
            }
            for text in readings.iter() {
                let indexed = &text[..text.len().min(values.longest + 1)];
                let boundaries = memchr::memchr_iter(b'/', if *source == Source::Path { indexed } else { &[] });
                for end in boundaries.chain((text.len() <= values.longest).then_some(text.len())) {
                    meter.consume_units(end / 8);
                    add_rules(values.rules.get(&text[..end]).map_or(&[], Vec::as_slice), meter);
                }
            }
            if meter.is_exhausted() {
                return;
            }
        }
        for (source, search, rules) in &self.by_text {
            let (readings, meter) = request.readings_with_meter(source);
            if !meter.consume_units(3 * readings.iter().map(<[u8]>::len).sum::<usize>()) {
                return;
            }
            let found = readings.iter().flat_map(|text| search.find_overlapping_iter(text));
            let found =
                found.map(|it| it.pattern().as_usize()).chain(0..if readings.truncated { rules.len() } else { 0 });
            let mut found: Candidates = found.take_while(|_| meter.consume_units(work::LOOKUP)).collect();
            found.sort_unstable();
            found.dedup();
            found.into_iter().all(|text| add_rules(&rules[text], meter));
        }
        if !self.prefix_lengths.is_empty()
            && let Some(address) = request.client_ip()
        {
            for network in self.prefix_lengths.iter().filter_map(|&length| IpNet::new(address, length).ok()) {
                add_rules(self.by_network.get(&network.trunc()).map_or(&[], Vec::as_slice), &mut request.meter);
            }
        }
    }

    /// Returns the largest sum of `weight` over the rules that are proposed for an ordinary request: one in which each
    /// attribute has one value, and contains one of the indexed substrings.
    pub fn compute_max_weight(&self, weight: impl Fn(usize) -> usize) -> usize {
        let sum_weights = |rules: &[usize]| rules.chunk_by(usize::eq).map(|same| weight(same[0])).sum::<usize>();
        let mut total = sum_weights(&self.unanchored);
        for (source, values) in &self.by_value {
            let weights: HashMap<_, _> =
                values.rules.iter().map(|(value, rules)| (&**value, sum_weights(rules))).collect();
            let with_ancestors = weights.iter().map(|(value, own)| {
                let boundaries = memchr::memchr_iter(b'/', if *source == Source::Path { value } else { &[] });
                own + boundaries.filter_map(|end| weights.get(&value[..end])).sum::<usize>()
            });
            total += with_ancestors.max().unwrap_or_default();
        }
        for (_, _, rules) in &self.by_text {
            total += rules.iter().map(|rules| sum_weights(rules)).max().unwrap_or_default();
        }
        let with_supernets = self.by_network.keys().map(|network| {
            let lengths = self.prefix_lengths.range(..=network.prefix_len());
            let supernets = lengths.filter_map(|&length| IpNet::new(network.addr(), length).ok());
            supernets
                .filter_map(|supernet| self.by_network.get(&supernet.trunc()))
                .map(|rules| sum_weights(rules))
                .sum()
        });
        total + with_supernets.max().unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::select;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::matcher::{self, Regexes};

    fn condition() -> impl Strategy<Value = Condition> {
        let source = select(vec![Source::Path, Source::Header("h".into())]);
        let pieces =
            prop::collection::vec(select(vec!["/", "a", "b", "ab", ".*", "(a|b)", "(/b)", "a?", "(?i:A)"]), 0..5);
        let test = prop_oneof![
            "(/[ab]{1,2}){0,2}".prop_map(TextTest::Prefix),
            "(/[ab]{1,2}){0,2}".prop_map(|text| TextTest::OneOf(vec![text])),
            pieces.prop_map(|pieces| TextTest::Regex(pieces.concat())),
        ];
        let network =
            (0..4_u8, 28..=32_u8).prop_map(|(last, length)| format!("10.0.0.{last}/{length}").parse().unwrap());
        prop_oneof![
            4 => (source, test).prop_map(|(source, test)| Condition::Text(source, test)),
            1 => network.prop_map(|network| Condition::ClientIn(vec![network])),
        ]
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 300, ..ProptestConfig::default() })]

        #[test]
        fn every_rule_that_matches_is_proposed(
            matches in prop::collection::vec(prop::collection::vec(prop::collection::vec(condition(), 1..3), 0..3), 1..8),
            requests in prop::collection::vec(("/[ab/]{0,5}", "[ab/]{0,5}", "10\\.0\\.0\\.[0-5]"), 20),
        ) {
            let rules: Vec<_> = matches.into_iter().map(|matches| Rule { matches, ..Rule::default() }).collect();
            let mut regexes = Regexes::default();
            rules.iter().try_for_each(|rule| regexes.add(rule, None)).unwrap();
            let index = RuleIndex::new(&rules.iter().enumerate().collect::<Vec<_>>(), &regexes);
            for (path, header, address) in &requests {
                let entries = [("path", path), ("h:h", header), ("remote_address", address)];
                let entries = entries.map(|(key, value)| (key.as_bytes(), value.as_bytes()));
                let (mut request, mut candidates) = (Request::new(&entries), Candidates::new());
                index.propose(&mut request, &mut candidates);
                for (number, rule) in rules.iter().enumerate() {
                    prop_assert!(candidates.contains(&number) || !matcher::applies(rule, &mut request, &regexes));
                }
            }
        }
    }
}
