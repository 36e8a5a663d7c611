//! Division of a bounded resource between tenants, so that no tenant can exhaust it for the others.

use std::collections::VecDeque;
use std::hash::Hash;

use foldhash::HashMap;

/// A keyed digest of a namespace's name. It is equal on all replicas that share a store.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct NamespaceId(pub u32);

/// Returns one tenant's budget: four fifths of the capacity that the other tenants do not use.
///
/// A tenant that reaches its budget therefore leaves capacity free, and a quiet tenant reserves none. The only tenant
/// gets all of `capacity`. Every tenant gets at least an eighth of an equal share, so the sum of all tenants' usage
/// can reach 9/8 of `capacity`.
pub fn compute_budget(capacity: usize, used_by_others: usize, tenant_count: usize) -> usize {
    let available = capacity.saturating_sub(used_by_others);
    let budget = if tenant_count > 1 { available - available / 5 } else { available };
    budget.max(capacity / 8 / tenant_count.max(1))
}

/// Formats a size in KiB below 10 MiB, and in MiB from there, rounded up.
pub fn format_bytes(bytes: usize) -> String {
    if bytes < 10 << 20 {
        format!("{} KiB", bytes.div_ceil(1 << 10))
    } else {
        format!("{} MiB", bytes.div_ceil(1 << 20))
    }
}

/// A queue that serves tenants in round-robin order, and each tenant's items in insertion order.
pub struct FairQueue<Tenant, Item> {
    queues: HashMap<Tenant, VecDeque<Item>>,
    order: VecDeque<Tenant>,
}

impl<Tenant, Item> Default for FairQueue<Tenant, Item> {
    fn default() -> Self {
        Self { queues: HashMap::default(), order: VecDeque::new() }
    }
}

impl<Tenant: Clone + Eq + Hash, Item> FairQueue<Tenant, Item> {
    pub fn is_empty(&self) -> bool {
        self.order.is_empty()
    }

    pub fn push(&mut self, tenant: Tenant, item: Item) {
        let queue = self.queues.entry(tenant).or_insert_with_key(|tenant| {
            self.order.push_back(tenant.clone());
            VecDeque::new()
        });
        queue.push_back(item);
    }

    pub fn pop(&mut self) -> Option<Item> {
        let tenant = self.order.pop_front()?;
        let queue = self.queues.get_mut(&tenant)?;
        let item = queue.pop_front();
        if queue.is_empty() {
            self.queues.remove(&tenant);
        } else {
            self.order.push_back(tenant);
        }
        item
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tenants_that_each_use_their_whole_budget_leave_a_budget_for_the_next() {
        let mut total = 0;
        for _ in 0..100 {
            let budget = compute_budget(800_000, total, 100);
            assert!(budget >= 1000);
            total += budget;
        }
        assert!(total <= 900_000);
        assert_eq!(compute_budget(800_000, 0, 1), 800_000);
    }

    #[test]
    fn a_long_queue_delays_another_tenant_by_one_item() {
        let mut queue = FairQueue::default();
        for item in ["a1", "a2", "a3", "b1", "b2"] {
            queue.push(&item[..1], item);
        }
        assert_eq!(std::iter::from_fn(|| queue.pop()).collect::<Vec<_>>(), ["a1", "b1", "a2", "b2", "a3"]);
    }
}
