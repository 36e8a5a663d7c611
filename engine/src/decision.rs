//! Reads the answer from charges that have been through the step.

use std::cmp::Reverse;

use crate::limit::Fit;
use crate::step::{self, Action, Charge, Fault};
use crate::time::Micros;

/// The answer to one call.
#[derive(Clone, Copy, Debug)]
pub struct Decision<'a> {
    pub verdict: Verdict,
    /// The enforced charge that speaks for the answer: the one that refuses for longest, or has least left.
    pub decisive: Option<&'a Charge>,
    /// The shadow charge that would have refused, if any.
    pub shadow: Option<&'a Charge>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Allow { wait: Micros },
    Refuse(Refusal),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// After this long every limit has room, absent other traffic.
    OverLimit {
        retry_after: Micros,
    },
    /// The cost is more than a limit can ever hold, so waiting is of no use.
    TooCostly,
    Fault(Fault),
}

impl<'a> Decision<'a> {
    pub fn of(charges: &'a [Charge]) -> Self {
        let decisive = tightest(charges.iter().filter(|charge| !charge.shadow));
        let refusal = decisive.and_then(|charge| match (charge.action, charge.outcome.fit) {
            (Action::Refuse(fault), _) => Some(Refusal::Fault(fault)),
            (_, Fit::Never) => Some(Refusal::TooCostly),
            (_, Fit::Later { retry_after }) => Some(Refusal::OverLimit { retry_after }),
            (_, Fit::Now { .. }) => None,
        });
        Self {
            verdict: refusal.map_or_else(|| Verdict::Allow { wait: step::wait(charges) }, Verdict::Refuse),
            decisive,
            shadow: tightest(charges.iter().filter(|charge| charge.shadow && charge.refuses())),
        }
    }
}

/// The charge that a caller most needs to hear of. An enforced one comes before any in shadow.
pub fn tightest<'a>(charges: impl Iterator<Item = &'a Charge>) -> Option<&'a Charge> {
    charges.filter(|charge| charge.action != Action::Skip).max_by_key(|charge| {
        let blocked_for = match charge.outcome.fit {
            Fit::Now { .. } => Micros::ZERO,
            Fit::Later { retry_after } => retry_after,
            Fit::Never => Micros::MAX,
        };
        let standing = charge.outcome.standing;
        // Ties go by position: the step may order the charges by their digests.
        let position = Reverse((charge.rule, charge.descriptor, charge.limit.capacity()));
        (!charge.shadow, blocked_for, Reverse(standing.remaining), standing.reset, position)
    })
}
