//! Matches hand-written descriptors as envoyproxy/ratelimit does.
//!
//! Each entry picks one branch: its exact value, else the first glob that fits, else the bare key. There is no
//! backtracking, and only the rules at the node of the last entry apply.

use std::collections::BTreeSet;

use foldhash::HashMap;

use crate::request::Pair;
use crate::snapshot::DescriptorEntry;
use crate::work::{self, WorkMeter};

#[derive(Default)]
pub(crate) struct DescriptorTree {
    rules: Vec<usize>,
    keys: HashMap<Box<[u8]>, Branches>,
}

#[derive(Default)]
struct Branches {
    exact: HashMap<Box<[u8]>, DescriptorTree>,
    globs: Globs,
    any: Option<DescriptorTree>,
}

impl DescriptorTree {
    pub fn insert(&mut self, descriptor: &[DescriptorEntry], rule: usize) {
        let node = descriptor.iter().fold(self, |node, entry| {
            let branches = node.keys.entry(entry.key.as_bytes().into()).or_default();
            match &entry.value {
                None => branches.any.get_or_insert_default(),
                Some(value) if value.contains('*') => branches.globs.node(value),
                Some(value) => branches.exact.entry(value.as_bytes().into()).or_default(),
            }
        });
        node.rules.push(rule);
    }

    /// The result is meaningless if `meter` is exhausted afterwards.
    pub fn find(&self, entries: &[Pair], meter: &mut WorkMeter) -> &[usize] {
        let node = entries.iter().try_fold(self, |node, &(key, value)| {
            let branches = node.keys.get(key)?;
            branches.exact.get(value).or_else(|| branches.globs.find(value, meter)).or(branches.any.as_ref())
        });
        node.map_or(&[], |node| &node.rules)
    }
}

/// Globs in the order written, indexed by the text before their first `*`, and then by that after their last.
#[derive(Default)]
struct Globs {
    /// Each with what lies between its first `*` and its last.
    nodes: Vec<(String, DescriptorTree)>,
    by_pattern: HashMap<String, usize>,
    by_ends: Ends<Ends<Vec<usize>>>,
}

#[derive(Default)]
struct Ends<T> {
    by_text: HashMap<Box<[u8]>, T>,
    lengths: BTreeSet<usize>,
}

impl<T: Default> Ends<T> {
    fn entry(&mut self, text: &str) -> &mut T {
        self.lengths.insert(text.len());
        self.by_text.entry(text.as_bytes().into()).or_default()
    }

    /// `cut` gives an end of that length, and the rest.
    fn fitting<'a>(&self, cut: impl Fn(usize) -> Option<(&'a [u8], &'a [u8])>) -> impl Iterator<Item = (&T, &'a [u8])> {
        let cuts = self.lengths.iter().map_while(move |&length| cut(length));
        cuts.filter_map(|(end, rest)| Some((self.by_text.get(end)?, rest)))
    }
}

impl Globs {
    fn node(&mut self, pattern: &str) -> &mut DescriptorTree {
        let index = *self.by_pattern.entry(pattern.into()).or_insert_with(|| {
            let (head, rest) = pattern.split_once('*').unwrap_or((pattern, ""));
            let (middle, tail) = rest.rsplit_once('*').unwrap_or(("", rest));
            self.by_ends.entry(head).entry(tail).push(self.nodes.len());
            self.nodes.push((middle.into(), DescriptorTree::default()));
            self.nodes.len() - 1
        });
        &mut self.nodes[index].1
    }

    fn find(&self, value: &[u8], meter: &mut WorkMeter) -> Option<&DescriptorTree> {
        let estimate_lookups = |lengths: &BTreeSet<usize>| {
            lengths.len().min(value.len() + 1) * (work::LOOKUP + value.len().min(1024) / 16)
        };
        if !meter.consume_units(estimate_lookups(&self.by_ends.lengths)) {
            return None;
        }
        let mut first_match = None;
        for (tails, rest) in self.by_ends.fitting(|length| value.split_at_checked(length)) {
            if !meter.consume_units(estimate_lookups(&tails.lengths)) {
                return None;
            }
            let split_tail = |length| rest.len().checked_sub(length).map(|at| (&rest[at..], &rest[..at]));
            for (indices, between) in tails.fitting(split_tail) {
                let mut affordable = indices.iter().take_while(|_| meter.consume_units(work::LOOKUP + between.len()));
                let found = affordable.find(|&&index| holds(between, &self.nodes[index].0));
                first_match = first_match.into_iter().chain(found.copied()).min();
            }
        }
        first_match.map(|index| &self.nodes[index].1)
    }
}

/// Whether `text` fits the glob `*middle*`.
fn holds(text: &[u8], middle: &str) -> bool {
    let after = |rest: &'_ [u8], part: &str| memchr::memmem::find(rest, part.as_bytes()).map(|at| at + part.len());
    middle.split_terminator('*').try_fold(text, |rest, part| Some(&rest[after(rest, part)?..])).is_some()
}
