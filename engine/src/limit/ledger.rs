//! Windows and concurrency: amounts that count in full until they expire.

use super::Fit;
use crate::counter::{Counter, Entry};
use crate::time::Micros;

pub(super) fn fit(counter: &Counter, units: u64, capacity: u32, now: Micros) -> Fit {
    let mut excess = (counter.total() + units).saturating_sub(capacity.into());
    if excess == 0 {
        return Fit::AT_ONCE;
    }
    for entry in (0..).map_while(|index| counter.get(index)) {
        excess = excess.saturating_sub(entry.amount.into());
        if excess == 0 {
            return Fit::Later { retry_after: entry.until() - now };
        }
    }
    Fit::Never
}

/// Adds an amount. Amounts that expire within one `slice` share an entry and the later expiry, which bounds the
/// list and errs only towards refusing.
pub(super) fn add(counter: &mut Counter, units: u64, until: Micros, slice: Micros) {
    let mut entry = Entry::new(until, u32::try_from(units).unwrap_or(u32::MAX), 0);
    if let Some(last) = counter.last().filter(|last| last.until().0 / slice.0 >= until.0 / slice.0) {
        counter.remove_last();
        entry = Entry::new(until.max(last.until()), entry.amount.saturating_add(last.amount), 0);
    }
    counter.insert(entry);
}

/// Takes back the newest amounts first, among those that expire no later than the slice of `until`.
pub(super) fn refund(counter: &mut Counter, units: u64, until: Micros, slice: Micros) {
    let mut owed = u32::try_from(units).unwrap_or(u32::MAX);
    for index in (0..counter.len()).rev() {
        if let Some(entry) = counter.get(index).filter(|entry| entry.until().0 / slice.0 <= until.0 / slice.0) {
            counter.remove(index);
            counter.insert(Entry::new(entry.until(), entry.amount.saturating_sub(owed), 0));
            owed = owed.saturating_sub(entry.amount);
        }
    }
}
