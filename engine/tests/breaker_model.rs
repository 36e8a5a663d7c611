//! A breaker's record on a fake clock, under reports that are lost, late, repeated and out of order.
#![cfg(test)]

use std::collections::HashSet;

use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;
use weir_engine::breaker::outcome::Outcome;
use weir_engine::breaker::record::{Cause, Context, Event, Gate, Record, State};
use weir_engine::breaker::ticket::Ticket;
use weir_engine::breaker::{Breaker, Purpose, Switch};
use weir_engine::time::Micros;

const GOOD: Outcome = Outcome { counts: true, is_answered: true, ..Outcome::VOID };
const BAD: Outcome = Outcome { failed: true, ..GOOD };
const BEGUN: Outcome = Outcome { counts: false, is_over: false, ..GOOD };
const GIVEN_UP: Outcome = Outcome { is_still_owed: true, ..Outcome::VOID };

#[derive(Clone)]
struct World {
    breaker: Breaker,
    record: Record,
    now: Micros,
    is_partial: bool,
}

impl World {
    fn new(probes: u32, is_partial: bool) -> Self {
        let breaker = Breaker {
            purpose: Purpose::Break,
            window: Micros::from_secs(10),
            minimum_calls: 4,
            error_percent: Some(50),
            slow_calls: None,
            consecutive_errors: None,
            error_count: None,
            statuses: Vec::new(),
            grpc_codes: Vec::new(),
            open_for: Micros::from_secs(2),
            max_open_for: Micros::from_secs(9),
            probes,
            probe_timeout: Micros::from_secs(3),
            ramp_up: Micros::ZERO,
            switch: Switch::Auto,
            timeout: None,
            outliers: None,
            pool: None,
        };
        Self { breaker, record: Record::default(), now: Micros::DAY, is_partial }
    }

    fn with<T>(&mut self, work: impl FnOnce(&mut Record, Context) -> T) -> T {
        work(
            &mut self.record,
            Context {
                breaker: &self.breaker,
                now: self.now,
                is_partial: self.is_partial,
                lag: Micros::from_millis(75),
            },
        )
    }

    fn wait(&mut self, time: Micros) {
        self.now = self.now + time;
        self.with(Record::advance);
    }

    /// A call's ticket, unless it is refused.
    fn call(&mut self) -> Option<Ticket> {
        self.now = self.now + Micros(2);
        let ticket = self.with(|record, context| {
            let ordinary = Ticket { issued: context.now, weight: 1, watched: 1, ..Ticket::default() };
            match record.gate(context) {
                Gate::Pass(_) => Some(ordinary),
                Gate::Probe => record.claim(context).map(|issued| Ticket { issued, is_probe: true, ..ordinary }),
                Gate::Refuse { .. } => None,
            }
        })?;
        self.with(|record, context| record.apply(Event::Started(ticket, Micros::ZERO), context));
        self.now = self.now + Micros(2);
        Some(ticket)
    }

    fn report(&mut self, ticket: Ticket, outcome: Outcome) {
        self.with(|record, context| record.apply(Event::Reported(ticket, outcome, context.now), context));
    }

    fn calls(&mut self, outcomes: &[Outcome]) -> State {
        for &outcome in outcomes {
            let ticket = self.call().unwrap();
            self.report(ticket, outcome);
        }
        self.record.state()
    }

    fn last_cause(&self) -> Option<Cause> {
        self.record.transitions().last().map(|last| last.cause)
    }
}

#[derive(Clone, Debug)]
enum Step {
    /// With what its report will say, if it is ever delivered.
    Call(Outcome),
    /// One of the latest reports, which may have been delivered before.
    Deliver(Index, usize),
    Wait(u64),
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let outcome = prop::sample::select(vec![GOOD, GOOD, BAD, BAD, BAD, BEGUN, Outcome::VOID]);
    let step = prop_oneof![
        5 => outcome.prop_map(Step::Call),
        6 => (any::<Index>(), prop::sample::select(vec![1, 3, 100])).prop_map(|(index, reach)| Step::Deliver(index, reach)),
        1 => (0..4000_u64).prop_map(Step::Wait),
    ];
    prop::collection::vec(step, 1..300)
}

/// `judge` gets the world before and after each delivery, and what was delivered.
fn play(world: &mut World, steps: Vec<Step>, mut judge: impl FnMut(&World, &World, Ticket, Outcome)) {
    let mut reports = Vec::new();
    for step in steps {
        match step {
            Step::Call(outcome) => reports.extend(world.call().map(|ticket| (ticket, outcome))),
            Step::Deliver(..) if reports.is_empty() => {}
            Step::Deliver(index, reach) => {
                let (ticket, outcome) = reports[reports.len() - 1 - index.index(reports.len().min(reach))];
                world.wait(Micros(2));
                let before = world.clone();
                world.report(ticket, outcome);
                judge(&before, world, ticket, outcome);
            }
            Step::Wait(millis) => world.wait(Micros::from_millis(millis)),
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn whatever_became_of_the_reports_a_breaker_closes_once_its_upstream_is_well(
        steps in steps(), probes in 1..5_u32, is_partial: bool,
    ) {
        let mut world = World::new(probes, is_partial);
        play(&mut world, steps, |_, _, _, _| {});
        // No report that is still out ever comes. Lost probes time out, and then the longest open time passes.
        for time in [world.breaker.probe_timeout, world.breaker.max_open_for] {
            world.wait(time);
        }
        world.wait(world.breaker.max_open_for);
        for _ in 0..probes {
            prop_assert_ne!(world.calls(&[GOOD]), State::Open);
        }
        prop_assert_eq!(world.record.state(), State::Closed);
    }

    #[test]
    fn results_from_before_a_transition_and_our_own_refusals_never_move_it(
        steps in steps(), probes in 1..5_u32, is_partial: bool,
    ) {
        play(&mut World::new(probes, is_partial), steps, |before, after, ticket, outcome| {
            if before.record.transitions().any(|transition| transition.at > ticket.issued) {
                assert_eq!(before.record, after.record);
            }
            if outcome == Outcome::VOID {
                let gist = |it: &World| (it.record.state(), it.record.tally(&it.breaker, it.now));
                assert_eq!(gist(before), gist(after));
            }
        });
    }

    #[test]
    fn it_closes_only_when_that_many_different_probes_of_one_round_have_been_answered(steps in steps(), probes in 1..5_u32) {
        let mut answered = HashSet::new();
        play(&mut World::new(probes, false), steps, |before, after, ticket, outcome| {
            answered.extend((ticket.is_probe && outcome.is_answered && !outcome.failed).then_some(ticket.issued));
            if before.record.state() != State::Closed && after.record.state() == State::Closed {
                assert_eq!(answered.iter().filter(|&&issued| issued >= before.record.since()).count(), probes as usize);
            }
        });
    }

    #[test]
    fn a_round_has_no_more_probes_than_its_number_beside_those_given_back(steps in steps(), probes in 1..5_u32) {
        let mut world = World::new(probes, false);
        play(&mut world, steps, |_, _, _, _| {});
        if world.record.state() == State::Open {
            world.wait(world.breaker.max_open_for);
            let out: Vec<_> = (0..200).filter_map(|_| world.call()).collect();
            prop_assert_eq!(out.len(), probes as usize);
            world.report(out[0], Outcome::VOID);
            world.report(out[0], Outcome::VOID);
            prop_assert_eq!((0..200).filter_map(|_| world.call()).count(), 1);
        }
    }
}

#[test]
fn the_window_slides_and_a_trip_needs_the_minimum() {
    let mut world = World::new(1, false);
    assert_eq!(world.calls(&[BAD; 3]), State::Closed);
    world.wait(Micros::from_secs(6));
    let mut later = world.clone();
    assert_eq!(world.calls(&[GOOD]), State::Open);
    later.wait(Micros::from_secs(4));
    assert_eq!(later.calls(&[GOOD, GOOD, GOOD, BAD, BAD]), State::Closed);
    assert_eq!(later.calls(&[BAD]), State::Open);
}

#[test]
fn a_sampled_result_weighs_in_a_share_but_is_one_error() {
    let mut world = World::new(1, false);
    (world.breaker.error_count, world.breaker.consecutive_errors) = (Some(3), Some(3));
    for (weight, outcome, state) in [(100, GOOD, State::Closed), (99, BAD, State::Closed), (1, BAD, State::Open)] {
        let ticket = world.call().unwrap();
        world.report(Ticket { weight, ..ticket }, outcome);
        assert_eq!(world.record.state(), state);
    }
    assert_eq!(world.last_cause(), Some(Cause::ErrorPercent));
}

#[test]
fn errors_are_in_a_row_by_when_they_came_and_not_by_which_replica_told_first() {
    for (success_at, cause) in [(0, Some(Cause::ConsecutiveErrors)), (15, None)] {
        let mut world = World::new(1, false);
        (world.breaker.error_percent, world.breaker.consecutive_errors) = (None, Some(3));
        let (ticket, start) = (world.call().unwrap(), world.now);
        world.wait(Micros::from_millis(30));
        for (outcome, millis) in [(BAD, 10), (BAD, 20), (BAD, 30), (GOOD, success_at)] {
            let event = Event::Reported(ticket, outcome, start + Micros::from_millis(millis));
            world.with(|record, context| record.apply(event, context));
        }
        world.wait(Micros::from_millis(75));
        assert_eq!(world.last_cause(), cause);
    }
}

#[test]
fn only_an_upstream_that_answers_nothing_has_hung() {
    let mut world = World::new(1, false);
    let out: Vec<_> = (0..200).filter_map(|_| world.call()).collect();
    world.wait(Micros::from_millis(9990));
    let after = |reports: &[(usize, Outcome)]| {
        let mut world = world.clone();
        for &(index, outcome) in reports {
            world.report(out[index], outcome);
        }
        world.wait(Micros::SECOND);
        world.last_cause()
    };
    assert_eq!(after(&[]), Some(Cause::NoAnswer));
    assert_eq!(after(&[(0, GOOD)]), Some(Cause::NoAnswer));
    assert_eq!(after(&[(199, BEGUN)]), None);
    assert_eq!(after(&[(198, GOOD)]), None);
    assert_eq!(after(&(3..200).map(|index| (index, Outcome::VOID)).collect::<Vec<_>>()), None);
}

#[test]
fn a_replica_that_misses_reports_takes_only_calls_that_were_given_up_for_hung() {
    let mut world = World::new(1, false);
    let mut out: Vec<_> = (0..4).filter_map(|_| world.call()).collect();
    world.is_partial = true;
    out.extend((0..4).filter_map(|_| world.call()));
    let after = |reports: &[(usize, Outcome)], partial_in_turn: &[bool]| {
        let mut world = world.clone();
        for &(index, outcome) in reports {
            world.report(out[index], outcome);
        }
        for &is_partial in partial_in_turn {
            world.is_partial = is_partial;
            world.wait(Micros::from_secs(10));
        }
        world.last_cause()
    };
    let left = [2, 3, 4, 5].map(|index| (index, GIVEN_UP));
    assert_eq!(after(&[], &[true, false]), None);
    assert_eq!(after(&left[1..], &[true]), None);
    assert_eq!(after(&left, &[true]), Some(Cause::NoAnswer));
    assert_eq!(after(&[&left[..], &[(6, BEGUN)]].concat(), &[true]), None);
    assert_eq!(after(&[&[(6, BEGUN)], &left[..]].concat(), &[true]), None);
    assert_eq!(after(&left, &[false, true]), None);
}

#[test]
fn calls_that_a_replica_out_of_touch_let_pass_stand_in_for_the_probes_that_were_reported_to_it() {
    let mut fleet = World::new(2, false);
    let mut apart = fleet.clone();
    fleet.calls(&[BAD; 4]);
    let mut call_apart = |fleet: &World| {
        apart.now = apart.now.max(fleet.now);
        apart.call().unwrap()
    };
    let early = call_apart(&fleet);
    fleet.wait(fleet.breaker.open_for);
    assert_eq!((0..3).filter_map(|_| fleet.call()).count(), 2);
    let (first, second) = (call_apart(&fleet), call_apart(&fleet));
    let after = |reports: &[(Ticket, Outcome)]| {
        let mut fleet = fleet.clone();
        for &(ticket, outcome) in reports {
            fleet.report(ticket, outcome);
        }
        fleet.record.state()
    };
    assert_eq!(after(&[(first, GOOD), (second, GOOD)]), State::Closed);
    assert_eq!(after(&[(first, GOOD), (second, BAD)]), State::Open);
    assert_eq!(after(&[(first, GOOD), (first, GOOD), (early, GOOD), (second, BEGUN)]), State::HalfOpen);
}

#[test]
fn a_relapse_during_the_ramp_goes_on_doubling_and_a_later_trip_starts_afresh() {
    let mut world = World::new(1, false);
    world.breaker.ramp_up = Micros::MINUTE;
    for (calm, seconds) in [(Micros::ZERO, 2), (Micros::SECOND, 4), (Micros::SECOND, 8), (Micros::MINUTE, 2)] {
        world.wait(calm);
        world.calls(&[BAD; 4]);
        assert_eq!(world.record.open_until(&world.breaker), Some(world.now + Micros::from_secs(seconds)));
        world.wait(Micros::from_secs(seconds));
        assert_eq!(world.calls(&[GOOD]), State::Closed);
        assert_eq!(world.with(|record, context| record.gate(context)), Gate::Pass(100));
    }
}
