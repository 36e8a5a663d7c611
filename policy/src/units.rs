//! Durations and rates as people write them.

use std::num::{NonZeroU16, NonZeroU32};

use weir_engine::rate::{Period, Rate};
use weir_engine::time::Micros;

/// What the API server holds these texts to. Each admits all that its parser does.
pub const DURATION_PATTERN: &str = concat!(
    r"^(?i) *(0|([0-9]{1,9}(\.[0-9]{1,6})? *",
    r"(ms|s|secs?|seconds?|m|mins?|minutes?|h|hrs?|hours?|d|days?|w|weeks?) *)+) *$",
);
pub const RATE_PATTERN: &str = concat!(
    r"^(?i) *[1-9][0-9]{0,9} */ *(([0-9]{1,9}(\.[0-9]{1,6})?)? *",
    r"(ms|s|secs?|seconds?|m|mins?|minutes?|h|hrs?|hours?|d|days?|w|weeks?|mo|months?|y|yrs?|years?) *)+$",
);

const MAX_PERIOD_MONTHS: u16 = 120;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum UnitError {
    #[error("{0:?} is not a duration; write one such as 250ms, 30s, 5m, 1h30m or 1d")]
    Duration(String),
    #[error("{0:?} is not a rate; write a count and a period, such as 10/s, 100/min, 500/5m or 1000/day")]
    Rate(String),
    #[error("the count in {0:?} must be from 1 to 4294967295")]
    Count(String),
    #[error("the period in {0:?} must be from 1ms to 10 years")]
    Period(String),
    #[error("the M in {0:?} could be a minute or a month; write min or month")]
    CapitalM(String),
}

pub fn duration(text: &str) -> Result<Micros, UnitError> {
    let length = if text.trim_matches(' ') == "0" { Some(Micros::ZERO) } else { sum(&text.to_ascii_lowercase()) };
    length.ok_or_else(|| UnitError::Duration(text.into()))
}

pub fn rate(text: &str) -> Result<Rate, UnitError> {
    let malformed = || UnitError::Rate(text.into());
    let (count, period) = text.split_once('/').ok_or_else(malformed)?;
    let (count, period) = (count.trim_matches(' '), period.trim_matches(' '));
    if count.is_empty() || !count.bytes().all(|byte| byte.is_ascii_digit()) {
        return Err(malformed());
    }
    let count = count.parse::<NonZeroU32>().ok().filter(|_| !count.starts_with('0'));
    let count = count.ok_or_else(|| UnitError::Count(text.into()))?;
    if period.trim_start_matches(|c: char| !c.is_alphabetic()) == "M" {
        return Err(UnitError::CapitalM(text.into()));
    }

    let mut period = period.to_ascii_lowercase();
    if period.starts_with(char::is_alphabetic) {
        period.insert(0, '1');
    }
    let period = match months(&period) {
        Some(months) => u16::try_from(months).ok().and_then(NonZeroU16::new).map(Period::Months),
        None => Period::of(sum(&period).ok_or_else(malformed)?),
    };
    let longest = Micros::from_secs(u64::from(MAX_PERIOD_MONTHS) / 12 * 365 * 86_400);
    let period = period.filter(|period| (Micros::from_millis(1)..=longest).contains(&period.length()));
    Ok(Rate { count, period: period.ok_or_else(|| UnitError::Period(text.into()))? })
}

fn months(text: &str) -> Option<u64> {
    let (number, unit) = split_while(text, |c| c.is_ascii_digit());
    let each = match unit.trim_matches(' ') {
        "mo" | "month" | "months" => 1,
        "y" | "yr" | "yrs" | "year" | "years" => 12,
        _ => return None,
    };
    number.parse::<u64>().ok()?.checked_mul(each)
}

/// Adds up terms such as `1h`, `30 min` and `1.5s`.
fn sum(text: &str) -> Option<Micros> {
    let mut rest = text.trim_matches(' ');
    let mut total = None;
    while !rest.is_empty() {
        let (number, after) = split_while(rest, |c| c.is_ascii_digit() || c == '.');
        let (unit, after) = split_while(after.trim_start_matches(' '), |c| c.is_ascii_alphabetic());
        let unit = match unit {
            "ms" => Micros::from_millis(1),
            "s" | "sec" | "secs" | "second" | "seconds" => Micros::SECOND,
            "m" | "min" | "mins" | "minute" | "minutes" => Micros::MINUTE,
            "h" | "hr" | "hrs" | "hour" | "hours" => Micros::HOUR,
            "d" | "day" | "days" => Micros::DAY,
            "w" | "week" | "weeks" => Micros::WEEK,
            _ => return None,
        };
        let (whole, fraction) = number.split_once('.').unwrap_or((number, "0"));
        if !(1..=9).contains(&whole.len()) || !(1..=6).contains(&fraction.len()) {
            return None;
        }
        let millionths: u128 = format!("{whole}{fraction:0<6}").parse().ok()?;
        total = Some(total.unwrap_or_default() + Micros::saturating_from(millionths * u128::from(unit.0) / 1_000_000));
        rest = after.trim_start_matches(' ');
    }
    total
}

fn split_while(text: &str, keep: impl Fn(char) -> bool) -> (&str, &str) {
    text.split_at(text.find(|c| !keep(c)).unwrap_or(text.len()))
}

#[cfg(test)]
mod tests {
    use regex::Regex;

    use super::*;

    #[test]
    fn every_usual_spelling_of_a_rate_passes_both_the_parser_and_the_pattern() {
        let pattern = Regex::new(RATE_PATTERN).unwrap();
        let seconds = |secs| Period::of(Micros::from_secs(secs)).unwrap();
        for (spellings, period) in [
            (&["7/s", "7/sec", "7 / second", " 7/1s ", "7/Second", "7/1000ms"][..], seconds(1)),
            (&["7/m", "7/min", "7/minute", "7/60s", "7/MINUTE"], seconds(60)),
            (&["7/5m", "7/5 minutes"], seconds(300)),
            (&["7/1h30m", "7/1.5h", "7/90min"], seconds(5400)),
            (&["7/36h", "7/1d 12h"], seconds(129_600)),
            (&["7/week", "7/7d"], seconds(604_800)),
            (&["7/month", "7/mo", "7/1 month"], Period::MONTH),
            (&["7/year", "7/12months"], Period::YEAR),
        ] {
            for text in spellings {
                assert_eq!(rate(text), Ok(Rate { count: 7.try_into().unwrap(), period }), "{text}");
                assert!(pattern.is_match(text), "{text}");
            }
        }
    }

    #[test]
    fn a_bad_rate_is_refused_with_its_cause() {
        for text in ["", "10", "/s", "10/", "ten/s", "-1/s", "1.5/s", "10/fortnight", "10/5", "1/s/s", "1/1mo1d", "1/é"]
        {
            assert_eq!(rate(text), Err(UnitError::Rate(text.into())));
        }
        for text in ["0/s", "4294967296/s", "99999999999999999999999/s"] {
            assert_eq!(rate(text), Err(UnitError::Count(text.into())));
        }
        for text in ["1/0s", "1/0.5ms", "1/11y", "1/0mo", "1/999999999w"] {
            assert_eq!(rate(text), Err(UnitError::Period(text.into())));
        }
        assert_eq!(rate("5/M"), Err(UnitError::CapitalM("5/M".into())));
    }

    #[test]
    fn durations_need_a_unit_unless_they_are_zero() {
        let pattern = Regex::new(DURATION_PATTERN).unwrap();
        for (text, millis) in [("250ms", 250), ("30s", 30_000), ("1h30m", 5_400_000), ("0.5s", 500), ("0", 0)] {
            assert_eq!(duration(text), Ok(Micros::from_millis(millis)));
            assert!(pattern.is_match(text), "{text}");
        }
        for text in ["", "30", "s", "-1s", "1.s", "1..2s", "1month"] {
            assert_eq!(duration(text), Err(UnitError::Duration(text.into())));
            assert!(!pattern.is_match(text), "{text}");
        }
    }
}
