//! Detects checks that the proxy cancelled after the server had sent their response.
//!
//! Envoy cancels a check when its client disconnects or the check times out. It then never reads the response, and so
//! never reports its lease. It always sends `RST_STREAM`, to the replica that issued the lease. h2 ignores that frame
//! once the response is complete, so the frame headers are read here.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use crate::limiter::Receipts;

const PREFACE_BYTES: usize = 24;
const FRAME_HEADER_BYTES: usize = 9;
const RST_STREAM: u8 = 3;
/// A saturated proxy may send the frame seconds after the response.
const RETENTION: Duration = Duration::from_secs(10);
/// A ring buffer may be half empty.
const ENTRY_BYTES: usize = 2 * size_of::<Entry>();
const MIN_ENTRIES: usize = 16;
/// Above the number of checks that one Envoy worker has in flight, and makes in half a second.
const MAX_ENTRIES: usize = 16_384;

/// Follows the frame boundaries in the bytes that a client sends.
pub(super) struct FrameScanner {
    header: [u8; FRAME_HEADER_BYTES],
    header_length: usize,
    /// The bytes of the preface or of the current payload that have not arrived yet.
    remaining_bytes: usize,
}

impl FrameScanner {
    pub fn new() -> Self {
        Self { header: [0; FRAME_HEADER_BYTES], header_length: 0, remaining_bytes: PREFACE_BYTES }
    }

    /// Calls `on_reset` with the stream id of each `RST_STREAM` frame that ends in `bytes`.
    pub fn scan(&mut self, mut bytes: &[u8], mut on_reset: impl FnMut(u32)) {
        while !bytes.is_empty() {
            if self.remaining_bytes > 0 {
                let skipped = self.remaining_bytes.min(bytes.len());
                bytes = &bytes[skipped..];
                self.remaining_bytes -= skipped;
                if let (0, [_, _, _, RST_STREAM, _, stream_id @ ..]) = (self.remaining_bytes, self.header) {
                    on_reset(u32::from_be_bytes(stream_id));
                }
                continue;
            }
            let (part, rest) = bytes.split_at(bytes.len().min(FRAME_HEADER_BYTES - self.header_length));
            self.header[self.header_length..][..part.len()].copy_from_slice(part);
            self.header_length = (self.header_length + part.len()) % FRAME_HEADER_BYTES;
            bytes = rest;
            if self.header_length == 0 {
                let [high, middle, low, ..] = self.header;
                self.remaining_bytes = u32::from_be_bytes([0, high, middle, low]) as usize;
            }
        }
    }
}

struct Entry {
    stream_id: u32,
    sent_at: Instant,
    receipts: Option<Receipts>,
}

/// The receipts in one connection's recent responses, in order of stream id.
///
/// They are stored inline in a ring buffer. Separate allocations that live this long would each cost a cache miss.
#[derive(Default)]
pub(super) struct SentReceipts {
    entries: VecDeque<Entry>,
}

impl SentReceipts {
    pub fn insert(&mut self, stream_id: u32, receipts: Receipts) {
        let entry = Entry { stream_id, sent_at: Instant::now(), receipts: Some(receipts) };
        if self.entries.back().is_none_or(|last| last.stream_id < stream_id) {
            self.entries.push_back(entry);
        } else {
            self.entries.insert(self.entries.partition_point(|other| other.stream_id < stream_id), entry);
        }
    }

    pub fn remove(&mut self, stream_id: u32) -> Option<Receipts> {
        let index = self.entries.binary_search_by_key(&stream_id, |entry| entry.stream_id).ok()?;
        self.entries[index].receipts.take()
    }

    /// Drops the entries that are old, and the oldest of those over the budget that `get_budget` returns for their bytes.
    pub fn prune(&mut self, get_budget: impl Fn(usize) -> usize) {
        if self.entries.is_empty() {
            return;
        }
        let now = Instant::now();
        let max_entries = (get_budget(self.entries.len() * ENTRY_BYTES) / ENTRY_BYTES).clamp(MIN_ENTRIES, MAX_ENTRIES);
        while self.entries.len() > max_entries
            || self.entries.front().is_some_and(|entry| now - entry.sent_at > RETENTION)
        {
            self.entries.pop_front();
        }
        if self.entries.len() < self.entries.capacity() / 4 {
            self.entries.shrink_to_fit();
        }
        if self.entries.is_empty() {
            get_budget(0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn resets_are_found_at_any_read_size_and_not_inside_payloads() {
        let reset = |stream_id: u8| [0, 0, 4, RST_STREAM, 0, 0, 0, 0, stream_id, 0, 0, 0, 8];
        let empty_settings = [0, 0, 0, 4, 0, 0, 0, 0, 0];
        let data_header = [0, 0, 13, 0, 0, 0, 0, 0, 3];
        let bytes = [&[0; PREFACE_BYTES][..], &reset(1), &empty_settings, &data_header, &reset(9), &reset(5)].concat();
        for read_size in 1..=bytes.len() {
            let mut scanner = FrameScanner::new();
            let mut stream_ids = Vec::new();
            for chunk in bytes.chunks(read_size) {
                scanner.scan(chunk, |stream_id| stream_ids.push(stream_id));
            }
            assert_eq!(stream_ids, [1, 5], "{read_size}");
        }
    }
}
