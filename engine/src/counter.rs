//! What a store keeps for one limit and one key.
//!
//! Every algorithm's state is a list of entries, each of which stops counting at a known time. A store can therefore
//! drop a counter without knowing its limit, and only when doing so changes no decision.

use std::collections::VecDeque;
use std::num::NonZeroU64;

use crate::time::Micros;

/// An amount that counts until a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry {
    /// Never zero, which leaves `Counter` room for its variant within 16 bytes.
    until: NonZeroU64,
    pub amount: u32,
    /// Its meaning is the algorithm's own.
    pub tag: u32,
}

impl Entry {
    const NOTHING: Self = Self { until: NonZeroU64::MIN, amount: 0, tag: 0 };

    pub fn new(until: Micros, amount: u32, tag: u32) -> Self {
        Self { until: NonZeroU64::new(until.0).unwrap_or(NonZeroU64::MIN), amount, tag }
    }

    pub fn until(self) -> Micros {
        Micros(self.until.get())
    }

    fn precedes(self, other: Self) -> bool {
        (self.until, self.tag) <= (other.until, other.tag)
    }
}

/// Entries in order of expiry and then of tag, none with a zero amount. Most counters have one, and need no allocation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Counter(Entries);

#[derive(Clone, Debug, PartialEq, Eq)]
enum Entries {
    AtMostOne(Entry),
    Many(Box<Many>),
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Many {
    list: VecDeque<Entry>,
    total: u64,
}

const _: () = assert!(size_of::<Counter>() == 16, "the goal of 100 bytes a key rests on this");

impl Default for Counter {
    fn default() -> Self {
        Self(Entries::AtMostOne(Entry::NOTHING))
    }
}

impl FromIterator<Entry> for Counter {
    fn from_iter<I: IntoIterator<Item = Entry>>(entries: I) -> Self {
        let mut counter = Self::default();
        entries.into_iter().for_each(|entry| counter.insert(entry));
        counter
    }
}

impl Counter {
    pub fn len(&self) -> usize {
        match &self.0 {
            Entries::AtMostOne(entry) => usize::from(entry.amount > 0),
            Entries::Many(many) => many.list.len(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// From this time on, the counter decides as a fresh one does.
    pub fn expires(&self) -> Micros {
        self.last().map_or(Micros::ZERO, Entry::until)
    }

    /// Memory held outside the counter's own 16 bytes.
    pub fn heap_bytes(&self) -> usize {
        match &self.0 {
            Entries::AtMostOne(_) => 0,
            Entries::Many(many) => size_of::<Many>() + many.list.capacity() * size_of::<Entry>(),
        }
    }

    /// The sum of the entries' amounts.
    pub fn total(&self) -> u64 {
        match &self.0 {
            Entries::AtMostOne(entry) => entry.amount.into(),
            Entries::Many(many) => many.total,
        }
    }

    pub(crate) fn get(&self, index: usize) -> Option<Entry> {
        match &self.0 {
            Entries::AtMostOne(entry) => (index < self.len()).then_some(*entry),
            Entries::Many(many) => many.list.get(index).copied(),
        }
    }

    pub(crate) fn last(&self) -> Option<Entry> {
        self.get(self.len().checked_sub(1)?)
    }

    pub(crate) fn insert(&mut self, entry: Entry) {
        match &mut self.0 {
            _ if entry.amount == 0 => {}
            Entries::AtMostOne(only) if only.amount == 0 => *only = entry,
            Entries::AtMostOne(only) => {
                let list = if only.precedes(entry) { [*only, entry] } else { [entry, *only] };
                let total = u64::from(only.amount) + u64::from(entry.amount);
                self.0 = Entries::Many(Box::new(Many { list: list.into(), total }));
            }
            Entries::Many(many) => {
                let index = many.list.partition_point(|other| other.precedes(entry));
                many.list.insert(index, entry);
                many.total += u64::from(entry.amount);
            }
        }
    }

    pub(crate) fn remove(&mut self, index: usize) -> Option<Entry> {
        let removed = self.get(index)?;
        match &mut self.0 {
            Entries::AtMostOne(only) => *only = Entry::NOTHING,
            Entries::Many(many) if many.list.len() == 2 => self.0 = Entries::AtMostOne(many.list[1 - index]),
            Entries::Many(many) => {
                many.list.remove(index);
                many.total -= u64::from(removed.amount);
            }
        }
        Some(removed)
    }

    pub(crate) fn remove_last(&mut self) -> Option<Entry> {
        self.remove(self.len().checked_sub(1)?)
    }

    /// Merges the two entries that expire closest together into the later one, and frees the unused capacity.
    ///
    /// It is for windows only. The total is unchanged and nothing expires earlier, so the limit still holds.
    pub fn merge_closest_entries(&mut self) {
        let get_gap = |index: usize| Some(self.get(index + 1)?.until() - self.get(index)?.until());
        let Some(index) = (0..self.len().saturating_sub(1)).min_by_key(|&index| get_gap(index)) else { return };
        if let (Some(earlier), Some(later)) = (self.remove(index), self.remove(index)) {
            self.insert(Entry::new(later.until(), later.amount.saturating_add(earlier.amount), later.tag));
        }
        if let Entries::Many(many) = &mut self.0 {
            many.list.shrink_to_fit();
        }
    }

    /// Drops the entries whose time has come.
    pub fn expire(&mut self, now: Micros) {
        while self.get(0).is_some_and(|entry| entry.until() <= now) {
            self.remove(0);
        }
    }

    /// Removes the entries with this expiry and tag. Doing so again changes nothing.
    pub fn release(&mut self, until: Micros, tag: u32) {
        let mut index = match &self.0 {
            Entries::AtMostOne(_) => 0,
            Entries::Many(many) => many.list.partition_point(|entry| entry.until() < until),
        };
        while let Some(entry) = self.get(index).filter(|entry| entry.until() == until) {
            if entry.tag == tag {
                self.remove(index);
            } else {
                index += 1;
            }
        }
    }
}
