//! Cached responses in Redis: a hash for each policy, within a total budget.
//!
//! The total is divided equally between the namespaces that cache responses, and then between their policies.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use arc_swap::ArcSwap;
use foldhash::{HashMap, HashSet};
use futures::{StreamExt, stream};
use redis::Script;
use weir_engine::rulebook::Rulebook;
use weir_engine::time::Micros;

use super::SharedStore;
use super::records::group;
use super::usage::RedisMemory;

const MAX_BYTES_PER_POLICY: usize = 32 << 20;
/// For a Redis that does not report a `maxmemory`.
const DEFAULT_TOTAL_BYTES: usize = 128 << 20;
const CONCURRENT_CALLS: usize = 8;

static STORE_SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(concat!("#!lua\n", include_str!("keep.lua"))));
static TRIM_SCRIPT: LazyLock<Script> =
    LazyLock::new(|| Script::new(concat!("#!lua flags=allow-oom\n", include_str!("keep.lua"))));

pub(super) struct CacheBudgets {
    total_bytes: AtomicUsize,
    /// Each policy's budget is the total divided by this.
    divisors: ArcSwap<HashMap<u64, usize>>,
}

impl CacheBudgets {
    pub fn new() -> Self {
        Self { total_bytes: DEFAULT_TOTAL_BYTES.into(), divisors: ArcSwap::default() }
    }

    pub fn set_policies(&self, book: &Rulebook) {
        let mut by_namespace = HashMap::<_, HashSet<u64>>::default();
        for active in book.rules().iter().filter(|active| active.rule.is_keeping()) {
            by_namespace.entry(active.namespace_id).or_default().insert(active.policy_id);
        }
        let namespace_count = by_namespace.len();
        let divisors = by_namespace.values().flat_map(|policies| {
            // A power of two, so that adding a policy rarely trims the others.
            let divisor = (namespace_count * policies.len()).next_power_of_two();
            policies.iter().map(move |&policy| (policy, divisor))
        });
        self.divisors.store(divisors.collect::<HashMap<_, _>>().into());
    }

    /// The caches get an eighth of Redis, and nothing while it is over 90% full, so they never displace counters.
    pub fn set_memory(&self, memory: Option<RedisMemory>) {
        let total_bytes = match memory {
            None => DEFAULT_TOTAL_BYTES,
            Some(RedisMemory { used_bytes, max_bytes, .. }) if used_bytes > max_bytes / 10 * 9 => 0,
            Some(RedisMemory { max_bytes, .. }) => max_bytes / 8,
        };
        self.total_bytes.store(total_bytes, Relaxed);
    }

    fn get_budget(&self, policy: u64) -> usize {
        let divisor = self.divisors.load().get(&policy).copied();
        divisor.map_or(0, |divisor| MAX_BYTES_PER_POLICY.min(self.total_bytes.load(Relaxed) / divisor))
    }
}

impl SharedStore {
    fn reply_keys(&self, policy: u64) -> [String; 2] {
        ["replies", "replies-by-age"]
            .map(|kind| self.common.keys.named(group(policy), &format!("{kind}:{policy:016x}")))
    }

    pub async fn keep_reply(&self, policy: u64, name: u128, reply: &[u8], max_age: Micros) {
        let budget = self.cache_budgets.get_budget(policy);
        if reply.len() < budget {
            self.run_cache_script(&STORE_SCRIPT, policy, (format!("{name:x}"), reply, max_age.ceil_secs(), budget))
                .await;
        }
    }

    /// Trims the caches whose budget has shrunk, and empties those of deleted policies. `applied` has the budget that
    /// each cache is known to fit.
    pub(super) async fn trim_response_caches(&self, applied: &mut HashMap<u64, usize>) {
        for &policy in self.cache_budgets.divisors.load().keys() {
            applied.entry(policy).or_insert(usize::MAX);
        }
        let trim = |(&policy, applied_budget): (&u64, &mut usize)| {
            let budget = self.cache_budgets.get_budget(policy);
            *applied_budget = budget.max(*applied_budget);
            (budget < *applied_budget).then_some((policy, budget))
        };
        let shrunk: Vec<_> = applied.iter_mut().filter_map(trim).collect();
        let trimming = stream::iter(shrunk).map(|(policy, budget)| async move {
            while !self.run_cache_script(&TRIM_SCRIPT, policy, ("", "", 0, budget)).await? {}
            Some((policy, budget))
        });
        applied.extend(trimming.buffer_unordered(CONCURRENT_CALLS).collect::<Vec<_>>().await.into_iter().flatten());
        let divisors = self.cache_budgets.divisors.load();
        applied.retain(|policy, budget| *budget > 0 || divisors.contains_key(policy));
    }

    /// Returns whether the cache fits its budget.
    async fn run_cache_script(&self, script: &Script, policy: u64, arguments: impl redis::ToRedisArgs) -> Option<bool> {
        let mut connection = self.routes.owner(group(policy))?.connection()?;
        let mut call = script.key(&self.reply_keys(policy));
        call.arg(arguments);
        self.common.settings.unless_silent(call.invoke_async(&mut connection)).await.ok()
    }

    /// `None` if Redis does not say in time.
    pub async fn replies(&self, policy: u64, names: [u128; 2], patience: Duration) -> Option<Vec<Option<Vec<u8>>>> {
        let (mut connection, mut call) = (self.routes.owner(group(policy))?.connection()?, redis::cmd("HMGET"));
        call.arg(&self.reply_keys(policy)[0]).arg(&names.map(|name| format!("{name:x}")));
        tokio::time::timeout(patience, call.query_async(&mut connection)).await.ok()?.ok()
    }
}
