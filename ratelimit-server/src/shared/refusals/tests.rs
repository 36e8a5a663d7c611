use weir_engine::counter::Entry;
use weir_engine::lease::Slot;
use weir_engine::limit::Limit;
use weir_engine::rate::{Period, Rate};

use super::*;

const STORE_TIME: Micros = Micros::DAY;
const ID: CounterId = CounterId(1);

fn take(count: u32) -> Charge {
    let rate = Rate { count: count.try_into().unwrap(), period: Period::of(Micros::DAY).unwrap() };
    let slot = Slot { counter: ID, until: Micros::ZERO, limit: 0 };
    Charge { limit: Limit::FixedWindow { rate }, action: Action::Take, outcome: Outcome::default(), ..slot.undo() }
}

/// A counter of 5 that Redis has refused at each of these times, and that ends `left` after the last.
struct Flood(Refusals, Instant);

impl Flood {
    fn new(millis: &[u64], left: Micros) -> Self {
        let flood = Self(Refusals::default(), Instant::now());
        for &millis in millis {
            let counter = [Entry::new(STORE_TIME + left, 5, 0)].into_iter().collect();
            let sighting = Sighting { counter, store_time: STORE_TIME, asked_at: flood.at(millis) };
            let mut charges = [take(5)];
            sighting.judge(&mut charges, Micros::ZERO, sighting.asked_at);
            flood.0.remember(&charges, [(ID, sighting)].into_iter().collect());
        }
        flood
    }

    fn at(&self, millis: u64) -> Instant {
        self.1 + Duration::from_millis(millis)
    }

    fn refuses(&self, count: u32, millis: u64) -> bool {
        self.0.refuse(&mut [take(count)], Micros::ZERO, self.at(millis))
    }
}

#[test]
fn a_copy_serves_for_20_ms_and_one_check_goes_ahead_to_renew_it() {
    let flood = Flood::new(&[0, 500], Micros::HOUR);
    assert_eq!([501, 514, 516, 517, 519, 520].map(|at| flood.refuses(5, at)), [true, true, false, true, true, false]);
}

#[test]
fn a_key_that_has_only_just_been_refused_is_asked_about_again() {
    assert!(!Flood::new(&[0], Micros::HOUR).refuses(5, 0));
    assert!(!Flood::new(&[0, 2000], Micros::HOUR).refuses(5, 2000));
    assert_eq!([9, 10].map(|at| Flood::new(&[0, 8], Micros::HOUR).refuses(5, at)), [true, false]);
}

#[test]
fn a_raised_limit_the_end_of_the_window_and_a_refund_here_each_show_at_once() {
    let flood = Flood::new(&[0, 500], Micros::from_millis(5));
    assert_eq!([(5, 504), (6, 504), (5, 505)].map(|(count, at)| flood.refuses(count, at)), [true, false, false]);
    flood.0.correct(&[Charge { action: Action::Refund, ..take(5) }]);
    assert!(!flood.refuses(5, 504));
}

#[test]
fn a_check_with_a_counter_that_is_not_known_goes_to_redis() {
    let flood = Flood::new(&[0, 500], Micros::HOUR);
    let mut charges = [take(5), Charge { counter: CounterId(2), ..take(5) }];
    assert!(!flood.0.refuse(&mut charges, Micros::ZERO, flood.at(501)));
}

#[test]
fn copies_are_bounded_and_make_room_for_a_new_flood() {
    let Flood(refusals, start) = Flood::new(&[], Micros::HOUR);
    let sighting = || Sighting { counter: Counter::default(), store_time: STORE_TIME, asked_at: start };
    let charges: Vec<_> = (0..2 * MAX_COPIES).map(|id| Charge { counter: CounterId(id as u128), ..take(5) }).collect();
    refusals.remember(&charges, charges.iter().map(|charge| (charge.counter, sighting())).collect());
    assert_eq!(refusals.0.lock().len(), MAX_COPIES);
    refusals.sweep(start + STREAK_GAP);
    assert!(refusals.0.lock().is_empty());
}
