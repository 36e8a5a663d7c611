//! Moves the fleet's records: each replica applies its own news to the latest one, and stores that unless another has
//! got there first.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures::future::join_all;
use weir_engine::breaker::Breaker;
use weir_engine::breaker::outcome::Outcome;
use weir_engine::breaker::record::{Context, Event, Record};
use weir_engine::time::Micros;

use super::live::{Claim, Live};
use super::{Breakers, Hub};
use crate::shared::{SharedStore, Stored, Swap};

/// The longest that a replica takes to hear of a trip at another.
const ROUND: Duration = Duration::from_millis(60);
/// A round, and the time that one takes.
const LAG: Micros = Micros::from_millis(75);
/// Between rounds that news brings forward, so that a storm of failures is sent in batches.
const PAUSE: Duration = Duration::from_millis(2);
const MAX_ATTEMPTS: usize = 8;
/// Redis does nothing else during a call.
const MAX_SWAPS: usize = 200;
/// The fleet's time is corrected only when it is out by more than an answer's delay explains.
const CLOCK_TOLERANCE: Micros = Micros::from_millis(50);

/// One breaker's part in a round.
struct Turn<'a> {
    live: &'a Live,
    settings: Breaker,
    events: Vec<Event>,
    claims: Vec<Claim>,
    /// What Redis is thought to have. With no version, that is not known.
    version: Option<String>,
    stored: Option<Record>,
    /// What this replica had before the round.
    own: Record,
    was_alone: bool,
}

/// A turn's outcome, if Redis has what it is thought to have.
struct Proposal {
    record: Record,
    grants: Vec<Micros>,
    new: Option<Stored>,
}

impl Hub {
    /// Waits until a round is due. Returns whether it is for every breaker, and not just for those with news.
    pub async fn next_round(&self, due: &mut tokio::time::Instant) -> bool {
        tokio::time::sleep(PAUSE).await;
        _ = tokio::time::timeout_at(*due, self.news.notified()).await;
        let is_full = *due <= tokio::time::Instant::now();
        if is_full {
            *due = tokio::time::Instant::now() + ROUND;
        }
        is_full
    }

    fn set_clock(&self, store_time: Micros) {
        if store_time.0.abs_diff(self.now().0) > CLOCK_TOLERANCE.0 {
            self.clock_offset.store(store_time.0.wrapping_sub(self.clock.now().0), Relaxed);
        }
    }
}

impl Breakers {
    pub async fn round(&self, is_full: bool) {
        let _only_one = self.hub.syncing.lock().await;
        let turns = self.by_id.values().filter_map(|live| Turn::begin(live, is_full));
        let Some(store) = &self.hub.store else { return turns.for_each(Turn::end_alone) };
        let mut groups: BTreeMap<_, Vec<Vec<_>>> = BTreeMap::new();
        for turn in turns {
            let calls = groups.entry(store.group_of(turn.live.id)).or_default();
            match calls.last_mut() {
                Some(call) if call.len() < MAX_SWAPS => call.push(turn),
                _ => calls.push(vec![turn]),
            }
        }
        join_all(groups.into_values().flatten().map(|turns| self.settle(store, turns))).await;
    }

    async fn settle(&self, store: &SharedStore, mut turns: Vec<Turn<'_>>) {
        for _ in 0..MAX_ATTEMPTS {
            let now = self.hub.now();
            let proposals: Vec<_> = turns.iter().map(|turn| turn.propose(now)).collect();
            let swaps = turns.iter().zip(&proposals).map(|(turn, proposal)| Swap {
                id: turn.live.id,
                // No record has this version.
                known_version: turn.version.as_deref().unwrap_or("unknown"),
                new: proposal.new.as_ref(),
            });
            let Some((store_time, found)) = store.swap("breaker", &swaps.collect::<Vec<_>>()).await else {
                return turns.into_iter().for_each(Turn::end_alone);
            };
            self.hub.set_clock(store_time);
            let answered = turns.into_iter().zip(proposals).zip(found);
            turns = answered.filter_map(|((turn, proposal), found)| turn.answer(proposal, found, now)).collect();
        }
        turns.into_iter().for_each(Turn::put_off);
    }
}

impl<'a> Turn<'a> {
    fn begin(live: &'a Live, is_full: bool) -> Option<Self> {
        let mut state = live.state.lock();
        (is_full || !state.events.is_empty() || !state.claims.is_empty()).then(|| Self {
            live,
            settings: state.settings.clone(),
            events: std::mem::take(&mut state.events),
            claims: std::mem::take(&mut state.claims),
            version: state.version.clone(),
            stored: state.version.as_ref().map(|_| state.record.clone()),
            own: state.record.clone(),
            was_alone: state.version.is_none(),
        })
    }

    fn propose(&self, now: Micros) -> Proposal {
        // After an outage, the record that moved last is the one that knows most.
        let is_behind = |stored: &&Record| self.was_alone && stored.since() < self.own.since();
        let mut record = self.stored.as_ref().filter(|it| !is_behind(it)).unwrap_or(&self.own).clone();
        if self.was_alone {
            record.excuse(now);
        }
        let context = Context { breaker: &self.settings, now, is_partial: false, lag: LAG };
        for &event in &self.events {
            record.apply(event, context);
        }
        record.advance(context);
        let grants = self.claims.iter().map_while(|_| record.claim(context)).collect();
        let is_news =
            self.version.is_some() && self.stored.as_ref().map_or(record != Record::default(), |it| *it != record);
        let new = is_news.then(|| Stored::new(serde_json::to_string(&record).unwrap_or_default()));
        Proposal { record, grants, new }
    }

    /// Returns the turn if it needs another attempt.
    fn answer(mut self, mut proposal: Proposal, found: Option<Stored>, now: Micros) -> Option<Self> {
        if let Some(Stored { version, text }) = found {
            (self.version, self.stored) = (Some(version), serde_json::from_str(&text).ok());
            proposal = self.propose(now);
            if proposal.new.is_some() {
                return Some(self);
            }
        }
        let mut state = self.live.state.lock();
        (state.record, state.version) = (proposal.record, proposal.new.map(|new| new.version).or(self.version));
        self.live.series.observe(&mut state);
        drop(state);
        grant(self.live, self.claims.into_iter().zip(proposal.grants));
        None
    }

    /// When others keep getting there first. Its claims are refused.
    fn put_off(self) {
        let mut state = self.live.state.lock();
        state.events.splice(..0, self.events);
        if let Some(stored) = self.stored.filter(|_| !self.was_alone) {
            (state.record, state.version) = (stored, self.version);
        }
    }

    fn end_alone(mut self) {
        let mut guard = self.live.state.lock();
        let state = &mut *guard;
        let context = self.live.alone(&self.settings, self.live.hub.now());
        state.version = None;
        for event in self.events.into_iter().chain(state.events.drain(..)) {
            state.record.apply(event, context);
        }
        state.record.advance(context);
        self.claims.append(&mut state.claims);
        let grants: Vec<_> = self.claims.iter().map_while(|_| state.record.claim(context)).collect();
        self.live.series.observe(state);
        drop(guard);
        grant(self.live, self.claims.into_iter().zip(grants));
    }
}

fn grant(live: &Live, places: impl Iterator<Item = (Claim, Micros)>) {
    for unwanted in places.filter_map(|(claim, issued)| claim.send(issued).err()) {
        live.report(live.probe_ticket(unwanted), live.hub.now(), |_| Outcome::VOID);
    }
}
