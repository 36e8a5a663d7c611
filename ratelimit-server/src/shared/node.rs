//! One primary: its connection, and the batching of checks for it.
//!
//! A check that finds the connection free is sent at once. Those that come meanwhile go together in the next call.

use std::collections::VecDeque;
use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use futures::FutureExt;
use futures::future::join_all;
use futures::stream::FuturesOrdered;
use futures::{StreamExt, TryStreamExt};
use parking_lot::Mutex;
use redis::aio::{ConnectionLike, MultiplexedConnection};
use redis::{ErrorKind, RedisError, RedisResult, ServerErrorKind, Value};
use tokio::sync::{mpsc, oneshot};
use weir_engine::fairness::{FairQueue, NamespaceId};
use weir_engine::time::Micros;

use super::batch::{self, Batch, Source};
use super::dial::{self, Failure, Role};
use super::part::Part;
use super::url::Address;
use super::{Common, keys, reply};

/// With two, Weir prepares one batch while Redis runs the other.
const CALLS_IN_FLIGHT: usize = 2;
/// Redis does nothing else while it runs a batch.
const MAX_BATCH: usize = 256;
/// A batch ends with the job that reaches this many charges.
const MAX_BATCH_CHARGES: usize = 1024;
const IDLE_PROBE: Duration = Duration::from_millis(500);
const REDIAL: Duration = Duration::from_millis(200);
/// After so many late answers in a row, no check waits until a probe is answered in time.
const MAX_LATE: u32 = 3;
/// How long a fault is still reported, so that one which comes and goes reads as steady.
const FAULT_MEMORY: Duration = Duration::from_millis(1500);
/// Redis gives these before a script starts, so its checks are surely not counted.
const REFUSALS: [&str; 7] = ["BUSY", "CLUSTERDOWN", "LOADING", "MASTERDOWN", "MISCONF", "NOREPLICAS", "READONLY"];

pub(super) struct Job {
    pub part: Part,
    /// Whether it needs a call of its own, as it does while its slot is being moved.
    pub alone: bool,
    /// Whether the slot's old owner has sent it here.
    pub asking: bool,
    /// Later than this, its answer would come too late to be of use.
    pub send_by: Instant,
    /// Dropped if the part may or may not have run.
    pub done: oneshot::Sender<(Part, Option<Redirect>)>,
}

/// Why a part surely did not run.
#[derive(Clone)]
pub(super) enum Redirect {
    Moved(Address),
    Ask(Address),
    /// Its batch has keys on both sides of a move.
    Split,
    /// It could not be sent in time.
    Unsent,
}

impl Job {
    fn give_up(self) {
        _ = self.done.send((self.part, Some(Redirect::Unsent)));
    }
}

/// The jobs that wait for a call. When they do not fit in one, each namespace gets an equal number of jobs in it.
#[derive(Default)]
struct Backlog(FairQueue<NamespaceId, Job>);

impl Backlog {
    /// Replaces the newly received `jobs` with those of the next call.
    fn select_batch(&mut self, jobs: &mut Vec<Job>) {
        // So the queue holds no more than comes in one timeout, however slow the server is.
        let now = Instant::now();
        let charge_count: usize = jobs.iter().map(|job| job.part.charges.len()).sum();
        if self.0.is_empty() && jobs.len() <= MAX_BATCH && charge_count <= MAX_BATCH_CHARGES {
            return jobs.extract_if(.., |job| job.send_by < now).for_each(Job::give_up);
        }
        for job in jobs.drain(..) {
            self.0.push(job.part.charges[job.part.charges.len() / 2].namespace_id, job);
        }
        let mut charge_count = 0;
        while jobs.len() < MAX_BATCH
            && charge_count < MAX_BATCH_CHARGES
            && let Some(job) = self.0.pop()
        {
            if job.send_by < now {
                job.give_up();
            } else {
                charge_count += job.part.charges.len();
                jobs.push(job);
            }
        }
    }
}

impl Drop for Backlog {
    fn drop(&mut self) {
        std::iter::from_fn(|| self.0.pop()).for_each(Job::give_up);
    }
}

/// The connection lasts until this is dropped.
pub(super) struct Node {
    queue: mpsc::UnboundedSender<Job>,
    link: Arc<Link>,
}

struct Link {
    common: Arc<Common>,
    address: Address,
    is_down: AtomicBool,
    late: AtomicU32,
    /// A group of keys that this node owns.
    probe_group: AtomicUsize,
    /// Since when the server has owed an answer, on this process's clock.
    owed_since: AtomicU64,
    /// The server's clock less this process's, wrapping.
    clock_offset: AtomicU64,
    connection: Mutex<Option<MultiplexedConnection>>,
    fault: Mutex<Option<(Instant, String)>>,
}

impl Node {
    pub fn start(common: Arc<Common>, address: Address) -> Self {
        let (queue, jobs) = mpsc::unbounded_channel();
        let link = Arc::new(Link {
            owed_since: common.clock.now().0.into(),
            common,
            address,
            is_down: false.into(),
            late: 0.into(),
            probe_group: 0.into(),
            clock_offset: 0.into(),
            connection: Mutex::default(),
            fault: Mutex::default(),
        });
        tokio::spawn(Arc::clone(&link).run(jobs));
        Self { queue, link }
    }

    pub fn set_probe_group(&self, group: usize) {
        self.link.probe_group.store(group, Relaxed);
    }

    pub fn address(&self) -> &Address {
        &self.link.address
    }

    /// Gives the job up if the server is known to be down, or has been silent for longer than `patience` already.
    pub fn submit(&self, job: Job, now: Instant, patience: Duration) {
        let silent_for = self.link.common.clock.at(now) - Micros(self.link.owed_since.load(Relaxed));
        if self.link.is_usable() && silent_for < patience.into() {
            _ = self.queue.send(job);
        } else {
            job.give_up();
        }
    }

    pub fn connection(&self) -> Option<MultiplexedConnection> {
        self.link.connection.lock().clone()
    }

    pub fn trouble(&self) -> Option<String> {
        let fault = self.link.fault.lock();
        let (_, cause) = fault.as_ref().filter(|(at, _)| !self.link.is_usable() || at.elapsed() < FAULT_MEMORY)?;
        Some(format!("{}: {cause}", self.link.address))
    }
}

impl Link {
    fn is_usable(&self) -> bool {
        !self.is_down.load(Relaxed) && self.late.load(Relaxed) < MAX_LATE
    }

    fn blame(&self, cause: impl Display) {
        *self.fault.lock() = Some((Instant::now(), cause.to_string()));
    }

    async fn run(self: Arc<Self>, mut queue: mpsc::UnboundedReceiver<Job>) {
        while !queue.is_closed() {
            let dialled = Instant::now();
            let Err(failure) = self.serve(&mut queue).await else { return };
            self.blame(failure);
            self.is_down.store(true, Relaxed);
            *self.connection.lock() = None;
            std::iter::from_fn(|| queue.try_recv().ok()).for_each(Job::give_up);
            tokio::time::sleep_until((dialled + REDIAL).into()).await;
        }
    }

    async fn serve(&self, queue: &mut mpsc::UnboundedReceiver<Job>) -> Result<(), Failure> {
        let (settings, address) = (&self.common.settings, &self.address);
        let mut connection = settings.dial(address, Role::Primary).await?;
        self.flush(connection.clone(), Vec::new()).await?;
        if !self.common.is_sharded()
            && settings.unless_silent(dial::detect_slot_enforcement(&self.common.keys, &mut connection)).await?
        {
            self.common.enforces_slots.store(true, Relaxed);
        }
        settings.unless_silent(dial::warn_of_eviction(address, &mut connection).map(Ok::<_, Failure>)).await?;
        *self.connection.lock() = Some(connection.clone());
        self.is_down.store(false, Relaxed);

        let (mut calls, mut sent_at) = (FuturesOrdered::new(), VecDeque::new());
        let (mut idle, mut has_sent) = (tokio::time::interval(IDLE_PROBE), true);
        let mut backlog = Backlog::default();
        idle.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            self.owed_since.store(sent_at.front().unwrap_or(&Micros::MAX).0, Relaxed);
            let mut jobs = Vec::new();
            tokio::select! {
                biased;
                Some(done) = calls.next() => {
                    if let Err(Failure::Redis(_)) = done {
                        // The other call may have run, and its checks need to know.
                        calls.by_ref().count().await;
                    }
                    done?;
                    sent_at.pop_front();
                    continue;
                }
                count = queue.recv_many(&mut jobs, usize::MAX), if calls.len() < CALLS_IN_FLIGHT => if count == 0 {
                    return calls.try_collect().await;
                },
                () = std::future::ready(()), if calls.len() < CALLS_IN_FLIGHT && !backlog.0.is_empty() => {}
                _ = idle.tick(), if calls.is_empty() => if std::mem::take(&mut has_sent) {
                    continue;
                },
            }
            has_sent = !jobs.is_empty() || !backlog.0.is_empty();
            backlog.select_batch(&mut jobs);
            if has_sent && jobs.is_empty() {
                continue;
            }
            sent_at.push_back(self.common.clock.now());
            calls.push_back(self.flush(connection.clone(), jobs));
        }
    }

    /// With no jobs, it is a probe.
    async fn flush(&self, connection: MultiplexedConnection, jobs: Vec<Job>) -> Result<(), Failure> {
        let (settings, started) = (&self.common.settings, Instant::now());
        let mut batches = vec![jobs];
        if self.common.is_sharded() && !batches[0].is_empty() {
            let (mut groups, mut alone) = ([const { Vec::new() }; keys::GROUPS], Vec::new());
            for job in batches.remove(0) {
                if job.alone {
                    alone.push(vec![job]);
                } else {
                    groups[keys::group(job.part.charges[0].counter)].push(job);
                }
            }
            batches.extend(groups.into_iter().filter(|jobs| !jobs.is_empty()).chain(alone));
        }
        let calls = batches.into_iter().map(|jobs| self.run_batch(connection.clone(), jobs, started));
        settings.unless_silent(join_all(calls).map(Result::<(), _>::from_iter)).await?;

        let took = started.elapsed();
        self.common.metrics.duration.observe(took.as_secs_f64());
        if took <= settings.timeout {
            self.late.store(0, Relaxed);
        } else if self.late.fetch_add(1, Relaxed) + 1 >= MAX_LATE {
            self.blame(format!("answers take over {:?}", settings.timeout));
        }
        Ok(())
    }

    /// A batch is sent again only after an answer which says that it did not run.
    async fn run_batch(
        &self,
        mut connection: MultiplexedConnection,
        mut jobs: Vec<Job>,
        started: Instant,
    ) -> Result<(), Failure> {
        let Common { clock, keys, settings, metrics, usage, .. } = &*self.common;
        let batch = if jobs.is_empty() {
            Batch::new_probe(keys.get_probe_key(self.probe_group.load(Relaxed)))
        } else {
            Batch::new(keys, jobs.iter().map(|job| &job.part))
        };
        let (asking, deadline) = (jobs.first().is_some_and(|job| job.asking), started + settings.timeout);
        let mut source: &Source = &batch::USUAL;
        let redirect = loop {
            // What a frozen server finds in its socket when it wakes has been decided without it.
            let not_after = Micros(clock.at(deadline).0.wrapping_add(self.clock_offset.load(Relaxed)));
            metrics.calls.inc_by((!jobs.is_empty()).into());
            match evaluate(&mut connection, &batch, source, not_after, asking).await {
                Ok(bytes) => {
                    let (now, rest) = reply::time(&bytes).ok_or(Failure::Unreadable)?;
                    self.clock_offset.store(now.0.wrapping_sub(clock.now().0), Relaxed);
                    if !rest.is_empty() {
                        let parts = jobs.iter_mut().map(|job| &mut job.part);
                        let counters = batch.replay(parts, (now, rest), source.is_for_full_store);
                        for (key, counter) in counters.ok_or(Failure::Unreadable)? {
                            usage.sample_counter(key, &counter);
                        }
                        break None;
                    } else if Instant::now() >= deadline {
                        break Some(Redirect::Unsent);
                    }
                }
                Err(error) if error.code() == Some("OOM") && !source.is_for_full_store => {
                    self.blame("it is out of memory, and takes no new keys");
                    source = &batch::WHEN_FULL;
                }
                Err(error) if error.code().is_some_and(|code| REFUSALS.contains(&code)) => {
                    jobs.into_iter().for_each(Job::give_up);
                    return Err(error.into());
                }
                Err(error) => break Some(self.redirect(&error).ok_or(error)?),
            }
        };
        for job in jobs {
            _ = job.done.send((job.part, redirect.clone()));
        }
        Ok(())
    }

    fn redirect(&self, error: &RedisError) -> Option<Redirect> {
        let target = || {
            let (host, port) = error.redirect_node()?.0.rsplit_once(':')?;
            Some(self.address.beside(host, port.parse().ok()?))
        };
        match error.kind() {
            ErrorKind::Server(ServerErrorKind::Moved) => target().map(Redirect::Moved),
            ErrorKind::Server(ServerErrorKind::Ask) => target().map(Redirect::Ask),
            ErrorKind::Server(ServerErrorKind::TryAgain) => Some(Redirect::Split),
            _ => None,
        }
    }
}

async fn evaluate(
    connection: &mut MultiplexedConnection,
    batch: &Batch,
    source: &Source,
    not_after: Micros,
    asking: bool,
) -> RedisResult<Vec<u8>> {
    let mut send = async |script| {
        let command = batch.command(script, source.is_for_full_store, not_after);
        let answer = if asking {
            let mut both = redis::pipe();
            both.cmd("ASKING").add_command(command);
            connection.req_packed_commands(&both, 1, 1).await?.pop().unwrap_or(Value::Nil)
        } else {
            connection.req_packed_command(&command).await?
        };
        Ok::<_, RedisError>(redis::from_redis_value(answer.extract_error()?)?)
    };
    match send(("EVALSHA", &*source.hash)).await {
        Err(error) if error.kind() == ServerErrorKind::NoScript.into() => send(("EVAL", &*source.text)).await,
        answer => answer,
    }
}
