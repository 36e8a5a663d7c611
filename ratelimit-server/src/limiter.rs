//! Answers calls from the policies in force.

mod check;
mod plea;
mod reset;
mod work_queue;

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use arc_swap::ArcSwapOption;
use futures::FutureExt;
use futures::future::{BoxFuture, OptionFuture};
use http::HeaderMap;
use parking_lot::Mutex;
use prometheus_client::registry::Registry;
use tonic::{Request, Response, Status};
use weir_engine::digest::{CounterId, Secret};
use weir_engine::lease::Lease;
use weir_engine::rulebook::{RuleRegexError, Rulebook};
use weir_engine::serving::{Serving, Store};
use weir_engine::snapshot::Snapshot;
use weir_engine::time::Micros;
use weir_engine::wire::REPORT_DOMAIN;

use crate::breakers::{Breakers, Hub, Tickets};
use crate::callers::Callers;
use crate::clock::Clock;
use crate::degrade::{LevelMetrics, Levels, Shelf};
use crate::held::{Held, WaitingRoom};
use crate::inspect::Top;
use crate::memory::{self, Accounts, MemoryStore};
use crate::memory_budget::MemoryBudget;
use crate::metrics::{Metrics, RuleTally};
use crate::proto::rate_limit_service_server::RateLimitService;
use crate::proto::{RateLimitRequest, RateLimitResponse};
use crate::reply::RuleReply;
use crate::shared::{Failure, RedisSettings, SharedStore};
use crate::status_log::StatusLog;
use crate::traces::{self, Traces};

/// The sweep rests for this long after each [`SWEEP_WORK`], or [`SHARDS_AT_ONCE`] if those take less.
const SWEEP_REST: Duration = Duration::from_millis(10);
const SWEEP_WORK: Duration = Duration::from_micros(300);
const SHARDS_AT_ONCE: usize = 4;
/// For the calls that began under the rules before.
const LAST_USERS: Duration = Duration::from_millis(200);

pub struct Limiter {
    loaded: ArcSwapOption<Loaded>,
    /// With Redis, it counts only while that fails.
    pub(crate) memory: Arc<MemoryStore>,
    shared: Option<Arc<SharedStore>>,
    hub: Arc<Hub>,
    pub(crate) shelf: Shelf,
    level_metrics: LevelMetrics,
    pub(crate) clock: Clock,
    /// Tells this replica from the others.
    replica: u32,
    pub(crate) metrics: Metrics,
    pub(crate) top: Top,
    pub(crate) waiting: Arc<WaitingRoom>,
    pub(crate) budget: MemoryBudget,
    status_log: Mutex<StatusLog>,
    traces: Option<Traces>,
}

/// One snapshot, ready to serve. The lists are in the order of the rulebook's rules.
pub(crate) struct Loaded {
    /// As its switches make it.
    pub snapshot: Snapshot,
    pub book: Rulebook,
    pub secret: Secret,
    replies: Vec<RuleReply>,
    pub tallies: Vec<RuleTally>,
    pub accounts: Accounts,
    callers: Callers,
    pub breakers: Breakers,
    pub levels: Levels,
    /// The claims that are known to be spent.
    resets_done: Mutex<HashSet<CounterId>>,
}

/// A response, and what goes with sending it.
pub(crate) struct Reply {
    pub response: RateLimitResponse,
    /// The response must not be sent before this ends.
    pub held: Option<Box<Held>>,
    pub receipts: Option<Box<Receipts>>,
}

/// What a response asks the proxy to report. If the response is lost, pass them to [`Limiter::cancel_receipts`].
pub(crate) struct Receipts {
    pub lease: Option<Lease>,
    pub tickets: Tickets,
}

impl From<RateLimitResponse> for Reply {
    fn from(response: RateLimitResponse) -> Self {
        Self { response, held: None, receipts: None }
    }
}

pub(crate) enum Answer {
    Now(RateLimitResponse, Option<Box<Receipts>>),
    /// It must run to its end even if the caller leaves, since it may have spends to undo.
    Later(BoxFuture<'static, Reply>),
}

impl Answer {
    fn of(reply: Reply) -> Self {
        match reply {
            Reply { response, held: None, receipts } => Self::Now(response, receipts),
            held => Self::Later(Box::pin(std::future::ready(held))),
        }
    }

    /// Most of what may have to wait does not, and so needs no task.
    fn soonest(deciding: impl Future<Output = Reply> + Send + 'static) -> Self {
        let mut deciding = deciding.boxed();
        (&mut deciding).now_or_never().map_or(Self::Later(deciding), Self::of)
    }

    async fn reply(self) -> Reply {
        match self {
            Self::Now(response, receipts) => Reply { response, held: None, receipts },
            Self::Later(deciding) => deciding.await,
        }
    }
}

impl Limiter {
    /// A limiter that answers UNAVAILABLE until it has been given a snapshot.
    pub fn new(
        budget: MemoryBudget,
        redis: Option<RedisSettings>,
        traces: Option<Traces>,
        registry: &mut Registry,
    ) -> Result<Self, Failure> {
        let (memory, clock, replica) =
            (Arc::new(MemoryStore::new(budget.counter_bytes)), Clock::start(), rand::random());
        let shared = redis.map(|settings| SharedStore::new(settings, (Arc::clone(&memory), clock), replica, registry));
        let shared = shared.transpose()?.map(Arc::new);
        let hub = Arc::new(Hub::new(shared.clone(), clock, replica, registry));
        let metrics = Metrics::new(registry);
        metrics.memory_limit.set(budget.limit_bytes.try_into().unwrap_or(i64::MAX));
        Ok(Self {
            loaded: ArcSwapOption::empty(),
            memory,
            shelf: Shelf::new(shared.clone(), budget.response_cache_bytes),
            level_metrics: LevelMetrics::new(registry),
            shared,
            hub,
            clock,
            replica,
            top: Top::default(),
            waiting: Arc::new(WaitingRoom::new(budget.delayed_checks, metrics.held.clone())),
            metrics,
            budget,
            status_log: Mutex::default(),
            traces,
        })
    }

    pub(crate) fn loaded(&self) -> Option<Arc<Loaded>> {
        self.loaded.load_full()
    }

    pub(crate) fn shared(&self) -> Option<&Arc<SharedStore>> {
        self.shared.as_ref()
    }

    /// Puts a snapshot in force, as it is at `now` in UTC. Calls under way finish with the one that they began with.
    pub fn load(&self, stored: &Snapshot, secret: Secret, now: Micros) -> Result<(), RuleRegexError> {
        let (previous, snapshot) = (self.loaded.load_full(), stored.at(now));
        let book = Rulebook::new(&snapshot, &secret, previous.as_ref().map(|loaded| &loaded.book))?;
        let replies = book.rules().iter().map(RuleReply::new).collect();
        let tallies = self.metrics.tallies(book.rules(), previous.as_ref().map_or(&[], |loaded| &loaded.tallies));
        let callers = Callers::new(stored, &book, previous.as_ref().map(|loaded| &loaded.callers));
        let breakers = Breakers::new(&self.hub, &book, previous.as_ref().map(|loaded| &loaded.breakers));
        let levels =
            Levels::new(&snapshot, previous.as_ref().map(|it| &it.levels), &self.level_metrics, breakers.now());
        let accounts = Accounts::new(&book, previous.as_ref().map(|loaded| &loaded.accounts));
        if let Some(store) = self.shared() {
            store.configure_budgets(&book);
        }
        let resets_done = Mutex::default();
        let loaded =
            Loaded { snapshot, book, secret, replies, tallies, accounts, callers, breakers, levels, resets_done };
        self.loaded.store(Some(loaded.into()));
        self.metrics.policies.set(stored.policies.len().try_into().unwrap_or(i64::MAX));
        self.metrics.reloads.inc();
        // Freeing many rules takes milliseconds, which must not fall to a thread that answers calls.
        let give_up = Instant::now() + LAST_USERS;
        while previous.as_ref().is_some_and(|old| Arc::strong_count(old) > 1) && Instant::now() < give_up {
            std::thread::sleep(Duration::from_millis(1));
        }
        Ok(())
    }

    pub(crate) fn store(&self) -> Store {
        self.shared().map_or(Store::Memory, |store| store.health().borrow().clone().unwrap_or(Store::Redis))
    }

    /// With `since`, the response may have only the policies that have changed after that sequence number.
    pub(crate) fn serving(&self, replica: String, since: Option<u64>) -> Serving {
        let mut serving = Serving { replica, store: self.store(), ..Serving::default() };
        let Some(loaded) = self.loaded() else { return serving };
        serving.exhausted_budgets = self.memory.list_exhausted_budgets(&loaded.accounts, &loaded.book);
        serving.exhausted_budgets.extend(self.shared().into_iter().flat_map(|store| store.list_exhausted_budgets()));
        let utc_offset_seconds = self.clock.get_moment(Micros::ZERO, 0).utc_offset / 1_000_000;
        let statuses = loaded.callers.list_statuses(&loaded.breakers, &loaded.levels, utc_offset_seconds);
        if let Some(since) = since {
            let mut log = self.status_log.lock();
            let (policies, is_incremental) = log.update(statuses, |key| loaded.callers.contains_policy(key), since);
            Serving { policies: Some(policies), is_incremental, sequence: log.sequence, ..serving }
        } else {
            Serving { policies: Some(statuses.map(|(key, served)| (key.clone(), served)).collect()), ..serving }
        }
    }

    /// Frees expired counters, for as long as it is polled.
    pub(crate) async fn sweep(&self) {
        let mut shards = (0..memory::SHARDS).cycle();
        loop {
            tokio::time::sleep(SWEEP_REST).await;
            let started = Instant::now();
            for shard in shards.by_ref().take(SHARDS_AT_ONCE) {
                self.memory.sweep(shard, self.clock.get_moment(Micros::ZERO, 0));
                if started.elapsed() > SWEEP_WORK {
                    break;
                }
            }
            self.metrics.keys.set((self.memory.used_bytes() / memory::KEY_BYTES).try_into().unwrap_or(i64::MAX));
        }
    }

    pub(crate) fn holds_calls(&self) -> bool {
        self.metrics.held.get() > 0
    }

    pub(crate) fn with_breakers(&self, work: impl Fn(&Breakers)) {
        self.loaded.load().iter().for_each(|loaded| work(&loaded.breakers));
    }

    /// Brings the breakers and levels up to date with the fleet's, or with the time.
    pub(crate) async fn sync_breakers(&self, is_full: bool) {
        if let Some(loaded) = self.loaded.load_full() {
            loaded.breakers.round(is_full).await;
            if is_full {
                loaded.levels.round(&loaded.breakers, self.shared()).await;
            }
        }
    }

    /// Runs for as long as it is polled.
    pub(crate) async fn keep_breakers(self: Arc<Self>) {
        let mut due = tokio::time::Instant::now();
        loop {
            self.sync_breakers(self.hub.next_round(&mut due).await).await;
        }
    }

    pub(crate) fn answer(self: &Arc<Self>, call: RateLimitRequest, headers: &HeaderMap) -> Result<Answer, Status> {
        let name = || if call.domain == REPORT_DOMAIN { "weir report" } else { "weir check" };
        match self.traces.as_ref().and_then(|traces| traces.start(name(), headers)) {
            None => self.decide(call, headers),
            Some(span) => traces::follow(span, self.decide(call, headers)),
        }
    }

    fn decide(self: &Arc<Self>, call: RateLimitRequest, headers: &HeaderMap) -> Result<Answer, Status> {
        let answer = match (call.validate(), &*self.loaded.load()) {
            (Err(bad), _) => Err(bad),
            (Ok(()), _) if call.domain == REPORT_DOMAIN => self.report(&call, headers),
            (Ok(()), Some(loaded)) => self.check(loaded, call, headers),
            (Ok(()), None) => {
                self.metrics.unavailable.inc();
                return Err(Status::unavailable("no policies have been loaded yet"));
            }
        };
        answer.map_err(|bad| {
            self.metrics.invalid.inc();
            bad.into()
        })
    }
}

#[tonic::async_trait]
impl RateLimitService for Arc<Limiter> {
    async fn should_rate_limit(&self, call: Request<RateLimitRequest>) -> Result<Response<RateLimitResponse>, Status> {
        let (headers, _, call) = call.into_parts();
        let deciding = tokio::spawn(self.answer(call, headers.as_ref())?.reply());
        let Reply { response, held, .. } = deciding.await.map_err(|error| Status::from_error(error.into()))?;
        OptionFuture::from(held.map(|held| held.wait())).await;
        Ok(Response::new(response))
    }
}
