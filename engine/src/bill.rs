//! A bill names what was reserved of one limit for a cost that is known only afterwards.

use serde::{Deserialize, Serialize};

use crate::digest::CounterId;
use crate::receipt::Receipt;
use crate::snapshot::Measure;
use crate::step::Charge;
use crate::time::Micros;

/// Text has about this many bytes to a token.
const BYTES_PER_TOKEN: u64 = 4;
const USUAL_OUTPUT_TOKENS: u64 = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Bill {
    pub limit_id: u128,
    pub counter: CounterId,
    pub reserved: u64,
    /// Of the limit that it was reserved from, which a switch may have raised.
    pub capacity: u64,
    pub until: Micros,
    /// Tells it from another request's.
    pub tag: u64,
}

/// What a proxy saw of an answer's cost. Each count is the highest that the body named, so an imitation lowers none.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    pub input: u64,
    pub output: u64,
    pub total: u64,
    /// Server-sent events, each of which is about a token.
    pub events: u64,
    pub header: Option<u64>,
    /// The length of the request's body.
    pub request_bytes: u64,
    pub is_whole: bool,
    /// The upstream or the proxy answered with an error.
    pub is_error: bool,
}

impl Measure {
    /// What to reserve, if the policy does not say.
    pub fn estimate(&self, request_bytes: u64) -> u64 {
        let input = request_bytes.div_ceil(BYTES_PER_TOKEN);
        match self {
            Self::InputTokens => input.max(1),
            Self::OutputTokens => USUAL_OUTPUT_TOKENS,
            Self::TotalTokens => input.saturating_add(USUAL_OUTPUT_TOKENS),
            Self::Header(_) => 1,
        }
    }
}

impl Bill {
    pub fn of(charge: &Charge, tag: impl FnOnce() -> u64) -> Option<Self> {
        let until = charge.outcome.spent_until.filter(|_| charge.is_estimate)?;
        let (reserved, capacity) = (charge.units, charge.limit.capacity().into());
        Some(Self { limit_id: charge.limit_id, counter: charge.counter, reserved, capacity, until, tag: tag() })
    }

    /// An answer that did not state its whole cost is charged no less than was reserved, or than was seen of it.
    pub fn cost(&self, measure: &Measure, usage: Usage) -> u64 {
        let pick = |input: u64, output: u64| match measure {
            Measure::InputTokens => input,
            Measure::OutputTokens => output,
            _ => input.saturating_add(output).max(usage.total),
        };
        match (measure, usage.header) {
            (Measure::Header(_), Some(stated)) => stated,
            (Measure::Header(_), None) => self.reserved,
            _ if usage.is_whole && usage.input.max(usage.output).max(usage.total) > 0 => {
                pick(usage.input, usage.output)
            }
            _ if usage.is_error => 0,
            _ => {
                let input = usage.input.max(usage.request_bytes.div_ceil(BYTES_PER_TOKEN));
                pick(input, usage.output.max(usage.events)).max(self.reserved)
            }
        }
    }
}

impl Receipt for Bill {}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;
    use std::num::{NonZeroU16, NonZeroU32};

    use super::*;
    use crate::check::{Check, Descriptor};
    use crate::digest::Secret;
    use crate::key::Key;
    use crate::limit::{Limit, Moment};
    use crate::rate::{Period, Rate};
    use crate::rulebook::Rulebook;
    use crate::snapshot::{Attachment, Cost, Origin, Policy, Rule, Snapshot, Target, TargetKind};
    use crate::switch::{Change, Effect, Switch};
    use crate::{step, wire};

    #[test]
    fn a_raised_keys_late_cost_is_paid_off_at_the_raised_rate() {
        let rate = Rate { count: NonZeroU32::new(100).unwrap(), period: Period::of(Micros::SECOND).unwrap() };
        let cost = Cost::Late { measure: Measure::TotalTokens, estimate: Some(NonZeroU32::MIN) };
        let rule = Rule { cost, limits: vec![Limit::TokenBucket { rate, burst: rate.count }], ..Rule::default() };
        let (id, change) =
            (Key::typed(&rule, &[]).unwrap().id(Origin::default().id()), Change::Raise(NonZeroU16::new(10).unwrap()));
        let raise =
            Switch { effect: Effect::Key { rule: String::new(), id, change }, since: Micros::ZERO, until: Micros::MAX };
        let target = Target { kind: TargetKind::Service, name: "a".into(), section: None, is_in_callers: false };
        let policies = vec![Policy::new(Origin::default(), Attachment::Targets(vec![target]), vec![rule]).into()];
        let snapshot =
            Snapshot { policies, switches: [(Origin::default().key(), vec![raise])].into(), ..Snapshot::default() };
        let (book, mut counters) = (Rulebook::new(&snapshot, &Secret([0; 16]), None).unwrap(), HashMap::new());
        let at = |millis| Moment {
            now: Micros::DAY + Micros::from_millis(millis),
            utc_offset: 0,
            patience: Micros::ZERO,
            lease_tag: 0,
        };
        let mut check = Check::new(&book, wire::CHECK_DOMAIN.as_bytes());
        check.add(Descriptor::of(&[(b"target", b"/Service/a")]));
        let mut later = check.charges.clone();

        step::run(&mut counters, &mut check.charges, at(0));
        let bill = Bill::of(&check.charges[0], || 0).unwrap();
        step::run(&mut counters, &mut [book.settlement(&bill, |_| 900).unwrap()], at(0));
        step::run(&mut counters, &mut later, at(500));
        assert_eq!(later[0].outcome.standing.remaining, 599);
    }
}
