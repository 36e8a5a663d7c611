//! The engine's one unit of time.

use std::ops::{Add, Sub};
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// Microseconds: a length of time, or an instant as the time since the Unix epoch. Arithmetic saturates.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Micros(pub u64);

impl Micros {
    pub const ZERO: Self = Self(0);
    pub const MAX: Self = Self(u64::MAX);
    /// In the year 2255. Nothing counts past it, because Lua's numbers are exact only a little further.
    pub const HORIZON: Self = Self(9_000_000_000_000_000);
    pub const SECOND: Self = Self::from_secs(1);
    pub const MINUTE: Self = Self::from_secs(60);
    pub const HOUR: Self = Self::from_secs(3600);
    pub const DAY: Self = Self::from_secs(86_400);
    pub const WEEK: Self = Self::from_secs(7 * 86_400);

    pub const fn from_secs(secs: u64) -> Self {
        Self(secs.saturating_mul(1_000_000))
    }

    pub const fn from_millis(millis: u64) -> Self {
        Self(millis.saturating_mul(1000))
    }

    pub fn saturating_from(micros: u128) -> Self {
        Self(u64::try_from(micros).unwrap_or(u64::MAX))
    }

    /// Whole seconds, rounded up, so that waiting this long is always enough.
    pub const fn ceil_secs(self) -> u64 {
        self.0.div_ceil(Self::SECOND.0)
    }
}

/// A length of time as policies spell it, rounded up to a millisecond.
impl std::fmt::Display for Micros {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut millis = self.0.div_ceil(1000);
        let mut text = String::new();
        for (length, unit) in [(86_400_000, "d"), (3_600_000, "h"), (60_000, "m"), (1000, "s"), (1, "ms")] {
            if millis >= length {
                text.extend([&(millis / length).to_string(), unit]);
                millis %= length;
            }
        }
        f.pad(if text.is_empty() { "0s" } else { &text })
    }
}

impl Add for Micros {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }
}

impl Sub for Micros {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }
}

impl From<Duration> for Micros {
    fn from(duration: Duration) -> Self {
        Self::from_secs(duration.as_secs()) + Self(duration.subsec_micros().into())
    }
}

/// What is before the epoch is the epoch.
impl From<Timestamp> for Micros {
    fn from(time: Timestamp) -> Self {
        Self(time.as_microsecond().try_into().unwrap_or_default())
    }
}

impl From<Micros> for Timestamp {
    fn from(time: Micros) -> Self {
        time.0.try_into().ok().and_then(|micros| Self::from_microsecond(micros).ok()).unwrap_or(Self::MAX)
    }
}

impl From<Micros> for Duration {
    fn from(micros: Micros) -> Self {
        Self::from_micros(micros.0)
    }
}
