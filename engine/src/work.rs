//! The bound on the work of one check. One unit is about one nanosecond of CPU time.
//!
//! Matching consumes units before each step whose cost depends on the request or on the policies. A check that runs
//! out of units is denied, because a partial result could omit a limit.

/// One limit of one key: the counter update in memory or in Redis, and its share of the response.
pub(crate) const CHARGE: usize = 1000;
/// The evaluation of one rule, without its conditions.
pub(crate) const RULE: usize = 100;
/// One condition, index lookup or index result, without the bytes that it reads.
pub(crate) const LOOKUP: usize = 25;

const BASE_UNITS: usize = 40_000;
const EXTENDED_UNITS: usize = 2_000_000;
/// A proxy spends about this much on each byte of a request header.
const UNITS_PER_BYTE: usize = 10;
/// Twice Envoy's default limit on request headers. Bytes beyond it add no units.
const MAX_CREDITED_BYTES: usize = 128 << 10;

/// The number of units that a check may consume.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WorkLimit(usize);

impl WorkLimit {
    /// The largest limit of any check.
    pub const MAX: Self = Self::extended(MAX_CREDITED_BYTES);

    /// About what the proxy spent on a request with `attribute_bytes`. Every check gets this much.
    pub const fn base(attribute_bytes: usize) -> Self {
        Self(BASE_UNITS + Self::credit_bytes(attribute_bytes))
    }

    /// Several times the work of the largest rule set that admission accepts.
    pub const fn extended(attribute_bytes: usize) -> Self {
        Self(EXTENDED_UNITS + Self::credit_bytes(attribute_bytes))
    }

    const fn credit_bytes(attribute_bytes: usize) -> usize {
        UNITS_PER_BYTE * if attribute_bytes < MAX_CREDITED_BYTES { attribute_bytes } else { MAX_CREDITED_BYTES }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct WorkMeter {
    used: usize,
    limit: usize,
}

impl WorkMeter {
    pub fn new(limit: WorkLimit) -> Self {
        Self { used: 0, limit: limit.0 }
    }

    /// Returns false if the work must not be done. Once it has returned false, it always does.
    pub fn consume_units(&mut self, units: usize) -> bool {
        self.used = self.used.saturating_add(units);
        !self.is_exhausted()
    }

    pub fn is_exhausted(self) -> bool {
        self.used > self.limit
    }

    pub fn used_units(self) -> usize {
        self.used.min(self.limit)
    }
}
