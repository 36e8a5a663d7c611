//! This replica's side of every breaker.
//!
//! A check reads a [`live`] copy, and makes a [`passage`] through those that it matches. Results gather in the copy
//! until [`sync`] puts them into the fleet's record. With no Redis, the copy is the record.

mod live;
mod metrics;
mod passage;
mod sync;

use std::hash::{BuildHasher, Hash};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use foldhash::HashMap;
use foldhash::fast::RandomState;
use prometheus_client::registry::Registry;
use tokio::sync::Notify;
use weir_engine::breaker::Purpose;
use weir_engine::breaker::outcome::{Outcome, Report};
use weir_engine::breaker::record::Tally;
use weir_engine::breaker::ticket::Ticket;
use weir_engine::rulebook::{ActiveRule, Rulebook};
use weir_engine::serving::BreakerView;
use weir_engine::time::Micros;

use self::live::Live;
use self::metrics::BreakerMetrics;
pub(crate) use self::passage::{Passage, Tickets};
use crate::clock::Clock;
use crate::shared::SharedStore;

/// A report that comes again within about so many others is counted once.
const REPORTS_REMEMBERED: usize = 1 << 16;
/// How long a report of another replica's call shows that reports are spread. It outlasts any time without reports.
const SPREAD_FOR: Micros = Micros::HOUR;

/// What all of a replica's breakers have in common.
pub(crate) struct Hub {
    store: Option<Arc<SharedStore>>,
    clock: Clock,
    /// Redis's clock less this process's, wrapping.
    clock_offset: AtomicU64,
    replica: u32,
    spread_until: AtomicU64,
    /// Says that some breaker has news which should not wait for the next round.
    news: Notify,
    /// Held for a round of [`sync`].
    syncing: tokio::sync::Mutex<()>,
    reported: Box<[AtomicU64]>,
    hasher: RandomState,
    metrics: BreakerMetrics,
}

/// The breakers of one snapshot.
pub(crate) struct Breakers {
    hub: Arc<Hub>,
    /// In the order of the rulebook's rules.
    by_rule: Vec<Option<Arc<Live>>>,
    by_id: HashMap<u64, Arc<Live>>,
    /// Without the meters, by the policy's key.
    by_key: HashMap<String, Arc<Live>>,
}

impl Hub {
    pub fn new(store: Option<Arc<SharedStore>>, clock: Clock, replica: u32, registry: &mut Registry) -> Self {
        Self {
            store,
            clock,
            clock_offset: 0.into(),
            replica,
            spread_until: 0.into(),
            news: Notify::new(),
            syncing: tokio::sync::Mutex::default(),
            reported: (0..REPORTS_REMEMBERED).map(|_| 0.into()).collect(),
            hasher: RandomState::default(),
            metrics: BreakerMetrics::new(registry),
        }
    }

    /// The fleet's time, for a time on this process's clock.
    fn at(&self, own: Micros) -> Micros {
        Micros(own.0.wrapping_add(self.clock_offset.load(Relaxed)))
    }

    fn now(&self) -> Micros {
        self.at(self.clock.now())
    }

    /// Whether a call's report may go to another replica. One that gets no reports at all has only the roll to go by.
    fn has_company(&self, now: Micros) -> bool {
        now.0 < self.spread_until.load(Relaxed) || self.store.as_ref().is_some_and(|store| store.replicas().get() > 1)
    }

    fn is_repeat(&self, reported: impl Hash) -> bool {
        let hash = self.hasher.hash_one(reported);
        let [low, high, ..] = hash.to_le_bytes();
        self.reported[usize::from(u16::from_le_bytes([low, high]))].swap(hash, Relaxed) == hash
    }
}

impl Breakers {
    /// A breaker that `previous` has keeps its state through any edit.
    pub fn new(hub: &Arc<Hub>, book: &Rulebook, previous: Option<&Self>) -> Self {
        let live = |active: &ActiveRule| {
            let (settings, origin) = (active.rule.breaker.as_deref()?, &active.policy.origin);
            let id = if settings.purpose == Purpose::Break { active.policy_id } else { active.id };
            let known = previous.and_then(|previous| previous.by_id.get(&id));
            let live = known.cloned().unwrap_or_else(|| Arc::new(Live::new(Arc::clone(hub), id, origin, settings)));
            live.edit(settings, active.rule.mode);
            Some(live)
        };
        let by_rule: Vec<_> = book.rules().iter().map(live).collect();
        let by_id: HashMap<_, _> = by_rule.iter().flatten().map(|live| (live.id, Arc::clone(live))).collect();
        let gone = previous.iter().flat_map(|it| it.by_id.values()).filter(|old| !by_id.contains_key(&old.id));
        hub.metrics.forget(gone.map(|live| &live.series), by_id.values().map(|live| &live.series));
        let keyed =
            |active: &ActiveRule| by_id.get(&active.policy_id).map(|it| (active.policy.origin.key(), Arc::clone(it)));
        let by_key = book.rules().iter().filter_map(keyed).collect();
        Self { hub: Arc::clone(hub), by_rule, by_id, by_key }
    }

    /// The fleet's time.
    pub fn now(&self) -> Micros {
        self.hub.now()
    }

    pub fn is_repeat(&self, reported: impl Hash) -> bool {
        self.hub.is_repeat(reported)
    }

    pub fn is_open(&self, key: &str) -> bool {
        self.by_key.get(key).is_some_and(|live| live.is_open())
    }

    /// A meter's window.
    pub fn tally(&self, id: u64) -> Option<Tally> {
        let state = self.by_id.get(&id)?.state.lock();
        Some(state.record.tally(&state.settings, self.now()))
    }

    pub fn view(&self, id: u64) -> Option<BreakerView> {
        self.by_id.get(&id).map(|live| live.view())
    }

    pub fn report(&self, tickets: &[Ticket], report: &Report) {
        let (hub, now) = (&self.hub, self.hub.now());
        for (live, &ticket) in tickets.iter().filter_map(|ticket| Some((self.by_id.get(&ticket.breaker)?, ticket))) {
            if ticket.issuer != hub.replica {
                hub.spread_until.store((now + SPREAD_FOR).0, Relaxed);
            }
            if !(report.is_final && hub.is_repeat(ticket)) {
                live.report(ticket, now, |settings| report.judge(settings, ticket, now));
            }
        }
    }

    /// For tickets whose calls never reached the upstream.
    pub fn void(&self, tickets: &[Ticket]) {
        for (live, &ticket) in tickets.iter().filter_map(|ticket| Some((self.by_id.get(&ticket.breaker)?, ticket))) {
            live.report(ticket, self.hub.now(), |_| Outcome::VOID);
        }
    }
}
