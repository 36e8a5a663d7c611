//! What switches do to single keys of one rule.

use std::num::{NonZeroU16, NonZeroU32};

use foldhash::HashMap;

use crate::digest::{CounterId, Digest};
use crate::key::KeyId;
use crate::limit::{Limit, MAX_UNITS};
use crate::rate::{Period, Rate};
use crate::snapshot::FailureMode;
use crate::step::{Action, Charge, Outcome};
use crate::switch::{Change, Effect, Switch};

#[derive(Clone, Copy, Default)]
pub(crate) struct Override {
    pub times: Option<NonZeroU16>,
    pub is_blocked: bool,
    /// A limit of one for as long as the switch lasts, and its counter.
    pub reset: Option<(Limit, CounterId)>,
}

/// Whichever replica spends `claim` runs `refunds`. So a reset happens once, on any store and through restarts.
pub struct Reset {
    pub claim: Charge,
    pub refunds: Vec<Charge>,
}

/// `rule` is the rule's name and digest.
pub(crate) fn of_rule(switches: &[Switch], (name, digest): (&str, Digest)) -> HashMap<KeyId, Override> {
    let mut all = HashMap::<_, Override>::default();
    for switch in switches {
        let Effect::Key { rule, id, change } = &switch.effect else { continue };
        if rule == name {
            let known = all.entry(*id).or_default();
            match change {
                Change::Raise(times) => known.times = Some(*times),
                Change::Block => known.is_blocked = true,
                Change::Reset => {
                    let counter = CounterId(digest.and(id.to_string()).and(switch.since.0.to_be_bytes()).finish());
                    let once = |period| Limit::SlidingWindow { rate: Rate { count: NonZeroU32::MIN, period } };
                    known.reset = Period::of(switch.until - switch.since).map(|period| (once(period), counter));
                }
            }
        }
    }
    all
}

impl Reset {
    /// Slots are held by requests that are still under way, and stay.
    pub(crate) fn new((limit, counter): (Limit, CounterId), charges: &[Charge]) -> Option<Self> {
        let plain = |charge: &Charge| Charge {
            is_estimate: false,
            shadow: false,
            failure_mode: FailureMode::Deny,
            outcome: Outcome::default(),
            ..charge.clone()
        };
        let claim =
            Charge { counter, limit_id: counter.0, limit, action: Action::Take, units: 1, ..plain(charges.first()?) };
        let refund = |charge| Charge { action: Action::Refund, units: MAX_UNITS, ..plain(charge) };
        Some(Self { claim, refunds: charges.iter().filter(|it| !it.limit.takes_slots()).map(refund).collect() })
    }
}
