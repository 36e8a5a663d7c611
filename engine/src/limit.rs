//! The five limits. They come down to two kinds of arithmetic: a draining [`bucket`] and an expiring [`ledger`].

mod bucket;
mod ledger;

use std::num::{NonZeroU16, NonZeroU32};

use serde::{Deserialize, Serialize};

use self::bucket::Bucket;
use crate::counter::{Counter, Entry};
use crate::rate::{Period, Rate};
use crate::time::Micros;

/// A sliding window keeps this many slices, so it remembers a request at most this fraction of a period too long.
pub const SLIDING_SLICES: u64 = 32;
/// The longest that a leaky bucket may hold a request. Envoy's timeout for paced routes is set from this.
pub const MAX_WAIT: Micros = Micros::MINUTE;
/// A token bucket refills within this time, so that its debt ends before [`Micros::HORIZON`].
pub const MAX_REFILL_YEARS: u64 = 100;
/// Far above any limit's capacity, and exact in Lua.
pub const MAX_UNITS: u64 = 1 << 52;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum Limit {
    TokenBucket { rate: Rate, burst: NonZeroU32 },
    FixedWindow { rate: Rate },
    SlidingWindow { rate: Rate },
    LeakyBucket { rate: Rate, max_wait: Micros },
    Concurrency { max: NonZeroU32, lease_timeout: Micros },
}

/// Whether a cost fits a limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fit {
    /// It fits. Only a leaky bucket asks for a wait.
    Now { wait: Micros },
    /// It will fit after this long, absent other traffic.
    Later { retry_after: Micros },
    /// It is more than the limit can ever hold.
    Never,
}

impl Fit {
    pub const AT_ONCE: Self = Self::Now { wait: Micros::ZERO };
}

/// What is left of a limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Standing {
    pub remaining: u32,
    /// The time until the whole limit is free again.
    pub reset: Micros,
}

/// What is common to all the charges of one request.
#[derive(Clone, Copy, Debug)]
pub struct Moment {
    pub now: Micros,
    /// UTC minus `now`, in microseconds. It is not zero if `now` is monotonic and the system clock has been set.
    pub utc_offset: i64,
    /// How long the caller can be held. A wait past its deadline would let the request through unpaced.
    pub patience: Micros,
    /// Tells this request's concurrency slots from others that expire in the same microsecond.
    pub lease_tag: u32,
}

impl Moment {
    /// Converts `now` to the clock that the counters of `limit` use.
    #[must_use]
    pub fn for_limit(self, limit: Limit) -> Self {
        if limit.follows_utc() { Self { now: self.utc_now(), utc_offset: 0, ..self } } else { self }
    }

    pub fn utc_now(self) -> Micros {
        Micros(self.now.0.saturating_add_signed(self.utc_offset))
    }
}

/// As policies spell it.
impl std::fmt::Display for Limit {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let fields = match self {
            Self::TokenBucket { rate, burst } if *burst != rate.count => format!("rate: {rate}, burst: {burst}"),
            Self::TokenBucket { rate, .. } | Self::FixedWindow { rate } | Self::SlidingWindow { rate } => {
                format!("rate: {rate}")
            }
            Self::LeakyBucket { rate, max_wait } => format!("rate: {rate}, maxWait: {max_wait}"),
            Self::Concurrency { max, .. } => format!("max: {max}"),
        };
        write!(f, "{}: {{{fields}}}", self.kind())
    }
}

impl Limit {
    /// The name that users write.
    pub fn kind(self) -> &'static str {
        match self {
            Self::TokenBucket { .. } => "tokenBucket",
            Self::FixedWindow { .. } => "fixedWindow",
            Self::SlidingWindow { .. } => "slidingWindow",
            Self::LeakyBucket { .. } => "leakyBucket",
            Self::Concurrency { .. } => "concurrency",
        }
    }

    pub fn rate(self) -> Option<Rate> {
        match self {
            Self::TokenBucket { rate, .. }
            | Self::FixedWindow { rate }
            | Self::SlidingWindow { rate }
            | Self::LeakyBucket { rate, .. } => Some(rate),
            Self::Concurrency { .. } => None,
        }
    }

    pub fn period(self) -> Option<Period> {
        self.rate().map(|rate| rate.period)
    }

    /// The figure in `x-ratelimit-limit`, and the largest cost that can fit.
    pub fn capacity(self) -> u32 {
        match self {
            Self::TokenBucket { burst: size, .. } | Self::Concurrency { max: size, .. } => size.get(),
            Self::FixedWindow { rate } | Self::SlidingWindow { rate } | Self::LeakyBucket { rate, .. } => {
                rate.count.get()
            }
        }
    }

    /// What a request of this cost takes: concurrency counts requests, whatever they cost.
    pub fn units(self, cost: u64) -> u64 {
        cost.min(if self.takes_slots() { 1 } else { MAX_UNITS })
    }

    /// Fixed windows are aligned to UTC. All other limits measure durations, which setting the clock must not change.
    pub fn follows_utc(self) -> bool {
        matches!(self, Self::FixedWindow { .. })
    }

    pub fn takes_slots(self) -> bool {
        matches!(self, Self::Concurrency { .. })
    }

    /// Whether it comes back from empty within [`MAX_REFILL_YEARS`].
    pub fn refills_in_time(self) -> bool {
        self.memory().0 <= MAX_REFILL_YEARS * 365 * Micros::DAY.0
    }

    /// A window's spends share an entry if they expire within one of these.
    pub fn slice(self) -> Micros {
        match self {
            Self::SlidingWindow { rate } => Micros(rate.period.length().0.div_ceil(SLIDING_SLICES)),
            _ => Micros(1),
        }
    }

    /// The same kind of limit, with each of its counts changed.
    #[must_use]
    pub fn with_counts(self, change: impl Fn(NonZeroU32) -> NonZeroU32) -> Self {
        let new = |rate: Rate| Rate { count: change(rate.count), ..rate };
        match self {
            Self::TokenBucket { rate, burst } => Self::TokenBucket { rate: new(rate), burst: change(burst) },
            Self::FixedWindow { rate } => Self::FixedWindow { rate: new(rate) },
            Self::SlidingWindow { rate } => Self::SlidingWindow { rate: new(rate) },
            Self::LeakyBucket { rate, max_wait } => Self::LeakyBucket { rate: new(rate), max_wait },
            Self::Concurrency { max, lease_timeout } => Self::Concurrency { max: change(max), lease_timeout },
        }
    }

    #[must_use]
    pub(crate) fn times(self, factor: NonZeroU16) -> Self {
        self.with_counts(|count| count.saturating_mul(factor.into()))
    }

    /// The longest that what is spent within it goes on counting.
    pub fn memory(self) -> Micros {
        match self {
            Self::TokenBucket { rate, burst } => Micros::saturating_from(
                u128::from(burst.get()) * u128::from(rate.period.length().0) / u128::from(rate.count.get()),
            ),
            Self::FixedWindow { rate: Rate { period: Period::Months(months), .. } } => {
                Micros(u64::from(months.get()) * 31 * Micros::DAY.0)
            }
            Self::FixedWindow { rate } | Self::SlidingWindow { rate } => rate.period.length(),
            Self::LeakyBucket { rate, max_wait } => rate.period.length() + max_wait,
            Self::Concurrency { lease_timeout, .. } => lease_timeout,
        }
    }

    /// What one of so many replicas may admit by itself. It is rounded down, but always holds one request of `units`.
    #[must_use]
    pub fn share(self, replicas: NonZeroU32, units: u64) -> Self {
        let least = u32::try_from(units).unwrap_or(u32::MAX);
        let part = |whole: NonZeroU32| {
            NonZeroU32::new((whole.get() / replicas).max(least)).unwrap_or(NonZeroU32::MIN).min(whole)
        };
        let slower = |rate: Rate| {
            let length = Micros(rate.period.length().0.saturating_mul(replicas.get().into()));
            Rate { period: Period::of(length).unwrap_or(rate.period), ..rate }
        };
        match self {
            Self::TokenBucket { rate, burst } => Self::TokenBucket { rate: slower(rate), burst: part(burst) },
            Self::LeakyBucket { rate, max_wait } => Self::LeakyBucket { rate: slower(rate), max_wait },
            _ => self.with_counts(part),
        }
    }

    /// Brings a counter up to `now`. The other methods expect an aged counter.
    pub(crate) fn age(self, counter: &mut Counter, now: Micros) {
        counter.expire(now);
        if let Self::TokenBucket { rate, .. } | Self::LeakyBucket { rate, .. } = self {
            Bucket::new(rate, now).follow_raise(counter);
        }
    }

    pub(crate) fn fit(self, counter: &Counter, units: u64, moment: Moment) -> Fit {
        if units > u64::from(self.capacity()) {
            return Fit::Never;
        }
        match self {
            Self::TokenBucket { rate, burst } => Bucket::new(rate, moment.now).fit_tokens(counter, units, burst.get()),
            Self::LeakyBucket { .. } if units == 0 => Fit::AT_ONCE,
            Self::LeakyBucket { rate, max_wait } => {
                Bucket::new(rate, moment.now).fit_queue(counter, max_wait.min(moment.patience))
            }
            _ => ledger::fit(counter, units, self.capacity(), moment.now),
        }
    }

    /// Spends without testing. `wait` is how long the request is held first. Returns until when the spend counts.
    pub(crate) fn spend(self, counter: &mut Counter, units: u64, moment: Moment, wait: Micros) -> Option<Micros> {
        let now = moment.now;
        match self {
            _ if units == 0 => return None,
            Self::TokenBucket { rate, .. } => Bucket::new(rate, now).spend_tokens(counter, units),
            Self::LeakyBucket { rate, .. } => Bucket::new(rate, now).join_queue(counter, units),
            Self::FixedWindow { rate } => ledger::add(counter, units, rate.period.window_end(now), self.slice()),
            Self::SlidingWindow { rate } => ledger::add(counter, units, now + rate.period.length(), self.slice()),
            Self::Concurrency { lease_timeout, .. } => {
                let until = now + wait + lease_timeout;
                counter.insert(Entry::new(until, 1, moment.lease_tag));
                return Some(until);
            }
        }
        Some(counter.expires())
    }

    /// Gives back what was spent, never more. With `spent_until`, gives back only what is left of that one spend.
    pub(crate) fn refund(self, counter: &mut Counter, units: u64, moment: Moment, spent_until: Option<Micros>) {
        let until = spent_until.unwrap_or(Micros::HORIZON);
        match self {
            _ if units == 0 => {}
            // Whoever has joined the queue since keeps their turn, which would now go to the next caller as well.
            Self::LeakyBucket { .. } if counter.expires() > until => {}
            Self::TokenBucket { rate, .. } | Self::LeakyBucket { rate, .. } => {
                Bucket::new(rate, moment.now).refund(counter, units, until);
            }
            Self::FixedWindow { .. } | Self::SlidingWindow { .. } => {
                ledger::refund(counter, units, until, self.slice());
            }
            Self::Concurrency { .. } if spent_until.is_some() => counter.release(until, moment.lease_tag),
            // A refund does not say which slot it frees. Freeing the oldest lets none expire early.
            Self::Concurrency { .. } => _ = counter.remove(0),
        }
    }

    /// The units that a counter holds at `now`, which may be more than its capacity.
    pub fn used(self, counter: &mut Counter, now: Micros) -> u64 {
        self.age(counter, now);
        match self {
            Self::TokenBucket { rate, .. } | Self::LeakyBucket { rate, .. } => Bucket::new(rate, now).used(counter),
            _ => counter.total(),
        }
    }

    pub(crate) fn standing(self, counter: &Counter, now: Micros) -> Standing {
        let capacity = self.capacity();
        let remaining = match self {
            Self::TokenBucket { rate, .. } => u64::from(capacity).saturating_sub(Bucket::new(rate, now).used(counter)),
            Self::LeakyBucket { rate, max_wait } => Bucket::new(rate, now).free_places(counter, max_wait),
            _ => u64::from(capacity).saturating_sub(counter.total()),
        };
        let remaining = u32::try_from(remaining).unwrap_or(u32::MAX).min(capacity);
        Standing { remaining, reset: counter.expires() - now }
    }
}
