//! This process's two clocks.

use std::time::{Instant, SystemTime};

use weir_engine::limit::Moment;
use weir_engine::time::Micros;

/// UTC as it was at the start, plus monotonic time since. It measures durations, so setting the system clock neither
/// refills a bucket nor extends a lease.
#[derive(Clone, Copy)]
pub(crate) struct Clock {
    utc_at_start: Micros,
    start: Instant,
}

/// The system clock, for calendar windows and for times that a user has named.
pub(crate) fn get_utc_now() -> Micros {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().into()
}

impl Clock {
    pub fn start() -> Self {
        Self { utc_at_start: get_utc_now(), start: Instant::now() }
    }

    pub fn now(&self) -> Micros {
        self.at(Instant::now())
    }

    pub fn at(&self, instant: Instant) -> Micros {
        self.utc_at_start + (instant - self.start).into()
    }

    /// Reads both clocks for one counter transaction.
    pub fn get_moment(&self, max_delay: Micros, lease_tag: u32) -> Moment {
        let now = self.now();
        Moment { now, utc_offset: get_utc_now().0.wrapping_sub(now.0).cast_signed(), patience: max_delay, lease_tag }
    }
}
