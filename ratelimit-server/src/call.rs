//! Reads a call: its limits on size, its descriptors and its deadline.

use std::str::FromStr;
use std::time::Duration;

use http::HeaderMap;
use smallvec::SmallVec;
use tonic::Status;
use weir_engine::check::{Check, Descriptor};
use weir_engine::rate::Period;
use weir_engine::receipt::Malformed;
use weir_engine::request::Pair;
use weir_engine::time::Micros;
use weir_engine::wire::{CHECK_DOMAIN, entry};

use crate::proto::{RateLimitDescriptor, RateLimitRequest, Unit};

/// Far above what Envoy can send with its default of 60 KiB of request headers.
pub(crate) const MAX_MESSAGE_BYTES: usize = 1 << 20;
const MAX_DESCRIPTORS: usize = 128;
const MAX_ENTRIES: usize = 1024;
/// Generated config sends the attributes of all of a route's targets in one check, which must never be invalid.
const CHECK_SIZE_FACTOR: usize = 8;
/// The part of a deadline that is kept back for the answer to travel in.
pub(crate) const DEADLINE_MARGIN: Micros = Micros::from_millis(10);

/// A request's body is short below 1,000,000 bytes.
const SHORT_BODY_BYTES: u64 = 999_999;

/// What a check says of its request for breakers, fallbacks and bills.
#[derive(Clone, Copy, Default)]
pub(crate) struct Caller {
    pub is_grpc: bool,
    /// Of its body, if it says.
    pub length: Option<u64>,
    /// Its route has no timeout of Weir's.
    pub is_untimed: bool,
    /// Zero if it has none.
    pub deadline: Micros,
}

impl Caller {
    pub fn of<'a>(entries: impl Iterator<Item = Pair<'a>>) -> Self {
        let mut caller = Self::default();
        for (key, value) in entries {
            match str::from_utf8(key) {
                Ok(entry::CONTENT_TYPE) => caller.is_grpc = value.starts_with(b"application/grpc"),
                Ok(entry::CONTENT_LENGTH) => caller.length = number(Some(value)),
                Ok(entry::DEADLINE) => caller.deadline = grpc_timeout(value),
                Ok(entry::UNTIMED) => caller.is_untimed = true,
                _ => {}
            }
        }
        caller
    }

    /// Its body may take any time to arrive, so having no answer is no sign of a hang.
    pub fn is_uploading(self) -> bool {
        self.length > Some(SHORT_BODY_BYTES)
    }
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum BadCall {
    #[error("the domain is empty")]
    NoDomain,
    #[error("the call has {0} descriptors; send from 1 to {MAX_DESCRIPTORS}")]
    Descriptors(usize),
    #[error("descriptors[{0}] has more than {MAX_ENTRIES} entries")]
    Entries(usize),
    #[error("descriptors[{0}].limit has no known unit")]
    Unit(usize),
    #[error(transparent)]
    Lease(#[from] Malformed),
}

impl From<BadCall> for Status {
    fn from(error: BadCall) -> Self {
        Self::invalid_argument(error.to_string())
    }
}

impl Unit {
    pub(crate) const KNOWN: [Self; 7] =
        [Self::Second, Self::Minute, Self::Hour, Self::Day, Self::Week, Self::Month, Self::Year];

    pub(crate) fn period(self) -> Option<Period> {
        match self {
            Self::Unknown => None,
            Self::Second => Period::of(Micros::SECOND),
            Self::Minute => Period::of(Micros::MINUTE),
            Self::Hour => Period::of(Micros::HOUR),
            Self::Day => Period::of(Micros::DAY),
            Self::Week => Period::of(Micros::WEEK),
            Self::Month => Some(Period::MONTH),
            Self::Year => Some(Period::YEAR),
        }
    }
}

impl RateLimitRequest {
    pub(crate) fn validate(&self) -> Result<(), BadCall> {
        if self.domain.is_empty() {
            return Err(BadCall::NoDomain);
        }
        let factor = if self.domain == CHECK_DOMAIN { CHECK_SIZE_FACTOR } else { 1 };
        if !(1..=factor * MAX_DESCRIPTORS).contains(&self.descriptors.len()) {
            return Err(BadCall::Descriptors(self.descriptors.len()));
        }
        let too_long = self.descriptors.iter().position(|descriptor| descriptor.entries.len() > factor * MAX_ENTRIES);
        too_long.map_or(Ok(()), |index| Err(BadCall::Entries(index)))
    }

    /// Adds every descriptor to a check.
    pub(crate) fn add_to(&self, check: &mut Check) -> Result<(), BadCall> {
        if self.domain == CHECK_DOMAIN {
            check.add(Descriptor::of(&self.descriptors.iter().flat_map(pairs).collect::<Pairs>()));
            return Ok(());
        }
        for (index, descriptor) in self.descriptors.iter().enumerate() {
            let entries: Pairs = pairs(descriptor).collect();
            let own_limit = descriptor.limit.map(|limit| Some((limit.requests_per_unit, limit.unit().period()?)));
            check.add(Descriptor {
                entries: &entries,
                hits: descriptor.hits_addend.unwrap_or(self.hits_addend.max(1).into()),
                refund: descriptor.is_negative_hits,
                own_limit: own_limit.map(|known| known.ok_or(BadCall::Unit(index))).transpose()?,
            });
        }
        Ok(())
    }

    pub(crate) fn count_value_bytes(&self) -> usize {
        self.descriptors.iter().flat_map(pairs).map(|(_, value)| value.len()).sum()
    }

    /// The memory that decoding adds to that of the message. An empty entry takes 2 bytes there, and 64 here.
    pub(crate) fn count_decoded_bytes(&self) -> usize {
        let entry_bytes: usize = self.descriptors.iter().map(|descriptor| size_of_val(&*descriptor.entries)).sum();
        size_of_val(&*self.descriptors) + entry_bytes
    }

    pub(crate) fn caller(&self) -> Caller {
        Caller::of(self.descriptors.iter().flat_map(pairs))
    }

    /// The values of the entries with this key, in any descriptor.
    pub(crate) fn values(&self, wanted: &str) -> impl Iterator<Item = &[u8]> {
        self.descriptors.iter().flat_map(pairs).filter(|(key, _)| *key == wanted.as_bytes()).map(|(_, value)| value)
    }
}

type Pairs<'a> = SmallVec<Pair<'a>, 8>;

fn pairs(descriptor: &RateLimitDescriptor) -> impl Iterator<Item = Pair<'_>> {
    descriptor.entries.iter().map(|entry| (&*entry.key, &*entry.value))
}

pub(crate) fn number<T: FromStr>(text: Option<&[u8]>) -> Option<T> {
    str::from_utf8(text?).ok()?.parse().ok()
}

/// How long a caller with these headers waits for its answer.
pub(crate) fn deadline(headers: &HeaderMap) -> Micros {
    headers.get("grpc-timeout").map_or(Micros::MAX, |text| grpc_timeout(text.as_bytes()))
}

/// Zero if it cannot be read.
fn grpc_timeout(text: &[u8]) -> Micros {
    let parse = |text: &str| {
        let (number, unit) = text.split_at_checked(text.len().checked_sub(1)?)?;
        let unit = match unit {
            "H" => Duration::from_hours(1),
            "M" => Duration::from_mins(1),
            "S" => Duration::from_secs(1),
            "m" => Duration::from_millis(1),
            "u" => Duration::from_micros(1),
            "n" => Duration::from_nanos(1),
            _ => return None,
        };
        unit.checked_mul(number.parse().ok()?)
    };
    str::from_utf8(text).ok().and_then(parse).unwrap_or_default().into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_deadline_is_read_in_any_unit_and_is_zero_if_unreadable() {
        assert_eq!(deadline(&HeaderMap::new()), Micros::MAX);
        for (timeout, millis) in [("250m", 250), ("2S", 2000), ("1M", 60_000), ("20000u", 20), ("x", 0)] {
            let mut headers = HeaderMap::new();
            headers.insert("grpc-timeout", timeout.parse().unwrap());
            assert_eq!(deadline(&headers), Micros::from_millis(millis), "{timeout}");
        }
    }
}
