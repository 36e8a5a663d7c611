//! The share of a check that one atomic step decides.

use smallvec::SmallVec;
use weir_engine::counter::Counter;
use weir_engine::digest::CounterId;
use weir_engine::limit::{Limit, Moment};
use weir_engine::step::{Charge, Spending};
use weir_engine::time::Micros;

pub(super) struct Part {
    /// Gathered. One that comes back as a `Skip` found no room in the store.
    pub charges: Vec<Charge>,
    /// What the rest of the check has ruled out.
    pub spending: Spending,
    /// Take only from limits that have plenty left, since another part may yet refuse.
    pub keeps_reserve: bool,
    /// The namespaces whose charges may not create a key or grow a window.
    pub over_budget: SmallVec<u64, 2>,
    pub patience: Micros,
    pub lease_tag: u32,
    /// Once it has run: the store's time.
    pub now: Micros,
    /// Once it has run, unless it surely went through: each counter as it was before anything was taken.
    pub tested: Vec<(CounterId, Counter)>,
}

impl Part {
    /// The charges of `check` at `indices`.
    pub fn new(check: &[Charge], indices: &[usize], patience: Micros, lease_tag: u32) -> Self {
        let mut charges: Vec<_> = indices.iter().map(|&index| check[index].clone()).collect();
        for charge in &mut charges {
            // A slot must outlast a wait that this part does not know of.
            if let Limit::Concurrency { lease_timeout, .. } = &mut charge.limit {
                let waits = check.iter().enumerate().filter_map(|(index, other)| match other.limit {
                    Limit::LeakyBucket { max_wait, .. } if !other.shadow && !indices.contains(&index) => Some(max_wait),
                    _ => None,
                });
                *lease_timeout = *lease_timeout + waits.max().unwrap_or_default().min(patience);
            }
        }
        let spending = Spending::of(check);
        Self {
            charges,
            spending,
            keeps_reserve: false,
            over_budget: SmallVec::new(),
            patience,
            lease_tag,
            now: Micros::ZERO,
            tested: Vec::new(),
        }
    }

    pub fn moment(&self) -> Moment {
        Moment { now: self.now, utc_offset: 0, patience: self.patience, lease_tag: self.lease_tag }
    }
}
