//! Many checks in one call of the script.

use std::num::NonZeroU32;
use std::sync::LazyLock;

use foldhash::{HashMap, HashMapExt};
use redis::{Cmd, Script};
use rmp::encode::{ByteBuf, write_array_len, write_bool, write_sint};
use smallvec::SmallVec;
use weir_engine::counter::Counter;
use weir_engine::digest::CounterId;
use weir_engine::limit::Limit;
use weir_engine::step::{self, Action, Charge, Counters};
use weir_engine::time::Micros;

use super::keys::Keys;
use super::operation::{self, Operation};
use super::part::Part;
use super::reply::{self, Reply};

/// A form of the script. Redis reads its first line before it runs, and refuses it whole if it may not write.
pub(super) struct Source {
    pub text: String,
    pub hash: String,
    pub is_for_full_store: bool,
}

pub(super) static USUAL: LazyLock<Source> = LazyLock::new(|| Source::new(include_str!("step.lua"), false));
pub(super) static WHEN_FULL: LazyLock<Source> = LazyLock::new(|| Source::new(include_str!("step.lua"), true));

impl Source {
    pub fn new(body: &str, is_for_full_store: bool) -> Self {
        let text = format!("#!lua{}\n{body}", if is_for_full_store { " flags=allow-oom" } else { "" });
        Self { hash: Script::new(&text).get_hash().into(), text, is_for_full_store }
    }
}

pub(super) struct BatchKey {
    name_end: usize,
    pub counter: CounterId,
    pub limit: Limit,
    pub policy_id: u64,
}

/// The keys and the work for some parts, in order.
pub(super) struct Batch {
    names: String,
    keys: Vec<BatchKey>,
    operations: Vec<Operation>,
    /// Indices into the keys and the operations, and whether a check ends there.
    work: Vec<(usize, usize, bool)>,
}

impl Batch {
    pub fn new<'a>(keys: &Keys, parts: impl ExactSizeIterator<Item = &'a Part>) -> Self {
        let size = parts.len();
        let (names, work) = (String::with_capacity(size * 40), Vec::with_capacity(size));
        let mut batch = Self { names, keys: Vec::with_capacity(size), operations: Vec::new(), work };
        let (mut key_indices, mut operation_indices) = (HashMap::with_capacity(size), HashMap::new());
        for part in parts {
            let mut runs = part.charges.chunk_by(operation::is_same).peekable();
            while let Some(same) = runs.next() {
                let key = *key_indices.entry((same[0].counter, same[0].limit.takes_slots())).or_insert_with(|| {
                    keys.push_name(&same[0], &mut batch.names);
                    let Charge { counter, limit, policy_id, .. } = same[0];
                    batch.keys.push(BatchKey { name_end: batch.names.len(), counter, limit, policy_id });
                    batch.keys.len() - 1
                });
                let operation = *operation_indices.entry(Operation::new(part, same)).or_insert_with_key(|operation| {
                    batch.operations.push(*operation);
                    batch.operations.len() - 1
                });
                batch.work.push((key, operation, runs.peek().is_none()));
            }
        }
        batch
    }

    /// A batch with no work, which reads `key`.
    pub fn new_probe(key: String) -> Self {
        let limit = Limit::Concurrency { max: NonZeroU32::MIN, lease_timeout: Micros::ZERO };
        let keys = vec![BatchKey { name_end: key.len(), counter: CounterId(0), limit, policy_id: 0 }];
        Self { names: key, keys, operations: Vec::new(), work: Vec::new() }
    }

    /// `verb` and `script` are `EVALSHA` and a hash, or `EVAL` and a text.
    pub fn command(&self, (verb, script): (&str, &str), is_full: bool, not_after: Micros) -> Cmd {
        let mut command = Cmd::with_capacity(self.keys.len() + 4, self.names.len() + 8 * self.work.len() + 256);
        command.arg(verb).arg(script).arg(self.keys.len());
        let mut start = 0;
        for &BatchKey { name_end: end, .. } in &self.keys {
            command.arg(&self.names[std::mem::replace(&mut start, end)..end]);
        }
        command.arg(self.argument(is_full, not_after).as_slice());
        command
    }

    fn argument(&self, is_full: bool, not_after: Micros) -> ByteBuf {
        let length = |items: usize| u32::try_from(items).unwrap_or(u32::MAX);
        let mut bytes = ByteBuf::with_capacity(4 * self.work.len() + 64);
        // Writing to memory cannot fail.
        _ = write_sint(&mut bytes, not_after.min(Micros::HORIZON).0.cast_signed());
        _ = write_bool(&mut bytes, is_full);
        _ = write_array_len(&mut bytes, length(self.operations.len()));
        for numbers in self.operations.iter().map(Operation::numbers) {
            _ = write_array_len(&mut bytes, length(numbers.len()));
            for number in numbers {
                _ = write_sint(&mut bytes, number);
            }
        }
        _ = write_array_len(&mut bytes, length(2 * self.work.len()));
        for &(key, operation, ends_check) in &self.work {
            let [key, operation] = [key, operation].map(|index| i64::from(length(index)) + 1);
            _ = write_sint(&mut bytes, if ends_check { -key } else { key });
            _ = write_sint(&mut bytes, operation);
        }
        bytes
    }

    /// Fills in the outcomes, by running the parts over the counters as the script found them and spending what it
    /// spent. Returns each key with its counter afterwards, or `None` if the reply is not to this batch.
    pub fn replay<'a, Parts: Iterator<Item = &'a mut Part>>(
        &self,
        parts: Parts,
        (now, reply): (Micros, &[u8]),
        is_full: bool,
    ) -> Option<Vec<(&BatchKey, Counter)>> {
        let Reply { unspent, slots, values } = Reply::read(reply).filter(|it| it.values.len() == self.keys.len())?;
        let read = |(value, key): (Option<&[u8]>, &BatchKey)| {
            value.map_or_else(|| Some(Counter::default()), |value| reply::counter(value, key.limit))
        };
        let mut counters: Vec<_> = values.iter().copied().zip(&self.keys).map(read).collect::<Option<_>>()?;
        let (mut work, mut slots) = ((0..).zip(&self.work), slots.into_iter());
        let mut unspent = unspent.into_iter().peekable();
        for part in parts {
            let (mut keys, mut untaken) = (SmallVec::<_, 4>::new(), SmallVec::<_, 4>::new());
            for same in part.charges.chunk_by_mut(operation::is_same) {
                let (position, &(key, operation, _)) = work.next()?;
                let (operation, id) = (&self.operations[operation], same[0].counter);
                if (is_full || operation.is_over_budget) && values[key].is_none() && !operation.needs_no_memory() {
                    for charge in same.iter_mut() {
                        charge.action = Action::Skip;
                    }
                } else if operation.is_summarised() {
                    counters[key] = slots.next()?;
                    // The summary is from after a refund.
                    same[0].units *= u64::from(same[0].action == Action::Take);
                }
                untaken.extend(unspent.next_if_eq(&position).map(|_| id));
                keys.extend((keys.last().is_none_or(|&(last, _)| last != id)).then_some((id, key)));
            }
            part.now = now;
            let (moment, mut own) = (part.moment(), InOrder { counters: &mut counters, keys: &keys, next: 0 });
            step::test(&mut own, &mut part.charges, moment);
            if part.keeps_reserve || !untaken.is_empty() {
                part.tested = keys.iter().map(|&(id, key)| (id, own.counters[key].clone())).collect();
            }
            untaken.sort_unstable();
            step::spend(&mut own, &mut part.charges, moment, |charge| untaken.binary_search(&charge.counter).is_err());
        }
        Some(self.keys.iter().zip(counters).collect())
    }
}

/// One part's counters. Each half of the step asks for every one of them once, in order.
struct InOrder<'a> {
    counters: &'a mut [Counter],
    keys: &'a [(CounterId, usize)],
    next: usize,
}

impl Counters for InOrder<'_> {
    fn update(&mut self, _: CounterId, change: impl FnOnce(&mut Counter)) {
        change(&mut self.counters[self.keys[self.next % self.keys.len()].1]);
        self.next += 1;
    }
}

#[cfg(test)]
mod tests;
