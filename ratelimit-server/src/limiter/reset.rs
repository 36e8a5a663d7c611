//! Carries out the switches that reset a key. A switch names a key by its id, so it must wait for a call with that key.

use std::time::Instant;

use weir_engine::check::Reset;
use weir_engine::step::{self, Action, Charge};
use weir_engine::time::Micros;

use super::{Limiter, Loaded};
use crate::shared::Terms;

impl Loaded {
    pub(super) fn has_done(&self, reset: &Reset) -> bool {
        self.resets_done.lock().contains(&reset.claim.counter)
    }
}

impl Limiter {
    /// While Redis fails, a reset stays undone.
    pub(crate) async fn reset(&self, loaded: &Loaded, resets: Vec<Reset>) {
        for Reset { claim, mut refunds } in resets {
            let mut claim = [claim];
            self.run_alone(loaded, &mut claim).await;
            if claim[0].is_spent() {
                self.run_alone(loaded, &mut refunds).await;
                if refunds.iter().any(|refund| refund.action == Action::Skip) && self.shared().is_some() {
                    claim[0].action = Action::Undo;
                    self.run_alone(loaded, &mut claim).await;
                }
            }
            if claim[0].action == Action::Take {
                loaded.resets_done.lock().insert(claim[0].counter);
            }
        }
    }

    /// Runs charges that no proxy is waiting for.
    pub(crate) async fn run_alone(&self, loaded: &Loaded, charges: &mut [Charge]) {
        let Some(store) = self.shared() else { return self.run_in_memory(loaded, charges) };
        step::gather(charges);
        let budget = store.budget(Micros::MAX);
        let terms = Terms { started: Instant::now(), budget, patience: Micros::ZERO, lease_tag: 0 };
        store.decide(charges, &loaded.secret, &loaded.accounts, &terms).await;
    }

    /// The same, for a server with no Redis.
    pub(crate) fn run_in_memory(&self, loaded: &Loaded, charges: &mut [Charge]) {
        self.memory.run(charges, &loaded.accounts, || self.clock.get_moment(Micros::ZERO, 0));
    }
}
