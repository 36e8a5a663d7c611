//! Regexes whose search time and cache memory are bounded.
//!
//! A general regex engine falls back to an NFA simulation, which takes seconds for a large pattern on a large header.
//! This one steps a lazy DFA and charges each new state to the check's work meter.

use std::cell::RefCell;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use foldhash::HashMap;
use regex_automata::hybrid::LazyStateID;
use regex_automata::hybrid::dfa::{Cache, DFA};
use regex_automata::nfa::thompson::pikevm::PikeVM;
use regex_automata::nfa::thompson::{self, NFA, WhichCaptures};
use regex_automata::util::start;
use regex_automata::{Anchored, Input};
use regex_syntax::ParserBuilder;
use regex_syntax::hir::literal::Extractor;
use regex_syntax::hir::{Hir, HirKind, Look};

use crate::work::{self, WorkMeter};

const MAX_COMPILED_BYTES: usize = 256 << 10;
/// The DFA states of one pattern on one thread.
const MAX_CACHE_BYTES: usize = 64 << 10;
const DEFAULT_THREAD_CACHE_BYTES: usize = 64 << 20;
/// The meter is charged before each chunk of this many bytes, so a search that ends early pays for little more.
const CHUNK_BYTES: usize = 64;
const UNITS_PER_BYTE: usize = 2;
/// Computing a DFA state takes time in proportion to the number of NFA states in it, and so to its size.
const UNITS_PER_STATE_BYTE: usize = 4;
const UNITS_PER_NFA_STEP: usize = 8;

#[derive(Debug, thiserror::Error)]
pub enum PatternError {
    /// The parser draws the pattern over several lines, and gives the cause on the last.
    #[error("{}", .0.to_string().lines().last().unwrap_or_default().trim_start_matches("error: "))]
    Syntax(#[from] Box<regex_syntax::Error>),
    #[error("it would take over {} KiB compiled", MAX_COMPILED_BYTES >> 10)]
    TooLarge,
}

/// A compiled regex that must match the whole text.
pub struct Pattern {
    /// Unique in this process. It selects the pattern's cache on each thread.
    id: u64,
    dfa: DFA,
    /// Every match starts with one of these path prefixes.
    pub(crate) path_prefixes: Option<Vec<String>>,
    /// Every match contains all of these, longest first.
    pub(crate) literals: Vec<Vec<u8>>,
}

struct PatternCache {
    states: Cache,
    /// The most that `states` has used. Its vectors double their capacity, and keep it when it is cleared.
    peak_bytes: usize,
    /// A transition to an existing state costs as much as one that creates it.
    largest_state_bytes: usize,
}

struct ThreadCaches {
    by_pattern: HashMap<u64, Box<PatternCache>>,
    used_bytes: usize,
    max_bytes: usize,
}

thread_local! {
    static CACHES: RefCell<ThreadCaches> = RefCell::new(ThreadCaches {
        by_pattern: HashMap::default(),
        used_bytes: 0,
        max_bytes: DEFAULT_THREAD_CACHE_BYTES,
    });
}

/// Limits the memory of all patterns' caches on the calling thread. The largest are dropped when they exceed `max_bytes`.
pub fn set_thread_cache_limit(max_bytes: usize) {
    CACHES.with_borrow_mut(|caches| caches.max_bytes = max_bytes);
}

impl ThreadCaches {
    /// Drops the caches of at least average size until half of the limit is free, so that ordinary patterns stay warm.
    #[cold]
    fn evict_largest(&mut self) {
        while self.used_bytes > self.max_bytes / 2 {
            let average_bytes = self.used_bytes / self.by_pattern.len();
            self.by_pattern.retain(|_, cache| cache.peak_bytes < average_bytes);
            self.used_bytes = self.by_pattern.values().map(|cache| cache.peak_bytes).sum();
        }
    }
}

impl PatternCache {
    /// Runs `step`, which may compute a state, and returns its result and its work units.
    fn measure_step<T>(&mut self, step: impl FnOnce(&mut Cache) -> T) -> (T, usize) {
        let bytes_before = self.states.memory_usage();
        let result = step(&mut self.states);
        let bytes = self.states.memory_usage();
        self.peak_bytes = self.peak_bytes.max(size_of::<Self>() + 2 * bytes);
        self.largest_state_bytes = self.largest_state_bytes.max(bytes.saturating_sub(bytes_before));
        (result, work::RULE + UNITS_PER_STATE_BYTE * self.largest_state_bytes)
    }
}

impl Pattern {
    /// The pattern works on bytes and `.` matches any byte, so neither a newline nor invalid UTF-8 escapes `.*`.
    pub fn compile(text: &str) -> Result<Self, PatternError> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let mut parser = ParserBuilder::new().unicode(false).utf8(false).dot_matches_new_line(true).build();
        let tree = parser.parse(text).map_err(Box::new)?;
        let path_prefixes = extract_path_prefixes(&tree);
        let mut literals = extract_literals(&tree);
        literals.sort_by_key(|literal| std::cmp::Reverse(literal.len()));

        let anchored = Hir::concat(vec![Hir::look(Look::Start), tree, Hir::look(Look::End)]);
        let nfa_config =
            NFA::config().utf8(false).which_captures(WhichCaptures::Implicit).nfa_size_limit(Some(MAX_COMPILED_BYTES));
        let nfa = thompson::Compiler::new().configure(nfa_config).build_from_hir(&anchored);
        let nfa = nfa.map_err(|_| PatternError::TooLarge)?;
        let dfa_config =
            DFA::config().cache_capacity(MAX_CACHE_BYTES).skip_cache_capacity_check(true).unicode_word_boundary(true);
        let dfa = DFA::builder().configure(dfa_config).build_from_nfa(nfa).map_err(|_| PatternError::TooLarge)?;
        Ok(Self { id: NEXT_ID.fetch_add(1, Relaxed), dfa, path_prefixes, literals })
    }

    /// The memory of the compiled pattern, without caches.
    pub fn memory_bytes(&self) -> usize {
        size_of::<Self>() + self.dfa.get_nfa().memory_usage()
    }

    /// Returns false if `meter` runs out before the search ends.
    pub(crate) fn is_match(&self, text: &[u8], meter: &mut WorkMeter) -> bool {
        let result = CACHES.with_borrow_mut(|caches| {
            if caches.used_bytes > caches.max_bytes {
                caches.evict_largest();
            }
            let cache = caches.by_pattern.entry(self.id).or_insert_with(|| {
                let mut cache = PatternCache { states: self.dfa.create_cache(), peak_bytes: 0, largest_state_bytes: 0 };
                let (_, units) = cache.measure_step(|states| self.get_start_state(states));
                meter.consume_units(units + cache.states.memory_usage() / 4);
                caches.used_bytes += cache.peak_bytes;
                cache.into()
            });
            let bytes_before = cache.peak_bytes;
            let result = self.search_dfa(cache, text, meter);
            caches.used_bytes += cache.peak_bytes - bytes_before;
            result
        });
        result.unwrap_or_else(|| self.search_nfa(text, meter))
    }

    fn get_start_state(&self, states: &mut Cache) -> Option<LazyStateID> {
        self.dfa.start_state(states, &start::Config::new().anchored(Anchored::Yes)).ok()
    }

    /// Returns `None` if the DFA cannot decide, which happens for a Unicode word boundary in non-ASCII text.
    fn search_dfa(&self, cache: &mut PatternCache, text: &[u8], meter: &mut WorkMeter) -> Option<bool> {
        let mut state = self.get_start_state(&mut cache.states)?;
        for chunk in text.chunks(CHUNK_BYTES) {
            if !meter.consume_units(work::LOOKUP + UNITS_PER_BYTE * chunk.len()) {
                return Some(false);
            }
            for &byte in chunk {
                let cached = (!state.is_tagged()).then(|| self.dfa.next_state_untagged(&cache.states, state, byte));
                if let Some(next) = cached.filter(|next| !next.is_unknown()) {
                    state = next;
                } else {
                    let (next, units) = cache.measure_step(|states| self.dfa.next_state(states, state, byte));
                    state = next.ok()?;
                    if !meter.consume_units(units) {
                        return Some(false);
                    }
                }
                if state.is_dead() {
                    return Some(false);
                }
                if state.is_quit() {
                    return None;
                }
            }
        }
        Some(self.dfa.next_eoi_state(&mut cache.states, state).ok()?.is_match())
    }

    #[cold]
    fn search_nfa(&self, text: &[u8], meter: &mut WorkMeter) -> bool {
        let nfa = self.dfa.get_nfa();
        meter.consume_units(UNITS_PER_NFA_STEP * nfa.states().len() * text.len())
            && PikeVM::new_from_nfa(nfa.clone())
                .is_ok_and(|vm| vm.is_match(&mut vm.create_cache(), Input::new(text).anchored(Anchored::Yes)))
    }
}

fn extract_literals(tree: &Hir) -> Vec<Vec<u8>> {
    match tree.kind() {
        HirKind::Literal(text) => vec![text.0.to_vec()],
        HirKind::Capture(group) => extract_literals(&group.sub),
        HirKind::Concat(parts) => parts.iter().flat_map(extract_literals).collect(),
        _ => Vec::new(),
    }
}

/// Each prefix ends before its last `/`, so it consists of complete segments.
fn extract_path_prefixes(tree: &Hir) -> Option<Vec<String>> {
    let truncate_to_segment = |start: &[u8]| String::from_utf8(start[..memchr::memrchr(b'/', start)?].into()).ok();
    let starts = Extractor::new().limit_total(16).extract(tree);
    starts.literals()?.iter().map(|start| truncate_to_segment(start.as_bytes())).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::select;
    use proptest::test_runner::RngSeed;
    use regex_automata::meta::Regex;
    use regex_automata::util::syntax;

    use super::*;
    use crate::work::WorkLimit;

    /// A de Bruijn-like text, in which almost every position is a new state for `.*a.{N}`.
    fn build_aperiodic_text(length: usize) -> Vec<u8> {
        (0..length).map(|index| b"ab"[(index * index * 31 + index).count_ones() as usize % 2]).collect()
    }

    #[test]
    fn search_with_a_new_state_for_each_byte_stops_at_the_work_limit() {
        let pattern = Pattern::compile(".*a.{900}").unwrap();
        let mut meter = WorkMeter::new(WorkLimit::MAX);
        assert!(!pattern.is_match(&build_aperiodic_text(60_000), &mut meter));
        assert!(meter.is_exhausted());
    }

    #[test]
    fn ordinary_pattern_searches_the_largest_header_within_the_base_limit() {
        let text = [vec![b'x'; 60_000], b"Googlebot/2".into()].concat();
        let mut meter = WorkMeter::new(WorkLimit::base(text.len()));
        assert!(Pattern::compile("(?i).*(bot|spider)/[0-9]+").unwrap().is_match(&text, &mut meter));
    }

    #[test]
    fn caches_of_many_patterns_stay_within_the_thread_limit() {
        set_thread_cache_limit(1 << 20);
        let text = build_aperiodic_text(2000);
        for _ in 0..100 {
            Pattern::compile(".*a.{12}").unwrap().is_match(&text, &mut WorkMeter::new(WorkLimit::MAX));
            let used = CACHES.with_borrow(|caches| {
                caches.by_pattern.values().map(|cache| cache.states.memory_usage()).sum::<usize>()
            });
            assert!(used <= 1 << 20);
        }
    }

    #[test]
    fn expensive_patterns_do_not_evict_the_cache_of_an_ordinary_one() {
        set_thread_cache_limit(1 << 20);
        let ordinary = Pattern::compile("/orders/[0-9]+").unwrap();
        assert!(ordinary.is_match(b"/orders/1", &mut WorkMeter::new(WorkLimit::MAX)));
        let text = build_aperiodic_text(2000);
        for _ in 0..100 {
            Pattern::compile(".*a.{12}").unwrap().is_match(&text, &mut WorkMeter::new(WorkLimit::MAX));
        }
        assert!(CACHES.with_borrow(|caches| caches.by_pattern.contains_key(&ordinary.id)));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 500, ..ProptestConfig::default() })]

        #[test]
        fn result_equals_that_of_the_general_regex_engine(
            pieces in prop::collection::vec(
                select(vec!["a", "b?", ".*", ".*?", "(a|ab)", "(|b)", "(?i:A)", r"(?u:\b)", r"\b", "(?u:é)", "$", "^"]),
                0..5,
            ),
            texts in prop::collection::vec("[abé \n]{0,4}", 20),
        ) {
            let source = pieces.concat();
            let syntax = syntax::Config::new().unicode(false).utf8(false).dot_matches_new_line(true);
            let mut builder = Regex::builder();
            builder.syntax(syntax).configure(Regex::config().utf8_empty(false));
            let expected = builder.build(&format!("^(?:{source})$")).unwrap();
            let pattern = Pattern::compile(&source).unwrap();
            for text in texts {
                let is_match = pattern.is_match(text.as_bytes(), &mut WorkMeter::new(WorkLimit::MAX));
                prop_assert_eq!(is_match, expected.is_match(&text), "{:?}", text);
            }
        }
    }
}
