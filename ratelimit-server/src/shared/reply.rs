//! Reads what the script returns.
//!
//! That is MessagePack: the store's time and, unless the call came too late, three lists. They are the positions in the
//! work that took nothing, a summary for each use of a counter of slots, and each key's value before the batch.
//!
//! A value is little-endian doubles. The first three are the newest entry's end and amount, and then a bucket's
//! rounding or the sum of a window's older entries. The end and amount of each older entry follow, oldest first.

use rmp::Marker;
use rmp::decode::{read_array_len, read_int, read_str_len};
use weir_engine::counter::{Counter, Entry};
use weir_engine::limit::Limit;
use weir_engine::time::Micros;

pub(super) struct Reply<'a> {
    pub unspent: Vec<u64>,
    pub slots: Vec<Counter>,
    pub values: Vec<Option<&'a [u8]>>,
}

/// The store's time, and the rest of the reply.
pub(super) fn time(mut bytes: &[u8]) -> Option<(Micros, &[u8])> {
    Some((Micros(read_int(&mut bytes).ok()?), bytes))
}

impl<'a> Reply<'a> {
    pub fn read(mut bytes: &'a [u8]) -> Option<Self> {
        let unspent = numbers(&mut bytes)?;
        let slots = list(&mut bytes, |bytes| slots(&numbers(bytes)?))?;
        let values = list(&mut bytes, |bytes| {
            if let Some(rest) = bytes.strip_prefix(&[Marker::False.to_u8()]) {
                *bytes = rest;
                Some(None)
            } else {
                let length = read_str_len(bytes).ok()? as usize;
                bytes.split_off(..length).map(Some)
            }
        })?;
        Some(Self { unspent, slots, values })
    }
}

fn list<'a, T>(bytes: &mut &'a [u8], mut item: impl FnMut(&mut &'a [u8]) -> Option<T>) -> Option<Vec<T>> {
    (0..read_array_len(bytes).ok()?).map(|_| item(bytes)).collect()
}

fn numbers(bytes: &mut &[u8]) -> Option<Vec<u64>> {
    list(bytes, |bytes| read_int(bytes).ok())
}

/// A summary is the number of slots, when the last ends, and the ends of a run of them with the rank of its first. The
/// run is of those whose end would make room. The counter that this gives decides as the whole set would.
fn slots(summary: &[u64]) -> Option<Counter> {
    let (&[total, last, first], run) = summary.split_first_chunk()?;
    let amounts = [first + 1].into_iter().chain(std::iter::repeat(1));
    let others = total.checked_sub(if run.is_empty() { 0 } else { first + run.len() as u64 })?;
    let entries = run.iter().copied().zip(amounts).chain([(last, others)]);
    entries.map(|(until, amount)| Some(Entry::new(Micros(until), amount.try_into().ok()?, 0))).collect()
}

#[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "the script stores whole numbers in range")]
pub(super) fn counter(value: &[u8], limit: Limit) -> Option<Counter> {
    let (&[until, amount, third], older) = value.as_chunks().0.split_first_chunk()?;
    let entry = |[until, amount]: [[u8; 8]; 2], tag| {
        Entry::new(Micros(f64::from_le_bytes(until) as u64), f64::from_le_bytes(amount) as u32, tag)
    };
    let is_bucket = matches!(limit, Limit::TokenBucket { .. } | Limit::LeakyBucket { .. });
    let newest = entry([until, amount], if is_bucket { f64::from_le_bytes(third) as u32 } else { 0 });
    Some(older.as_chunks().0.iter().map(|&pair| entry(pair, 0)).chain([newest]).collect())
}
