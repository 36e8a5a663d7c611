//! A DegradePolicy in the snapshot, and the level that it has reached.

use serde::{Deserialize, Serialize};

use crate::breaker::record::Tally;
use crate::snapshot::Response;
use crate::time::Micros;

/// A share of fewer calls than this says too little.
const MINIMUM_CALLS: u64 = 20;
/// The most by which relapses stretch `recoverAfter` is two to this power.
const MAX_RELAPSES: u32 = 3;
/// A level that is still needed is noted only this often, since each note is a write.
const NEED_STEP: Micros = Micros::from_millis(250);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Levels {
    pub manual: u8,
    pub until: Option<Micros>,
    pub escalations: Vec<Escalation>,
    pub recover_after: Micros,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Escalation {
    pub level: u8,
    pub signal: Signal,
    /// As the user wrote it, for status.
    pub cause: String,
}

/// A meter is the policy's rule of that name.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Signal {
    Meter(String, Threshold),
    BreakerOpen(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Threshold {
    Calls(u64),
    /// Over one call in a hundred is slow.
    P99,
    ErrorPercent(u32),
}

impl Threshold {
    pub fn is_passed(self, tally: Tally) -> bool {
        match self {
            Self::Calls(most) => tally.calls > most,
            _ if tally.calls < MINIMUM_CALLS => false,
            Self::P99 => tally.slow > 1 && tally.slow * 100 > tally.calls,
            Self::ErrorPercent(most) => tally.errors * 100 > tally.calls * u64::from(most),
        }
    }
}

/// What one of its rules does.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Role {
    Protect,
    Relieve(Relief),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Relief {
    pub level_at_least: Option<u8>,
    pub events: Vec<Trigger>,
    pub fallbacks: Vec<Fallback>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
pub enum Trigger {
    BreakerOpen,
    RateLimited,
    UpstreamError,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum Fallback {
    Stale { max_age: Micros },
    Respond { response: Response, grpc_code: Option<u8> },
    Reroute { to: Detour, model: Option<String> },
    Signal,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Detour {
    pub namespace: String,
    pub service: String,
    pub port: u16,
}

/// How the answer and the proxy's route name it.
impl std::fmt::Display for Detour {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}/{}:{}", self.namespace, self.service, self.port)
    }
}

impl Relief {
    /// The longest that any of its fallbacks keeps a reply, if one does.
    pub fn keeps_for(&self) -> Option<Micros> {
        self.fallbacks
            .iter()
            .filter_map(|it| if let Fallback::Stale { max_age } = it { Some(*max_age) } else { None })
            .max()
    }
}

/// The level that signals have raised. In Redis it is a stored format.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Raised {
    pub level: u8,
    pub cause: String,
    /// When a signal last asked for this level, or when it stepped down to it.
    needed: Micros,
    stepped_down: Option<Micros>,
    /// How often in a row stepping down has brought the trouble back. Each time doubles the calm that is waited for.
    relapses: u32,
}

impl Raised {
    /// `demand` is the highest escalation whose signal holds.
    pub fn advance(&mut self, levels: &Levels, demand: Option<&Escalation>, now: Micros) {
        let calm = Micros(levels.recover_after.0 << self.relapses.min(MAX_RELAPSES));
        match demand.filter(|demand| demand.level >= self.level) {
            _ if levels.escalations.is_empty() => *self = Self::default(),
            Some(demand) if demand.level > self.level => {
                if let Some(at) = self.stepped_down.take() {
                    self.relapses = if now - at < calm { (self.relapses + 1).min(MAX_RELAPSES) } else { 0 };
                }
                (self.level, self.needed) = (demand.level, now);
                self.cause.clone_from(&demand.cause);
            }
            Some(demand) if now - self.needed >= NEED_STEP => {
                self.needed = now;
                self.cause.clone_from(&demand.cause);
            }
            None if self.level > 0 && now - self.needed >= calm => {
                (self.level, self.needed, self.stepped_down) = (self.level - 1, now, Some(now));
            }
            _ => {}
        }
    }

    /// The level in force, and why.
    pub fn with_manual<'a>(&'a self, levels: &Levels, now: Micros) -> (u8, &'a str) {
        let manual = if levels.until.is_none_or(|until| now < until) { levels.manual } else { 0 };
        match manual.max(self.level) {
            0 => (0, ""),
            level if level == manual => (level, "manual"),
            level => (level, &self.cause),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The level after each second. `is_troubled` gets the second, and the level before it.
    fn trace(seconds: u64, is_troubled: impl Fn(u64, u8) -> bool) -> String {
        let demand = Escalation { level: 2, signal: Signal::BreakerOpen(String::new()), cause: String::new() };
        let levels =
            Levels { manual: 0, until: None, escalations: vec![demand.clone()], recover_after: Micros::from_secs(3) };
        let mut raised = Raised::default();
        let step = |second| {
            let demand = is_troubled(second, raised.level).then_some(&demand);
            raised.advance(&levels, demand, Micros::DAY + Micros::from_secs(second));
            raised.level.to_string()
        };
        (0..seconds).map(step).collect()
    }

    #[test]
    fn calm_steps_down_one_level_at_a_time() {
        assert_eq!(trace(12, |second, _| (1..4).contains(&second)), "022222111000");
    }

    #[test]
    fn trouble_that_shedding_hides_is_tried_for_less_and_less_often() {
        assert_eq!(trace(25, |_, level| level < 2), "2221222222122222222222212");
    }
}
