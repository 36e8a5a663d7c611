//! The replay's counters, and beside each, what its key asked for with no limit in the way.

use std::collections::BTreeMap;
use std::num::NonZeroU32;

use foldhash::HashMap;
use weir_engine::counter::Counter;
use weir_engine::digest::CounterId;
use weir_engine::limit::{Limit, MAX_WAIT, Moment};
use weir_engine::rate::{Period, Rate};
use weir_engine::step::{self, Action, Charge, Counters};
use weir_engine::time::Micros;

use crate::Advice;

/// Past this many keys, those that are idle are forgotten. One that comes back then counts as another.
const MANY_KEYS: usize = 1_000_000;

#[derive(Default)]
struct Key {
    counter: Counter,
    demand: Counter,
    peak: u32,
    /// Into the store's limits.
    limit: usize,
}

struct Peaks {
    rule: usize,
    limit: Limit,
    /// How many keys had each peak.
    keys: BTreeMap<u32, u64>,
}

#[derive(Default)]
pub(super) struct Store {
    keys: HashMap<CounterId, Key>,
    limits: Vec<Peaks>,
    by_id: HashMap<u128, usize>,
    kept_by_last_sweep: usize,
}

impl Counters for Store {
    fn update(&mut self, id: CounterId, change: impl FnOnce(&mut Counter)) {
        match self.keys.get_mut(&id) {
            Some(key) => change(&mut key.counter),
            // Only for a charge that touches no counter.
            None => change(&mut Counter::default()),
        }
    }
}

impl Store {
    /// This also makes room for the charges' counters.
    pub fn note_demand(&mut self, charges: &[Charge], moment: Moment) {
        if self.keys.len() >= MANY_KEYS.max(2 * self.kept_by_last_sweep) {
            self.sweep(moment.now);
        }
        for charge in charges.iter().filter(|charge| charge.action == Action::Take) {
            let key = self.keys.entry(charge.counter).or_insert_with(|| {
                let limit = *self.by_id.entry(charge.limit_id).or_insert_with(|| {
                    self.limits.push(Peaks { rule: charge.rule, limit: charge.limit, keys: BTreeMap::new() });
                    self.limits.len() - 1
                });
                Key { limit, ..Key::default() }
            });
            // A bucket whose rate and burst are the peak of a sliding window has room for all that the window saw.
            let meter = match suggestible(charge.limit) {
                Limit::TokenBucket { rate, .. } | Limit::LeakyBucket { rate, .. } => Limit::SlidingWindow { rate },
                other => other,
            };
            let mut asked = [Charge { limit: meter.with_counts(|_| NonZeroU32::MAX), ..charge.clone() }];
            step::run(&mut key.demand, &mut asked, moment);
            key.peak = key.peak.max(u32::MAX - asked[0].outcome.standing.remaining);
        }
    }

    fn sweep(&mut self, now: Micros) {
        for (_, key) in self.keys.extract_if(|_, key| key.counter.expires().max(key.demand.expires()) <= now) {
            *self.limits[key.limit].keys.entry(key.peak).or_default() += 1;
        }
        self.kept_by_last_sweep = self.keys.len();
    }

    /// By rule.
    pub fn advise(&mut self) -> HashMap<usize, Vec<Advice>> {
        self.sweep(Micros::MAX);
        let mut all = HashMap::<_, Vec<_>>::default();
        for Peaks { rule, limit: written, keys: peaks } in &self.limits {
            let (keys, peak) = (peaks.values().sum::<u64>(), peaks.keys().next_back().copied().unwrap_or_default());
            let mut spared = keys / 100;
            let usual =
                peaks.iter().rev().find(|&(_, &count)| spared.checked_sub(count).map(|it| spared = it).is_none());
            let suggest = |peak| suggestible(*written).with_counts(|_| with_margin(peak)).to_string();
            let for_most = usual.map(|(&usual, _)| suggest(usual)).filter(|text| *text != suggest(peak));
            all.entry(*rule).or_default().push(Advice {
                limit: written.to_string(),
                keys,
                peak: peak.into(),
                suggested: suggest(peak),
                suggested_for_most: for_most,
            });
        }
        all
    }
}

/// A whole period's requests may come at once, so a queue must let them wait for that long.
fn suggestible(limit: Limit) -> Limit {
    let Limit::LeakyBucket { rate, max_wait } = limit else { return limit };
    let longest = rate.period.length().min(MAX_WAIT);
    let rate = Rate { period: Period::of(longest).unwrap_or(rate.period), ..rate };
    Limit::LeakyBucket { rate, max_wait: longest.max(max_wait) }
}

/// A fifth more, rounded up to two digits.
fn with_margin(peak: u32) -> NonZeroU32 {
    let wanted = (u64::from(peak) * 6).div_ceil(5).max(1);
    let rounded = wanted.next_multiple_of(10_u64.pow(wanted.ilog10().saturating_sub(1)));
    u32::try_from(rounded).ok().and_then(NonZeroU32::new).unwrap_or(NonZeroU32::MAX)
}
