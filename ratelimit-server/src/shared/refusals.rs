//! The counters of checks that Redis has refused, so that a flood need not reach it.
//!
//! It is counters that are kept, not answers. So a raised limit or the passing of time shows at once. Other replicas'
//! spending only makes a refusal more true. Their refunds show within [`MAX_AGE`].

use std::time::{Duration, Instant};

use foldhash::HashMap;
use parking_lot::Mutex;
use smallvec::SmallVec;
use weir_engine::counter::Counter;
use weir_engine::digest::CounterId;
use weir_engine::fairness::NamespaceId;
use weir_engine::limit::Moment;
use weir_engine::step::{self, Action, Charge, Outcome};
use weir_engine::time::Micros;

pub(crate) const MAX_AGE: Duration = Duration::from_millis(20);
/// A copy is good for this fraction of the time for which its counter has been refusing. A limit that is only now and
/// then full is therefore always asked about.
const AGE_PER_STREAK: u32 = 4;
const STREAK_GAP: Duration = Duration::from_secs(1);
/// Old copies serve only to keep a key refused when Redis is lost, and are kept until their counter expires.
const MAX_COPIES: usize = 50_000;

/// A counter as Redis had it, no sooner than `asked_at`.
pub(super) struct Sighting {
    pub counter: Counter,
    pub store_time: Micros,
    pub asked_at: Instant,
}

struct Copy {
    sighting: Sighting,
    namespace_id: NamespaceId,
    refusing_since: Option<Instant>,
    /// Whether a check has gone to Redis to renew this.
    is_renewing: bool,
}

#[derive(Default)]
pub(super) struct Refusals(Mutex<HashMap<CounterId, Copy>>);

impl Sighting {
    /// Gives the charges on this counter the outcomes that they would have at `at`, in a check that is refused.
    pub fn judge(&self, same: &mut [Charge], patience: Micros, at: Instant) {
        let now = self.store_time + at.saturating_duration_since(self.asked_at).into();
        let (moment, mut counter) = (Moment { now, utc_offset: 0, patience, lease_tag: 0 }, self.counter.clone());
        step::test(&mut counter, same, moment);
        step::spend(&mut counter, same, moment, |_| false);
    }
}

impl Refusals {
    /// Whether fresh copies of all of a check's counters refuse it. If so, its outcomes are filled in.
    pub fn refuse(&self, charges: &mut [Charge], patience: Micros, now: Instant) -> bool {
        let mut copies = self.0.lock();
        let age = |copy: &Copy| now.saturating_duration_since(copy.sighting.asked_at);
        let is_known = |charge: &Charge| copies.get(&charge.counter).is_some_and(|copy| age(copy) < MAX_AGE);
        if !charges.iter().all(|charge| charge.action == Action::Take && is_known(charge)) {
            return false;
        }
        let mut is_sure = false;
        for same in charges.chunk_by_mut(|a, b| a.counter == b.counter) {
            let Some(copy) = copies.get_mut(&same[0].counter) else { continue };
            copy.sighting.judge(same, patience, now);
            if let Some(since) = copy.refusing_since.filter(|_| same.iter().any(|it| it.refuses() && !it.shadow)) {
                let life = (copy.sighting.asked_at.saturating_duration_since(since) / AGE_PER_STREAK).min(MAX_AGE);
                // One check goes ahead of the others, so that they do not all go when the copy expires.
                let renews = age(copy) > life * 3 / 4 && !std::mem::replace(&mut copy.is_renewing, true);
                is_sure |= age(copy) < life && !renews;
            }
        }
        if !is_sure {
            for charge in charges {
                charge.outcome = Outcome::default();
            }
        }
        is_sure
    }

    /// For when Redis cannot be asked: whether a copy of any age refuses this charge. If so, its outcome is filled in.
    pub fn still_refuses(&self, charge: &mut Charge, patience: Micros, now: Instant) -> bool {
        let mut judged = [charge.clone()];
        if let Some(copy) = self.0.lock().get(&charge.counter) {
            copy.sighting.judge(&mut judged, patience, now);
        }
        let refuses = charge.action == Action::Take && !charge.limit.takes_slots() && judged[0].refuses();
        if refuses {
            charge.outcome = judged[0].outcome;
        }
        refuses
    }

    pub fn remember(&self, charges: &[Charge], mut sightings: HashMap<CounterId, Sighting>) {
        let mut refusing: SmallVec<_, 4> = charges.iter().filter(|it| it.refuses()).map(|it| it.counter).collect();
        refusing.sort_unstable();
        let mut copies = self.0.lock();
        for &Charge { counter: id, namespace_id, .. } in charges {
            let Some(sighting) = sightings.remove(&id) else { continue };
            let (old, at) = (copies.get(&id), sighting.asked_at);
            if old.map_or(copies.len() < MAX_COPIES, |old| old.sighting.asked_at <= at) {
                let streak =
                    old.filter(|old| at - old.sighting.asked_at < STREAK_GAP).and_then(|old| old.refusing_since);
                let refusing_since = refusing.binary_search(&id).is_ok().then(|| streak.unwrap_or(at));
                copies.insert(id, Copy { sighting, namespace_id, refusing_since, is_renewing: false });
            }
        }
    }

    /// Drops the copies that these charges, which have run, show to be wrong.
    pub fn correct(&self, charges: &[Charge]) {
        let mut copies = self.0.lock();
        for charge in charges.iter().filter(|it| it.action != Action::Take || it.is_spent()) {
            match copies.get_mut(&charge.counter) {
                Some(_) if charge.action != Action::Take || charge.limit.takes_slots() => {
                    _ = copies.remove(&charge.counter);
                }
                // A flood goes on past the requests that a refill lets in, and so does its streak.
                Some(copy) if copy.refusing_since.is_some() => copy.sighting.counter = Counter::default(),
                _ => {}
            }
        }
    }

    pub fn sweep(&self, now: Instant) {
        let mut copies = self.0.lock();
        let mut counts = HashMap::<_, usize>::default();
        for copy in copies.values() {
            *counts.entry(copy.namespace_id).or_default() += 1;
        }
        // When the cache is half full, only the namespaces with more than an equal share lose their old copies.
        let share = if copies.len() > MAX_COPIES / 2 { MAX_COPIES / 2 / counts.len() } else { MAX_COPIES };
        copies.retain(|_, Copy { sighting, namespace_id, .. }| {
            let remaining = Duration::from(sighting.counter.expires() - sighting.store_time);
            let retention = if counts[namespace_id] > share { STREAK_GAP / 4 } else { remaining.max(STREAK_GAP) };
            now.saturating_duration_since(sighting.asked_at) < retention
        });
    }
}

#[cfg(test)]
mod tests;
