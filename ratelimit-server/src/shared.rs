//! Counters in Redis, which all replicas share.
//!
//! A check is cut into [`part`]s by [`waves`]. [`routes`] finds each part's [`node`], which sends a [`batch`] of them
//! to the script. What Redis does not decide in time goes to the [`fallback`], and is made good from the [`arrears`].

mod arrears;
mod batch;
mod dial;
mod fallback;
mod keys;
mod metrics;
mod node;
mod operation;
mod part;
mod password;
mod records;
mod refusals;
mod replies;
mod reply;
mod roll;
mod routes;
mod upkeep;
mod url;
mod usage;
mod waves;

use std::num::NonZeroU32;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use arc_swap::ArcSwapOption;
use parking_lot::Mutex;
use prometheus_client::registry::Registry;
use smallvec::SmallVec;
use tokio::sync::watch;
use weir_engine::digest::Secret;
use weir_engine::lease::Lease;
use weir_engine::limit::Fit;
use weir_engine::rulebook::Rulebook;
use weir_engine::serving::{ExhaustedBudget, Store};
use weir_engine::snapshot::FailureMode;
use weir_engine::step::{self, Action, Charge, Spending};
use weir_engine::time::Micros;

use self::arrears::Arrears;
pub use self::dial::{Failure, RedisSettings};
use self::fallback::Fallback;
use self::keys::Keys;
use self::metrics::StoreMetrics;
pub use self::password::ManagedPassword;
pub(crate) use self::records::{Stored, Swap};
pub(crate) use self::refusals::MAX_AGE as REFUND_DELAY;
use self::refusals::Refusals;
use self::replies::CacheBudgets;
use self::routes::Routes;
use self::url::Kind;
pub use self::url::{BadUrl, RedisUrl};
use self::usage::CounterUsage;
use self::waves::Findings;
use crate::clock::Clock;
use crate::memory::{Accounts, MemoryStore, Room};

pub(crate) struct SharedStore {
    common: Arc<Common>,
    routes: Routes,
    refusals: Refusals,
    fallback: Fallback,
    /// The secret to name counters with: this replica's own, until Redis has given the fleet's.
    secret: watch::Sender<Secret>,
    agreed: ArcSwapOption<Secret>,
    replicas: AtomicU32,
    /// `None` until Redis has answered or failed.
    health: watch::Sender<Option<Store>>,
    arrears: Mutex<Arrears>,
    cache_budgets: CacheBudgets,
    /// The checks that fell back for a reason other than a namespace's budget.
    failed_checks: AtomicU64,
}

struct Common {
    settings: RedisSettings,
    keys: Keys,
    clock: Clock,
    metrics: StoreMetrics,
    replica: u32,
    usage: CounterUsage,
    /// Set if a server that is not a Cluster node rejects scripts whose keys span slots.
    enforces_slots: AtomicBool,
}

impl Common {
    fn is_sharded(&self) -> bool {
        self.settings.url.kind == Kind::Cluster || self.enforces_slots.load(Relaxed)
    }
}

/// What a check's caller allows it.
pub(crate) struct Terms {
    pub started: Instant,
    /// How long it may wait for Redis.
    pub budget: Duration,
    pub patience: Micros,
    pub lease_tag: u32,
}

pub(crate) struct Decided {
    pub room: Room,
    /// Whether Redis holds any slot that was taken.
    pub holds_slots: bool,
}

impl SharedStore {
    pub fn new(
        settings: RedisSettings,
        (memory, clock): (Arc<MemoryStore>, Clock),
        replica: u32,
        registry: &mut Registry,
    ) -> Result<Self, Failure> {
        settings.verify()?;
        let (keys, replicas) = (Keys::new(&settings.prefix), settings.replicas.get().into());
        let common = Arc::new(Common {
            settings,
            keys,
            clock,
            metrics: StoreMetrics::new(registry),
            replica,
            usage: CounterUsage::default(),
            enforces_slots: false.into(),
        });
        Ok(Self {
            routes: Routes::new(Arc::clone(&common)),
            common,
            refusals: Refusals::default(),
            fallback: Fallback::new(memory, clock),
            secret: watch::Sender::new(Secret(rand::random())),
            agreed: ArcSwapOption::empty(),
            replicas,
            health: watch::Sender::default(),
            arrears: Mutex::default(),
            cache_budgets: CacheBudgets::new(),
            failed_checks: 0.into(),
        })
    }

    /// Divides Redis's memory between the namespaces and policies of `book`.
    pub fn configure_budgets(&self, book: &Rulebook) {
        self.common.usage.set_policies(book);
        self.cache_budgets.set_policies(book);
    }

    pub fn list_exhausted_budgets(&self) -> Vec<ExhaustedBudget> {
        self.common.usage.list_exhausted()
    }

    pub fn secret(&self) -> watch::Receiver<Secret> {
        self.secret.subscribe()
    }

    pub fn health(&self) -> watch::Receiver<Option<Store>> {
        self.health.subscribe()
    }

    /// The share of a caller's deadline that Redis gets. The rest is for the call and its answer to travel in.
    pub fn budget(&self, deadline: Micros) -> Duration {
        Duration::from(Micros(deadline.0 / 5 * 3)).min(self.common.settings.timeout)
    }

    /// Decides a check at once, if Redis has just refused the like of it. Either way, it gathers the charges.
    pub fn refuses_again(&self, charges: &mut [Charge], terms: &Terms) -> bool {
        step::gather(charges);
        let refuses = self.refusals.refuse(charges, terms.patience, terms.started);
        if refuses {
            self.common.metrics.spared.inc();
        }
        refuses
    }

    /// Fills in the outcomes of gathered charges, whose counters are named with `secret`. It must not be dropped early.
    pub async fn decide(
        self: &Arc<Self>,
        charges: &mut [Charge],
        secret: &Secret,
        accounts: &Accounts,
        terms: &Terms,
    ) -> Decided {
        for charge in charges.iter_mut().filter(|charge| matches!(charge.action, Action::Refuse(_))) {
            charge.outcome.fit = Fit::Never;
        }
        let is_named_rightly = self.agreed.load().as_deref() == Some(secret);
        let Findings { lost, doubtful, sightings } = if is_named_rightly {
            self.run_waves(charges, terms).await
        } else {
            let lost = (0..charges.len()).filter(|&index| charges[index].touches_counter()).collect();
            Findings { lost, ..Findings::default() }
        };
        let spent: SmallVec<_, 4> = (0..charges.len()).filter(|&index| charges[index].is_spent()).collect();
        let room = if lost.is_empty() { Room::Enough } else { self.fall_back(charges, lost.to_vec(), accounts, terms) };

        let (spending, mut unwanted, mut holds_slots) = (Spending::of(charges), Vec::new(), false);
        for index in spent {
            let charge = &mut charges[index];
            if spending.allows(charge) {
                holds_slots |= charge.limit.takes_slots();
                continue;
            }
            unwanted.push(charge.clone());
            charge.outcome.spent_until = None;
            if let Some(sighting) = sightings.get(&charge.counter) {
                sighting.judge(std::slice::from_mut(charge), terms.patience, sighting.asked_at);
            }
        }
        if lost.is_empty() {
            self.refusals.correct(charges);
            if !spending.admitted {
                self.refusals.remember(charges, sightings);
            }
        } else if is_named_rightly {
            self.account_for(charges, &lost, doubtful);
        }
        if !unwanted.is_empty() {
            let (store, tag) = (Arc::clone(self), terms.lease_tag);
            let undoing = tokio::spawn(async move { store.undo(unwanted, tag).await });
            _ = tokio::time::timeout_at((terms.started + terms.budget).into(), undoing).await;
        }
        Decided { room, holds_slots }
    }

    fn fall_back(&self, charges: &mut [Charge], mut lost: Vec<usize>, accounts: &Accounts, terms: &Terms) -> Room {
        let over_budget = self.common.usage.find_exhausted(charges);
        if lost.iter().any(|&index| !over_budget.contains(&charges[index].policy_id)) {
            self.failed_checks.fetch_add(1, Relaxed);
        }
        for (mode, count) in metrics::MODES.iter().zip(&self.common.metrics.fallbacks) {
            count.inc_by(lost.iter().any(|&index| charges[index].failure_mode == *mode).into());
        }
        lost.retain(|&index| {
            let charge = &mut charges[index];
            charge.failure_mode != FailureMode::Local
                || !self.refusals.still_refuses(charge, terms.patience, terms.started)
        });
        let moment = self.common.clock.get_moment(terms.patience, terms.lease_tag);
        self.fallback.run(charges, &lost, accounts, moment, self.replicas())
    }

    /// As last known.
    pub fn replicas(&self) -> NonZeroU32 {
        NonZeroU32::new(self.replicas.load(Relaxed)).unwrap_or(NonZeroU32::MIN)
    }

    /// Frees a lease's slots in Redis. The work goes on if the result is dropped.
    pub fn release(self: &Arc<Self>, lease: &Lease) -> Option<tokio::task::JoinHandle<()>> {
        if lease.issuer != self.common.replica {
            self.fallback.learn_from(lease);
        }
        lease.is_shared.then(|| {
            let (charges, tag): (Vec<_>, _) = (lease.slots.iter().map(|slot| slot.undo()).collect(), lease.tag);
            let store = Arc::clone(self);
            tokio::spawn(async move {
                store.refusals.correct(&charges);
                store.undo(charges, tag).await;
            })
        })
    }
}
