//! The division of the process's memory limit between the structures that traffic can grow.

use crate::memory::KEY_BYTES;

/// A check that waits in a leaky bucket, with its task and its HTTP/2 stream.
const DELAYED_CHECK_BYTES: usize = 2048;
const MAX_DELAYED_CHECKS: usize = 40_000;
const MAX_RESPONSE_CACHE_BYTES: usize = 64 << 20;
const MAX_REGEX_CACHE_BYTES: usize = 256 << 20;

/// These take at most 70% of the limit. The rest is for policies, which the operator's budget bounds, and for the
/// structures of fixed size.
#[derive(Clone, Copy, Debug)]
pub struct MemoryBudget {
    pub(crate) limit_bytes: usize,
    pub(crate) counter_bytes: usize,
    pub(crate) connection_bytes: usize,
    pub(crate) delayed_checks: usize,
    pub(crate) response_cache_bytes: usize,
    pub(crate) regex_cache_bytes: usize,
}

impl MemoryBudget {
    pub fn new(limit_bytes: usize, max_keys: usize) -> Self {
        Self {
            limit_bytes,
            counter_bytes: max_keys.saturating_mul(KEY_BYTES).min(limit_bytes / 3),
            connection_bytes: limit_bytes / 5,
            delayed_checks: MAX_DELAYED_CHECKS.min(limit_bytes / 16 / DELAYED_CHECK_BYTES),
            response_cache_bytes: MAX_RESPONSE_CACHE_BYTES.min(limit_bytes / 20),
            regex_cache_bytes: MAX_REGEX_CACHE_BYTES.min(limit_bytes / 20),
        }
    }
}
