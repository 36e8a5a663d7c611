//! The busiest and the most refused of any number of keys, in bounded memory.

use std::cmp::Reverse;
use std::hash::Hash;

use foldhash::HashMap;

/// So many of the busiest outlast a cut, and as many of the most refused.
const KEPT: usize = 512;
const MAX_ENTRIES: usize = 4 * KEPT;

#[derive(Clone, Debug)]
pub struct Leader<L> {
    pub label: L,
    pub requests: u64,
    pub refused: u64,
}

/// A count is never too high. It lacks only what its key did while it was not yet among the leaders.
pub struct Leaders<K, L>(HashMap<K, Leader<L>>);

impl<K, L> Default for Leaders<K, L> {
    fn default() -> Self {
        Self(HashMap::default())
    }
}

impl<K: Copy + Ord + Hash, L> Leaders<K, L> {
    pub fn add(&mut self, key: K, requests: u64, is_refused: bool, label: impl FnOnce() -> L) {
        if self.0.len() >= MAX_ENTRIES {
            let bars = [self.bar(|it| it.requests), self.bar(|it| it.refused)];
            self.0.retain(|&key, it| (Reverse(it.requests), key) < bars[0] || (Reverse(it.refused), key) < bars[1]);
        }
        let leader = self.0.entry(key).or_insert_with(|| Leader { label: label(), requests: 0, refused: 0 });
        leader.requests += requests;
        leader.refused += if is_refused { requests } else { 0 };
    }

    /// The rank of the first that does not make a cut. Keys break ties.
    fn bar(&self, count: impl Fn(&Leader<L>) -> u64) -> (Reverse<u64>, K) {
        let mut ranks: Vec<_> = self.0.iter().map(|(&key, it)| (Reverse(count(it)), key)).collect();
        *ranks.select_nth_unstable(KEPT).1
    }

    pub fn iter(&self) -> impl Iterator<Item = (K, &Leader<L>)> {
        self.0.iter().map(|(&key, leader)| (key, leader))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_new_keys_hides_neither_a_busy_key_nor_a_rare_refused_one() {
        let mut leaders = Leaders::default();
        for key in 0..200_000_u32 {
            leaders.add(key, 1, false, || ());
            if key % 200 == 0 {
                leaders.add(u32::MAX, 1, false, || ());
            }
            if key % 50_000 == 0 {
                leaders.add(u32::MAX - 1, 1, true, || ());
            }
            assert!(leaders.0.len() <= MAX_ENTRIES);
        }
        assert_eq!((leaders.0[&u32::MAX].requests, leaders.0[&(u32::MAX - 1)].refused), (1000, 4));
    }
}
