//! The memory that each namespace and each policy uses for counters, and their budgets.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use foldhash::HashMap;
use weir_engine::fairness::compute_budget;
use weir_engine::rulebook::Rulebook;
use weir_engine::serving::ExhaustedBudget;
use weir_engine::step::Charge;

/// Enough for one overflow counter in each shard, for two limits.
const MIN_RESERVE_BYTES: usize = 128 << 10;
/// A namespace that has exhausted its budget may use up to this many times the store's free memory in total.
const RESERVE_FACTOR: usize = 32;

/// Where one counter's bytes are counted. Each stored counter refers to one.
pub(super) struct Owner {
    policy_bytes: Arc<AtomicUsize>,
    namespace_bytes: Arc<AtomicUsize>,
    /// The clock that the counter's expiry is on.
    pub follows_utc: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum BudgetState {
    Available,
    /// No new keys and no larger windows. Overflow counters and concurrency permits use a reserve.
    Exhausted,
    ReserveExhausted,
}

#[derive(Default)]
struct NamespaceAccount {
    bytes: Arc<AtomicUsize>,
    /// Indexed by `follows_utc`.
    policies: HashMap<String, [Arc<Owner>; 2]>,
}

struct PolicyAccount {
    owners: [Arc<Owner>; 2],
    /// The number of policies with counters in its namespace.
    policy_count: usize,
}

/// The accounts of one snapshot's rules.
pub(crate) struct Accounts {
    /// It keeps a deleted policy's account for as long as its counters exist.
    namespaces: HashMap<String, NamespaceAccount>,
    by_rule: Vec<Option<PolicyAccount>>,
    pub namespace_count: usize,
}

/// A consistent reading of one policy's usage and budgets.
struct Usage {
    policy_bytes: usize,
    policy_budget: usize,
    namespace_bytes: usize,
    namespace_budget: usize,
}

impl Owner {
    /// `difference` wraps around to subtract.
    pub fn add_bytes(&self, difference: usize) {
        self.policy_bytes.fetch_add(difference, Relaxed);
        self.namespace_bytes.fetch_add(difference, Relaxed);
    }
}

impl Accounts {
    pub fn new(book: &Rulebook, previous: Option<&Self>) -> Self {
        // A domain's `(override)` rule has counters but no limits of its own.
        let origins = book.rules().iter().map(|active| {
            let has_counters = !active.rule.limits.is_empty() || active.policy.domain().is_some();
            has_counters.then(|| (active.policy.origin.namespace.as_str(), active.policy.origin.name.as_str()))
        });
        Self::from_names(&origins.collect::<Vec<_>>(), previous)
    }

    /// `names` has the namespace and the policy of each rule that has counters.
    pub(super) fn from_names(names: &[Option<(&str, &str)>], previous: Option<&Self>) -> Self {
        let mut namespaces = HashMap::<String, NamespaceAccount>::default();
        for &(namespace, policy) in names.iter().flatten() {
            let existing = previous.and_then(|previous| previous.namespaces.get(namespace));
            let account = namespaces.entry(namespace.into()).or_insert_with(|| NamespaceAccount {
                bytes: existing.map_or_default(|account| Arc::clone(&account.bytes)),
                policies: HashMap::default(),
            });
            account.policies.entry(policy.into()).or_insert_with(|| {
                let owners = existing.and_then(|account| account.policies.get(policy));
                owners.cloned().unwrap_or_else(|| create_owners(&account.bytes))
            });
        }
        let by_rule = names.iter().map(|name| {
            let (namespace, policy) = (*name)?;
            let policies = &namespaces[namespace].policies;
            Some(PolicyAccount { owners: policies[policy].clone(), policy_count: policies.len() })
        });
        let by_rule = by_rule.collect();
        let namespace_count = namespaces.len();
        for (namespace, account) in previous.iter().flat_map(|previous| &previous.namespaces) {
            for (policy, owners) in
                account.policies.iter().filter(|(_, [owner, _])| owner.policy_bytes.load(Relaxed) > 0)
            {
                let create_account =
                    || NamespaceAccount { bytes: Arc::clone(&account.bytes), policies: HashMap::default() };
                let policies = &mut namespaces.entry(namespace.clone()).or_insert_with(create_account).policies;
                policies.entry(policy.clone()).or_insert_with(|| owners.clone());
            }
        }
        Self { namespaces, by_rule, namespace_count }
    }

    pub(super) fn get_owner(&self, charge: &Charge) -> Option<&Arc<Owner>> {
        Some(&self.by_rule[charge.rule].as_ref()?.owners[usize::from(charge.limit.follows_utc())])
    }

    fn get_usage(&self, rule: usize, total_bytes: usize, capacity: usize) -> Option<Usage> {
        let PolicyAccount { owners: [owner, _], policy_count } = self.by_rule[rule].as_ref()?;
        let policy_bytes = owner.policy_bytes.load(Relaxed);
        let namespace_bytes = owner.namespace_bytes.load(Relaxed);
        let namespace_budget =
            compute_budget(capacity, total_bytes.saturating_sub(namespace_bytes), self.namespace_count);
        let policy_budget =
            compute_budget(namespace_budget, namespace_bytes.saturating_sub(policy_bytes), *policy_count);
        Some(Usage { policy_bytes, policy_budget, namespace_bytes, namespace_budget })
    }

    /// `total_bytes` and `capacity` are those of the store.
    pub(super) fn get_state(&self, rule: usize, total_bytes: usize, capacity: usize) -> BudgetState {
        // A budget is at least 16/25 of what the others leave free, so none is exhausted below this.
        if total_bytes < capacity / 2 {
            return BudgetState::Available;
        }
        let Some(usage) = self.get_usage(rule, total_bytes, capacity) else { return BudgetState::ReserveExhausted };
        if usage.policy_bytes < usage.policy_budget {
            return BudgetState::Available;
        }
        // The only namespace has the whole capacity as its budget, so its reserve is additional.
        let additional = if self.namespace_count > 1 { 0 } else { MIN_RESERVE_BYTES.max(capacity / 8) };
        let free_bytes = capacity.saturating_add(additional).saturating_sub(total_bytes);
        let max_bytes = free_bytes.saturating_mul(RESERVE_FACTOR).max(usage.namespace_budget + MIN_RESERVE_BYTES);
        if usage.namespace_bytes < max_bytes { BudgetState::Exhausted } else { BudgetState::ReserveExhausted }
    }

    pub(super) fn list_exhausted(&self, book: &Rulebook, total_bytes: usize, capacity: usize) -> Vec<ExhaustedBudget> {
        let exhausted = book.rules().iter().enumerate().filter_map(|(rule, active)| {
            let usage = self.get_usage(rule, total_bytes, capacity).filter(|it| it.policy_bytes >= it.policy_budget)?;
            let origin = &active.policy.origin;
            let (policy, used_bytes, budget_bytes) = if usage.namespace_bytes >= usage.namespace_budget {
                (None, usage.namespace_bytes, usage.namespace_budget)
            } else {
                (Some(origin.name.clone()), usage.policy_bytes, usage.policy_budget)
            };
            Some(ExhaustedBudget {
                namespace: origin.namespace.clone(),
                policy,
                is_in_redis: false,
                used_bytes,
                budget_bytes,
            })
        });
        let mut exhausted: Vec<_> = exhausted.collect();
        exhausted.sort_by(|a, b| (&a.namespace, &a.policy).cmp(&(&b.namespace, &b.policy)));
        exhausted.dedup_by(|a, b| (&a.namespace, &a.policy) == (&b.namespace, &b.policy));
        exhausted
    }
}

fn create_owners(namespace_bytes: &Arc<AtomicUsize>) -> [Arc<Owner>; 2] {
    let policy_bytes = Arc::<AtomicUsize>::default();
    [false, true].map(|follows_utc| {
        Arc::new(Owner {
            policy_bytes: Arc::clone(&policy_bytes),
            namespace_bytes: Arc::clone(namespace_bytes),
            follows_utc,
        })
    })
}
