//! A circuit breaker: its settings, and the pure parts that run it.
//!
//! A call that is to be reported gets a [`ticket`]. Its report is judged as an [`outcome`], and moves the [`record`]
//! that all replicas share. The [`sampler`] picks which calls get a ticket.

pub mod outcome;
pub mod record;
pub mod sampler;
mod streak;
pub mod ticket;
mod window;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use self::record::State;
use crate::time::Micros;

/// The name under which a breaker's decisions are reported. No rule can have it.
pub const RULE: &str = "(breaker)";
/// With nothing else to go by, a call that has had no answer for this long has failed.
pub const DEFAULT_PATIENCE: Micros = Micros::from_secs(10);

/// A part of the snapshot's stored format.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Breaker {
    pub window: Micros,
    pub minimum_calls: u32,
    pub error_percent: Option<u32>,
    pub slow_calls: Option<SlowCalls>,
    pub consecutive_errors: Option<u32>,
    pub error_count: Option<u32>,
    /// Ranges, with both ends.
    pub statuses: Vec<(u16, u16)>,
    pub grpc_codes: Vec<u8>,
    pub open_for: Micros,
    pub max_open_for: Micros,
    pub probes: u32,
    pub probe_timeout: Micros,
    pub ramp_up: Micros,
    pub switch: Switch,
    /// This and the next two are each proxy's to enforce.
    pub timeout: Option<Micros>,
    pub outliers: Option<Outliers>,
    pub pool: Option<Pool>,
    #[serde(default)]
    pub purpose: Purpose,
}

/// A meter is a breaker that is forced closed, and whose window gives a DegradePolicy its signal.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Purpose {
    #[default]
    Break,
    /// Counts checks, and needs no reports.
    MeterCalls,
    MeterResults,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SlowCalls {
    pub longer_than: Micros,
    pub percent: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Switch {
    #[default]
    Auto,
    ForcedOpen,
    ForcedClosed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Outliers {
    pub consecutive_errors: u32,
    pub eject_for: Micros,
    pub max_ejected_percent: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Pool {
    pub connections: Option<u32>,
    pub pending_requests: Option<u32>,
    pub requests: Option<u32>,
}

impl Switch {
    /// The state that calls meet.
    pub fn over(self, state: State) -> State {
        match self {
            Self::Auto => state,
            Self::ForcedOpen => State::Open,
            Self::ForcedClosed => State::Closed,
        }
    }
}

impl Breaker {
    /// How long a call may go with no answer before it is taken to have hung: the longest time that the policy names.
    pub fn patience(&self) -> Micros {
        let named = [self.timeout, self.slow_calls.map(|slow| slow.longer_than)].into_iter().flatten();
        named.fold(self.probe_timeout.max(DEFAULT_PATIENCE), Micros::max)
    }

    pub fn is_slow(&self, wait: Micros) -> bool {
        self.slow_calls.is_some_and(|slow| wait > slow.longer_than)
    }
}
