//! What a replay found. In JSON, these are the fields that scripts read.

use serde::Serialize;
use weir_engine::breaker::record::Transition;
use weir_engine::time::Micros;
use weir_page::count;

use crate::log::Unreadable;

/// A timeline has at most this many steps.
const STEPS: u64 = 480;

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Outcome {
    pub lines: u64,
    pub requests: u64,
    /// The requests that were for a policy's target.
    pub targeted: u64,
    /// By a limit or by a breaker.
    pub refused: u64,
    #[serde(rename = "spanMicros")]
    pub span: (Micros, Micros),
    pub rules: Vec<RuleOutcome>,
    pub breakers: Vec<BreakerOutcome>,
    pub targets: Vec<TargetUse>,
    pub unreadable: Vec<Skipped>,
    /// Where the replay may differ from a live run.
    pub notes: Vec<String>,
    #[serde(skip)]
    pub(crate) timeline: Timeline,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct RuleOutcome {
    pub policy: String,
    pub rule: String,
    pub matched: u64,
    pub refused: u64,
    /// The most refused first.
    pub refused_keys: Vec<RefusedKey>,
    pub limits: Vec<Advice>,
    #[serde(skip)]
    pub(crate) timeline: Timeline,
}

#[derive(Serialize)]
pub struct RefusedKey {
    /// Masked, if it may be a secret.
    pub key: String,
    pub refused: u64,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Advice {
    pub limit: String,
    pub keys: u64,
    /// The most that one key asked for in one period, or had in flight.
    pub peak: u64,
    /// The peak and a fifth more, which would refuse nobody.
    pub suggested: String,
    /// The same for 99 keys in 100, if that is less.
    pub suggested_for_most: Option<String>,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct BreakerOutcome {
    pub policy: String,
    pub calls: u64,
    pub errors: u64,
    pub refused: u64,
    pub trips: u64,
    /// At most a thousand: the first ones, and the last.
    pub transitions: Vec<Transition>,
    /// Of any window with enough calls, had the breaker stayed closed.
    pub peak_error_percent: u64,
    pub p99_micros: Micros,
    /// What would have kept it closed.
    pub suggested: String,
    #[serde(skip)]
    pub(crate) timeline: Timeline,
}

#[derive(Serialize)]
pub struct TargetUse {
    pub target: String,
    pub hosts: String,
    pub requests: u64,
}

#[derive(Serialize)]
pub struct Skipped {
    pub cause: String,
    pub lines: u64,
    /// The log and the number of the first such line. Its text may hold a secret, and is not shown.
    pub first: String,
    #[serde(skip)]
    pub(crate) kind: Unreadable,
}

impl std::fmt::Display for Skipped {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let more = if self.lines > 1 { format!(", and {} more like it", count(self.lines - 1)) } else { String::new() };
        write!(f, "Not read: {}{more}: {}.", self.first, self.cause)
    }
}

/// Two counts over time, in steps of a second that double as the log goes on.
#[derive(Clone, Default)]
pub(crate) struct Timeline {
    doublings: u32,
    steps: Vec<[u32; 2]>,
}

impl Timeline {
    /// `offset` is from the first request.
    pub fn add(&mut self, offset: Micros, is_bad: bool) {
        let count = &mut self.reach(offset)[usize::from(is_bad)];
        *count = count.saturating_add(1);
    }

    fn reach(&mut self, offset: Micros) -> &mut [u32; 2] {
        let second = offset.0 / Micros::SECOND.0;
        while second >> self.doublings >= STEPS {
            let sum =
                |pair: &[[u32; 2]]| [0, 1].map(|line| pair.iter().fold(0, |sum, it| it[line].saturating_add(sum)));
            (self.steps, self.doublings) = (self.steps.chunks(2).map(sum).collect(), self.doublings + 1);
        }
        let index = usize::try_from(second >> self.doublings).unwrap_or_default();
        self.steps.resize(self.steps.len().max(index + 1), [0; 2]);
        &mut self.steps[index]
    }

    /// Each count by the second, over a log of this length.
    pub fn rates(&self, length: Micros) -> [Vec<f64>; 2] {
        let mut whole = self.clone();
        whole.reach(length);
        let seconds = (1_u64 << whole.doublings) as f64;
        [0, 1].map(|line| whole.steps.iter().map(|step| f64::from(step[line]) / seconds).collect())
    }
}
