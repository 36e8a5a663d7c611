//! One item of `limits`.

use std::num::NonZeroU32;

use weir_engine::limit::{Limit, MAX_REFILL_YEARS, MAX_WAIT};
use weir_engine::snapshot::{Cost, Scope};
use weir_engine::time::Micros;

use super::{one_of, per_proxy};
use crate::crd;
use crate::problem::{Field, Problems};
use crate::units;

enum Written {
    TokenBucket(crd::TokenBucket),
    FixedWindow(crd::Window),
    SlidingWindow(crd::Window),
    LeakyBucket(crd::LeakyBucket),
    Concurrency(crd::Concurrency),
}

/// A number that the schema holds to a range. If it is outside, the policy has been refused already.
pub(super) fn count(number: i64) -> NonZeroU32 {
    u32::try_from(number).ok().and_then(NonZeroU32::new).unwrap_or(NonZeroU32::MIN)
}

pub(super) fn compile(
    item: crd::Limit,
    scope: Scope,
    cost: &Cost,
    field: &Field,
    problems: &mut Problems,
) -> Option<Limit> {
    let choices = [
        item.token_bucket.map(Written::TokenBucket),
        item.fixed_window.map(Written::FixedWindow),
        item.sliding_window.map(Written::SlidingWindow),
        item.leaky_bucket.map(Written::LeakyBucket),
        item.concurrency.map(Written::Concurrency),
    ];
    let (written, field) = one_of(crd::LIMITS, choices, field, problems)?;
    let mut rate = |text: &str| problems.check(&field.key("rate"), units::rate(text));
    let limit = match written {
        Written::TokenBucket(bucket) => {
            let rate = rate(&bucket.rate)?;
            let limit = Limit::TokenBucket { rate, burst: bucket.burst.map_or(rate.count, count) };
            if !limit.refills_in_time() {
                problems.add(&field.key("burst"), format!("would take over {MAX_REFILL_YEARS} years to refill"));
            }
            limit
        }
        Written::FixedWindow(window) => Limit::FixedWindow { rate: rate(&window.rate)? },
        Written::SlidingWindow(window) => Limit::SlidingWindow { rate: rate(&window.rate)? },
        Written::LeakyBucket(bucket) => {
            let rate = rate(&bucket.rate);
            let max_wait = duration(&bucket.max_wait, Micros::ZERO..=MAX_WAIT, "at most 60s");
            Limit::LeakyBucket { max_wait: problems.check(&field.key("maxWait"), max_wait)?, rate: rate? }
        }
        Written::Concurrency(slots) => {
            let timeout = duration(&slots.lease_timeout, Micros::from_millis(1)..=Micros::DAY, "from 1ms to 1d");
            let lease_timeout = problems.check(&field.key("leaseTimeout"), timeout)?;
            Limit::Concurrency { max: count(slots.max), lease_timeout }
        }
    };
    problems.check(&field, per_proxy::check_limit(scope, limit))?;
    if let Cost::Fixed(cost) = cost
        && limit.units(cost.get().into()) > limit.capacity().into()
    {
        problems
            .add(&field, format!("holds {}, so no request with a cost of {cost} could ever pass", limit.capacity()));
    }
    Some(limit)
}

pub(super) fn duration(text: &str, range: std::ops::RangeInclusive<Micros>, in_words: &str) -> Result<Micros, String> {
    let length = units::duration(text).map_err(|error| error.to_string())?;
    if range.contains(&length) { Ok(length) } else { Err(format!("{text:?} must be {in_words}")) }
}
