//! Makes Redis agree with what was decided without it: spends that it lacks, and spends that it should not have.

use std::sync::Arc;
use std::time::Instant;

use foldhash::HashMap;
use futures::{StreamExt, stream};
use weir_engine::digest::CounterId;
use weir_engine::fairness::{NamespaceId, compute_budget};
use weir_engine::lease::Slot;
use weir_engine::step::{self, Action, Charge, Outcome, Spending};
use weir_engine::time::Micros;

use super::waves::{Answer, Indices};
use super::{SharedStore, Terms};

/// Of each kind. Past it, a spend stays local, and a slot is left to expire.
const MAX_ARREARS: usize = 100_000;
/// Leaves most of each batch to checks.
const AT_ONCE: usize = 64;

#[derive(Default)]
pub(super) struct Arrears {
    /// What a replica's share has admitted, as a late cost, and until when its local counter holds any of it.
    spends: HashMap<CounterId, (Charge, Micros)>,
    /// The number of `spends` of each namespace.
    spend_counts: HashMap<NamespaceId, usize>,
    /// With their lease's tag.
    releases: Vec<(Slot, u32)>,
}

impl SharedStore {
    /// `charges` have their final outcomes, and those at `lost` have them from the fallback.
    pub(super) fn account_for(
        self: &Arc<Self>,
        charges: &[Charge],
        lost: &[usize],
        doubtful: Vec<(Indices, Option<Answer>)>,
    ) {
        let mut unsure: Indices = doubtful.iter().flat_map(|(indices, _)| indices.iter().copied()).collect();
        unsure.sort_unstable();
        self.owe(lost.iter().filter(|index| unsure.binary_search(index).is_err()).map(|&index| &charges[index]));

        // With no answer, a charge may have been made. It is not made again.
        for (indices, answer) in doubtful.into_iter().filter_map(|(indices, answer)| Some((indices, answer?))) {
            let own: Vec<_> = indices.iter().map(|&index| charges[index].clone()).collect();
            let (store, spending) = (Arc::clone(self), Spending::of(charges));
            tokio::spawn(async move {
                match answer.await {
                    Ok((mut part, None)) => {
                        // The lease does not name these slots, so no report will free them.
                        part.charges.retain(|it| it.is_spent() && (it.limit.takes_slots() || !spending.allows(it)));
                        store.undo(part.charges, part.lease_tag).await;
                    }
                    Ok(_) => store.owe(own.iter()),
                    Err(_) => {}
                }
            });
        }
    }

    fn owe<'a>(&self, charges: impl Iterator<Item = &'a Charge>) {
        let Arrears { spends, spend_counts, .. } = &mut *self.arrears.lock();
        let now = self.common.clock.now();
        for charge in charges.filter(|it| (it.is_spent() || it.action == Action::Settle) && !it.limit.takes_slots()) {
            let earlier = spends.remove(&charge.counter);
            let count = spend_counts.entry(charge.namespace_id).or_default();
            *count = count.saturating_sub(earlier.is_some().into());
            let earlier = earlier.filter(|(_, until)| *until > now);
            let units = charge.limit.units(charge.units + earlier.map_or(0, |(owed, _)| owed.units));
            // Another namespace may need the queue at any time, so none is the only tenant.
            if spends.len() < MAX_ARREARS
                && *count < compute_budget(MAX_ARREARS, spends.len().saturating_sub(*count), 2)
            {
                *count += 1;
                let owed = Charge { action: Action::Settle, units, outcome: Outcome::default(), ..charge.clone() };
                spends.insert(charge.counter, (owed, now + charge.outcome.standing.reset));
            }
        }
    }

    /// Takes back spends. Only a slot's release is safe to repeat, so only that is tried again.
    pub(super) async fn undo(&self, mut charges: Vec<Charge>, lease_tag: u32) {
        for charge in &mut charges {
            charge.action = Action::Undo;
        }
        let lost = self.run_unasked(&mut charges, lease_tag).await;
        let slots = lost.iter().filter_map(|&index| Some((Slot::of(&charges[index])?, lease_tag)));
        let releases = &mut self.arrears.lock().releases;
        releases.extend(slots.take(MAX_ARREARS - releases.len()));
    }

    /// Sends what is owed to the primaries that are well, and forgets what no longer counts.
    pub(super) async fn pay_arrears(&self) {
        let (now, is_well) = (self.common.clock.now(), self.routes.well_groups());
        let (spends, releases): (Vec<_>, Vec<_>) = {
            let Arrears { spends, spend_counts, releases } = &mut *self.arrears.lock();
            spends.retain(|_, (_, until)| *until > now);
            releases.retain(|(slot, _)| slot.until > now);
            let due = spends.extract_if(|&counter, _| is_well(counter)).map(|(_, (charge, _))| charge).collect();
            spend_counts.clear();
            for (charge, _) in spends.values() {
                *spend_counts.entry(charge.namespace_id).or_default() += 1;
            }
            (due, releases.extract_if(.., |(slot, _)| is_well(slot.counter)).collect())
        };
        stream::iter(releases).for_each_concurrent(AT_ONCE, |(slot, tag)| self.undo(vec![slot.undo()], tag)).await;
        let settle = |charge: Charge| async move {
            let units = self.fallback.still_counts(&charge, self.replicas());
            self.run_unasked(&mut [Charge { units, ..charge }], 0).await;
        };
        stream::iter(spends).for_each_concurrent(AT_ONCE, settle).await;
    }

    /// For charges that no caller waits for. Returns those that were lost.
    async fn run_unasked(&self, charges: &mut [Charge], lease_tag: u32) -> Indices {
        step::gather(charges);
        let budget = self.common.settings.timeout;
        self.run_waves(charges, &Terms { started: Instant::now(), budget, patience: Micros::ZERO, lease_tag })
            .await
            .lost
    }
}
