//! Rates, and where their windows fall on the calendar.

use std::num::{NonZeroU16, NonZeroU32, NonZeroU64};

use jiff::Timestamp;
use jiff::civil::Date;
use jiff::tz::Offset;
use serde::{Deserialize, Serialize};

use crate::time::Micros;

/// So many in each period. The count is 32 bits wide, as it is in Envoy's API.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Rate {
    pub count: NonZeroU32,
    pub period: Period,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Period {
    Micros(NonZeroU64),
    Months(NonZeroU16),
}

/// As policies spell it.
impl std::fmt::Display for Rate {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}/", self.count)?;
        match (self.period, self.period.length()) {
            (Period::MONTH, _) => write!(f, "month"),
            (Period::YEAR, _) => write!(f, "year"),
            (Period::Months(months), _) => write!(f, "{months}months"),
            (_, Micros::SECOND) => write!(f, "s"),
            (_, Micros::MINUTE) => write!(f, "min"),
            (_, Micros::HOUR) => write!(f, "hour"),
            (_, Micros::DAY) => write!(f, "day"),
            (_, Micros::WEEK) => write!(f, "week"),
            (_, length) => write!(f, "{length}"),
        }
    }
}

impl Period {
    pub const MONTH: Self = Self::Months(NonZeroU16::MIN);
    pub const YEAR: Self = Self::Months(NonZeroU16::MIN.saturating_add(11));

    /// A period of this length, unless the length is zero.
    pub fn of(length: Micros) -> Option<Self> {
        NonZeroU64::new(length.0).map(Self::Micros)
    }

    /// The length for limits that do not follow the calendar: a month is 30 days, and a year 365.
    pub fn length(self) -> Micros {
        match self {
            Self::Micros(length) => Micros(length.get()),
            Self::Months(months) => {
                let months = u64::from(months.get());
                Micros((months / 12 * 365 + months % 12 * 30) * Micros::DAY.0)
            }
        }
    }

    /// The end of the UTC window that holds `now`. Windows count from the epoch, and whole weeks from a Monday.
    pub fn window_end(self, now: Micros) -> Micros {
        match self {
            Self::Micros(length) => {
                let since_monday = if length.get().is_multiple_of(Micros::WEEK.0) { 3 * Micros::DAY.0 } else { 0 };
                now + Micros(length.get() - (now + Micros(since_monday)).0 % length)
            }
            Self::Months(months) => month_boundary_after(now, months.get().into()).unwrap_or(Micros::MAX),
        }
    }
}

/// `None` only past the year 9999.
fn month_boundary_after(now: Micros, step: i32) -> Option<Micros> {
    let today = Offset::UTC.to_datetime(Timestamp::from_microsecond(now.0.try_into().ok()?).ok()?);
    let month = (i32::from(today.year()) - 1970) * 12 + i32::from(today.month()) - 1;
    let next = (month / step + 1) * step;
    let first = Date::new((1970 + next / 12).try_into().ok()?, (next % 12 + 1).try_into().ok()?, 1).ok()?;
    Offset::UTC.to_timestamp(first.into()).ok()?.as_microsecond().try_into().ok().map(Micros)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(text: &str) -> Micros {
        Micros(text.parse::<Timestamp>().unwrap().as_microsecond().try_into().unwrap())
    }

    #[test]
    fn a_month_ends_on_the_first_including_leap_february() {
        for (now, end) in [
            ("2028-02-01T00:00:00Z", "2028-03-01T00:00:00Z"),
            ("2028-02-29T23:59:59.999999Z", "2028-03-01T00:00:00Z"),
            ("2027-02-28T12:00:00Z", "2027-03-01T00:00:00Z"),
            ("2027-12-31T12:00:00Z", "2028-01-01T00:00:00Z"),
        ] {
            assert_eq!(Period::MONTH.window_end(at(now)), at(end), "{now}");
        }
    }

    #[test]
    fn quarters_and_years_follow_the_calendar() {
        let now = at("2027-05-17T08:00:00Z");
        assert_eq!(Period::Months(3.try_into().unwrap()).window_end(now), at("2027-07-01T00:00:00Z"));
        assert_eq!(Period::YEAR.window_end(now), at("2028-01-01T00:00:00Z"));
    }

    #[test]
    fn days_end_at_utc_midnight_and_weeks_on_monday() {
        let saturday = at("2027-01-02T19:00:00Z");
        assert_eq!(Period::of(Micros::DAY).unwrap().window_end(saturday), at("2027-01-03T00:00:00Z"));
        assert_eq!(Period::of(Micros::WEEK).unwrap().window_end(saturday), at("2027-01-04T00:00:00Z"));
    }
}
