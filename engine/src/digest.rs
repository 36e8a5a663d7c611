//! Names for counters that reveal nothing of the keys behind them.

use std::hash::Hasher;

use serde::{Deserialize, Serialize};
use siphasher::sip128::{Hasher128, SipHasher13};

/// The key of the digest. Without it, nobody can confirm a guessed API key or aim two keys at one counter.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Secret(pub [u8; 16]);

/// A keyed 128-bit digest of a list of byte strings.
#[derive(Clone, Copy)]
pub(crate) struct Digest(SipHasher13);

impl Digest {
    pub fn new(secret: &Secret) -> Self {
        Self(SipHasher13::new_with_key(&secret.0))
    }

    /// Lengths go in too, so that `ab`, `c` differs from `a`, `bc`.
    pub fn and(mut self, part: impl AsRef<[u8]>) -> Self {
        let part = part.as_ref();
        self.0.write_u64(part.len() as u64);
        self.0.write(part);
        self
    }

    pub fn finish(self) -> u128 {
        self.0.finish128().as_u128()
    }
}

/// Names one limit's counter for one key. Its bits are uniform, so a store may use any of them as a hash.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct CounterId(pub u128);

impl CounterId {
    const FAMILY_BYTE: usize = 2;

    /// The same for all of one policy's counters for one key. A sharded store keeps them together.
    pub fn family(self) -> u8 {
        self.0.to_be_bytes()[Self::FAMILY_BYTE]
    }
}

/// A limit's id, with the family that its policy's digest gives. A counter's id is this, xor the digest of its key.
pub(crate) fn limit_id(limit: Digest, policy: Digest) -> u128 {
    let mut id = limit.finish().to_be_bytes();
    id[CounterId::FAMILY_BYTE] = CounterId(policy.finish()).family();
    u128::from_be_bytes(id)
}
