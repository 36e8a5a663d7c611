//! The budgets of each namespace and of its policies for counters in Redis.
//!
//! A counter's key does not reveal its namespace, and Redis expires it silently. So the memory of each counter is
//! divided into units, and one unit in [`SAMPLE_INTERVAL`] is recorded with its expiry in sorted sets for the
//! namespace and the policy. Recording is idempotent, so all replicas write the same sets.
//! Counter ids are keyed digests, so a client
//! cannot tell which are sampled.

use std::sync::{Arc, LazyLock};

use arc_swap::ArcSwap;
use foldhash::HashMap;
use futures::{StreamExt, stream};
use parking_lot::Mutex;
use redis::Script;
use smallvec::SmallVec;
use weir_engine::counter::Counter;
use weir_engine::fairness::{NamespaceId, compute_budget};
use weir_engine::rulebook::Rulebook;
use weir_engine::serving::ExhaustedBudget;
use weir_engine::snapshot::{Policy, PolicyKind};
use weir_engine::step::Charge;

use super::Common;
use super::batch::BatchKey;
use super::dial::Failure;
use super::keys::GROUPS;
use super::routes::Routes;

/// One key in Redis. A concurrency permit counts as two, which covers a sorted set with one member.
const UNIT_BYTES: usize = 150;
/// Each further entry of a sliding window takes 16 bytes.
const ENTRIES_PER_UNIT: u64 = 8;
const SAMPLE_INTERVAL: u64 = 64;
/// Below this the sample is too small to restrict a namespace or a policy.
const MIN_BUDGET_BYTES: usize = 256 << 10;
const MAX_PENDING_UNITS: usize = 10_000;
const CONCURRENT_CALLS: usize = 16;

static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("usage.lua")));

/// `used_memory` and `maxmemory`, summed over the primaries.
#[derive(Clone, Copy, Debug)]
pub(super) struct RedisMemory {
    pub used_bytes: usize,
    pub max_bytes: usize,
    /// False if a primary has no `maxmemory`, or does not report it.
    pub is_bounded: bool,
}

/// The expiry in seconds of each sampled unit.
type Units = HashMap<u64, u64>;

struct PolicyAccount {
    policy: Arc<Policy>,
    namespace_id: NamespaceId,
}

#[derive(Default)]
struct Accounts {
    by_policy: HashMap<u64, PolicyAccount>,
    policy_counts: HashMap<NamespaceId, usize>,
}

/// The maps are by policy id.
#[derive(Default)]
pub(super) struct CounterUsage {
    /// The units that have not been recorded yet.
    pending: Mutex<HashMap<u64, Units>>,
    accounts: ArcSwap<Accounts>,
    exhausted: ArcSwap<HashMap<u64, ExhaustedBudget>>,
}

/// Returns `None` if a primary does not answer.
pub(super) async fn query_memory(common: &Common, routes: &Routes) -> Option<RedisMemory> {
    let mut total = RedisMemory { used_bytes: 0, max_bytes: 0, is_bounded: true };
    for node in routes.list_owners() {
        let mut connection = node.connection()?;
        let info: String =
            match common.settings.unless_silent(redis::cmd("INFO").arg("memory").query_async(&mut connection)).await {
                Ok(info) => info,
                // The user may not run `INFO`.
                Err(Failure::Redis(error)) if error.code().is_some() => String::new(),
                Err(_) => return None,
            };
        let get_field = |name: &str| {
            let value = info.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')?.parse::<usize>().ok());
            value.unwrap_or(0)
        };
        // Redis does not count the buffers of the append-only file and of replicas against `maxmemory`.
        total.used_bytes += get_field("used_memory").saturating_sub(get_field("mem_not_counted_for_evict"));
        total.max_bytes += get_field("maxmemory");
        total.is_bounded &= get_field("maxmemory") > 0;
    }
    (total.max_bytes > 0 || !total.is_bounded).then_some(total)
}

impl Accounts {
    fn find_excess(&self, policy_id: u64, usage: [usize; 2], memory: RedisMemory) -> Option<ExhaustedBudget> {
        let PolicyAccount { policy, namespace_id } = self.by_policy.get(&policy_id)?;
        let [namespace_bytes, policy_bytes] = usage;
        // Redis needs free memory for breakers and levels, so no namespace is treated as the only tenant.
        let namespace_count = self.policy_counts.len().max(2);
        let used_by_others = memory.used_bytes.saturating_sub(namespace_bytes);
        let namespace_budget = compute_budget(memory.max_bytes, used_by_others, namespace_count).max(MIN_BUDGET_BYTES);
        let policy_count = self.policy_counts[namespace_id];
        let used_by_siblings = namespace_bytes.saturating_sub(policy_bytes);
        let policy_budget = compute_budget(namespace_budget, used_by_siblings, policy_count).max(MIN_BUDGET_BYTES);
        // The policies' minimum budgets may add an eighth to the namespace's.
        let margin = if policy_count > 1 { namespace_budget / 8 } else { 0 };
        let (name, used_bytes, budget_bytes) = if namespace_bytes > namespace_budget + margin {
            (None, namespace_bytes, namespace_budget)
        } else if policy_bytes > policy_budget {
            (Some(policy.origin.name.clone()), policy_bytes, policy_budget)
        } else {
            return None;
        };
        let namespace = policy.origin.namespace.clone();
        Some(ExhaustedBudget { namespace, policy: name, is_in_redis: true, used_bytes, budget_bytes })
    }
}

impl CounterUsage {
    pub fn set_policies(&self, book: &Rulebook) {
        let mut accounts = Accounts::default();
        for active in book.rules().iter().filter(|active| active.policy.origin.kind == PolicyKind::RateLimitPolicy) {
            accounts.by_policy.entry(active.policy_id).or_insert_with(|| {
                *accounts.policy_counts.entry(active.namespace_id).or_default() += 1;
                PolicyAccount { policy: Arc::clone(&active.policy), namespace_id: active.namespace_id }
            });
        }
        self.accounts.store(accounts.into());
    }

    /// The ids of the policies of `charges` that may not create keys.
    pub fn find_exhausted(&self, charges: &[Charge]) -> SmallVec<u64, 2> {
        let exhausted = self.exhausted.load();
        let mut found: SmallVec<_, _> =
            charges.iter().map(|charge| charge.policy_id).filter(|id| exhausted.contains_key(id)).collect();
        found.sort_unstable();
        found.dedup();
        found
    }

    pub fn list_exhausted(&self) -> Vec<ExhaustedBudget> {
        let mut exhausted: Vec<_> = self.exhausted.load().values().cloned().collect();
        exhausted.sort_by(|a, b| (&a.namespace, &a.policy).cmp(&(&b.namespace, &b.policy)));
        exhausted.dedup_by(|a, b| (&a.namespace, &a.policy) == (&b.namespace, &b.policy));
        exhausted
    }

    /// `counter` is the state of `key` after a batch.
    pub fn sample_counter(&self, key: &BatchKey, counter: &Counter) {
        let units = match counter.len() as u64 {
            0 => return,
            // Only the newest permit is sampled. The earlier ones were when they were the newest.
            _ if key.limit.takes_slots() => counter.total() * 2 - 2..counter.total() * 2,
            entries => 0..1 + entries / ENTRIES_PER_UNIT,
        };
        let ids = units.map(|unit| ((key.counter.0 << 64 >> 64) as u64).wrapping_add(unit));
        for id in ids.filter(|id| id.is_multiple_of(SAMPLE_INTERVAL)) {
            let mut pending = self.pending.lock();
            let units = pending.entry(key.policy_id).or_default();
            if units.len() < MAX_PENDING_UNITS {
                units.insert(id, counter.expires().ceil_secs());
            }
        }
    }

    /// Records the pending units, and compares the usage of their policies with the budgets.
    pub async fn update_budgets(&self, common: &Common, routes: &Routes, memory: Option<RedisMemory>) {
        let mut pending = std::mem::take(&mut *self.pending.lock());
        let Some(memory) = memory else { return self.exhausted.store(HashMap::default().into()) };
        let (previous, accounts) = (self.exhausted.load_full(), self.accounts.load_full());
        for &policy_id in previous.keys() {
            pending.entry(policy_id).or_default();
        }
        let mut by_namespace = HashMap::<_, Vec<_>>::default();
        for (policy_id, units) in pending {
            if let Some(account) = accounts.by_policy.get(&policy_id) {
                by_namespace.entry(account.namespace_id).or_default().push((policy_id, units));
            }
        }
        let calls = stream::iter(by_namespace).map(|(namespace_id, policies)| async move {
            (record_units(common, routes, namespace_id, &policies).await, policies)
        });
        let mut exhausted = HashMap::default();
        for (usage, policies) in calls.buffer_unordered(CONCURRENT_CALLS).collect::<Vec<_>>().await {
            for (index, &(policy_id, _)) in policies.iter().enumerate() {
                let excess = match &usage {
                    Some(bytes) => accounts.find_excess(policy_id, [bytes[0], bytes[1 + index]], memory),
                    None => previous.get(&policy_id).cloned(),
                };
                let Some(excess) = excess else { continue };
                if !previous.contains_key(&policy_id) {
                    tracing::warn!("{excess}, so its new keys follow failureMode");
                }
                exhausted.insert(policy_id, excess);
            }
        }
        self.exhausted.store(exhausted.into());
    }
}

/// Returns the estimated bytes of the namespace's counters, and then of those of each of `policies`.
async fn record_units(
    common: &Common,
    routes: &Routes,
    namespace_id: NamespaceId,
    policies: &[(u64, Units)],
) -> Option<Vec<usize>> {
    let group = namespace_id.0 as usize % GROUPS;
    let mut connection = routes.owner(group)?.connection()?;
    let namespace_key = common.keys.named(group, &format!("usage:{:08x}", namespace_id.0));
    let mut call = SCRIPT.key(&namespace_key);
    for (index, (policy_id, units)) in policies.iter().enumerate() {
        call.key(format!("{namespace_key}:{policy_id:016x}"));
        for (unit, expires_at) in units {
            call.arg(2 + index).arg(expires_at).arg(format!("{unit:x}"));
        }
    }
    let unit_counts: Vec<u64> = common.settings.unless_silent(call.invoke_async(&mut connection)).await.ok()?;
    let bytes = unit_counts.into_iter().map(|count| Some(usize::try_from(count * SAMPLE_INTERVAL).ok()? * UNIT_BYTES));
    bytes.collect::<Option<Vec<_>>>().filter(|bytes| bytes.len() == 1 + policies.len())
}
