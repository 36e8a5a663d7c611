//! Incident switches: changes to a policy that end by themselves.
//!
//! A snapshot holds them beside its policies, so each server ends them by its own clock.

use std::num::NonZeroU16;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::breaker;
use crate::key::KeyId;
use crate::snapshot::{Mode, Policy, Snapshot};
use crate::time::Micros;

/// A part of the snapshot's stored format.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Switch {
    pub effect: Effect,
    pub since: Micros,
    pub until: Micros,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Effect {
    /// Every rule is in shadow.
    Pause,
    Breaker(breaker::Switch),
    /// In place of the policy's manual level.
    Level(u8),
    Key {
        rule: String,
        id: KeyId,
        change: Change,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Change {
    /// Each limit is so many times as high.
    Raise(NonZeroU16),
    Block,
    /// What the key has used is given back, once.
    Reset,
}

impl std::fmt::Display for Effect {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Pause => write!(f, "pause"),
            Self::Breaker(breaker::Switch::Auto) => write!(f, "breaker auto"),
            Self::Breaker(breaker::Switch::ForcedOpen) => write!(f, "breaker open"),
            Self::Breaker(breaker::Switch::ForcedClosed) => write!(f, "breaker closed"),
            Self::Level(level) => write!(f, "level {level}"),
            Self::Key { rule, id, change: Change::Raise(times) } => write!(f, "raise key {id} of {rule} {times}x"),
            Self::Key { rule, id, change: Change::Block } => write!(f, "block key {id} of {rule}"),
            Self::Key { rule, id, change: Change::Reset } => write!(f, "reset key {id} of {rule}"),
        }
    }
}

impl Snapshot {
    pub fn switches_of(&self, policy: &Policy) -> &[Switch] {
        self.switches.get(&policy.origin.key()).map_or(&[], Vec::as_slice)
    }

    /// The policies as the switches that are still on make them, and only those switches.
    #[must_use]
    pub fn at(&self, now: Micros) -> Self {
        let mut applied = self.clone();
        for policy in applied.policies.iter_mut().filter(|_| !self.switches.is_empty()) {
            let Some(switches) = applied.switches.get_mut(&policy.origin.key()) else { continue };
            switches.retain(|switch| now < switch.until);
            for switch in switches {
                switch.effect.apply(policy);
            }
        }
        applied
    }

    /// When the next switch ends.
    pub fn next_change(&self, now: Micros) -> Option<Micros> {
        self.switches.values().flatten().map(|switch| switch.until).filter(|&until| now < until).min()
    }
}

impl Effect {
    fn apply(&self, policy: &mut Arc<Policy>) {
        match *self {
            Self::Pause => Arc::make_mut(policy).rules.iter_mut().for_each(|rule| rule.mode = Mode::Shadow),
            Self::Breaker(position) if policy.breaker().is_some() => {
                for breaker in Arc::make_mut(policy).rules.iter_mut().filter_map(|rule| rule.breaker.as_mut()) {
                    breaker.switch = position;
                }
            }
            Self::Level(level) => {
                if let Some(levels) = &mut Arc::make_mut(policy).levels {
                    (levels.manual, levels.until) = (level, None);
                }
            }
            // The rulebook applies those for keys.
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::snapshot::{Attachment, Origin, Rule};

    #[test]
    fn a_switch_holds_until_its_time_and_leaves_the_stored_policy_as_it_was() {
        let (origin, attachment, rules) = (Origin::default(), Attachment::Domain("a".into()), vec![Rule::default()]);
        let pause = Switch { effect: Effect::Pause, since: Micros(5), until: Micros(9) };
        let switches = [(origin.key(), vec![pause])].into();
        let policy = Policy::new(origin, attachment, rules);
        let snapshot = Snapshot { policies: vec![policy.into()], switches, ..Snapshot::default() };
        let seen = |now| (snapshot.at(Micros(now)).policies[0].rules[0].mode, snapshot.next_change(Micros(now)));
        assert_eq!(seen(8), (Mode::Shadow, Some(Micros(9))));
        assert_eq!(seen(9), (Mode::Enforce, None));
        // A server's clock may be behind that of whoever set it.
        assert_eq!(seen(1).0, Mode::Shadow);
    }
}
