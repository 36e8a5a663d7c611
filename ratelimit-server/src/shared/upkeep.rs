//! What the store does between checks: the roll call, and watching its own health.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use weir_engine::serving::Store;

use super::SharedStore;
use super::dial::Failure;
use super::roll::Roll;
use super::usage;

const TICK: Duration = Duration::from_millis(500);
/// Until Redis has answered or failed, the replica is not ready.
const FIRST_TICK: Duration = Duration::from_millis(10);
const BUDGET_INTERVAL: Duration = Duration::from_millis(250);
const VOLUME_HINT: &str = "If the PersistentVolumeClaim weir-valkey is Pending, set the chart value \
    valkey.persistence.storageClass, or set valkey.persistence.enabled=false.";
/// With checks falling back for so many ticks in a row, Redis is failing even if no fault shows.
const SLOW_TICKS: u32 = 4;

impl SharedStore {
    /// Runs for as long as it is polled.
    pub(crate) async fn keep(self: Arc<Self>) {
        let pay = async {
            loop {
                tokio::time::sleep(TICK).await;
                self.pay_arrears().await;
            }
        };
        tokio::join!(self.routes.follow(), self.watch(), pay, self.enforce_budgets(), self.apply_password());
    }

    async fn enforce_budgets(&self) {
        let mut applied_cache_budgets = HashMap::default();
        loop {
            tokio::time::sleep(BUDGET_INTERVAL).await;
            // While a primary does not answer, the last budgets apply.
            let Some(memory) = usage::query_memory(&self.common, &self.routes).await else { continue };
            let memory = memory.is_bounded.then_some(memory);
            self.cache_budgets.set_memory(memory);
            self.common.usage.update_budgets(&self.common, &self.routes, memory).await;
            self.trim_response_caches(&mut applied_cache_budgets).await;
        }
    }

    async fn apply_password(&self) {
        let settings = &self.common.settings;
        let Some(password) = &settings.managed_password else { return };
        loop {
            tokio::time::sleep(TICK).await;
            if let Some(connection) = self.routes.owner(0).and_then(|node| node.connection())
                && let Err(error) = settings.unless_silent(password.apply(connection)).await
            {
                tracing::warn!(%error, "cannot set the password of Valkey");
            }
        }
    }

    async fn watch(&self) {
        let (metrics, settings) = (&self.common.metrics, &self.common.settings);
        let mut roll = Roll::new(settings.replicas, *self.secret.borrow());
        let (mut roll_fault, mut fallbacks, mut slow_ticks) = (None::<Failure>, 0, 0);
        loop {
            if let Some(connection) = self.routes.owner(0).and_then(|node| node.connection()) {
                if self.agreed.load().is_none() && self.health.borrow().is_some() && roll_fault.is_none() {
                    // Redis may have come back empty. Replicas that know the fleet's secret go first.
                    tokio::time::sleep(2 * TICK).await;
                }
                roll_fault = roll.answer(&self.common, connection).await.err();
                if roll_fault.is_none() {
                    self.replicas.store(roll.replicas.get(), Relaxed);
                    self.secret.send_if_modified(|secret| std::mem::replace(secret, roll.secret) != roll.secret);
                    self.agreed.store(Some(Arc::new(roll.secret)));
                }
            }
            metrics.replicas.set(roll.replicas.get().into());
            let is_agreed = self.agreed.load().is_some();
            let before = std::mem::replace(&mut fallbacks, self.failed_checks.load(Relaxed));
            let fault = self.routes.trouble().or_else(|| {
                roll_fault.as_ref().filter(|it| !is_agreed || it.is_cluster_down()).map(ToString::to_string)
            });
            slow_ticks = if fallbacks > before && fault.is_none() { slow_ticks + 1 } else { 0 };
            let slow = (slow_ticks >= SLOW_TICKS).then(|| "some checks get no answer within their deadline".into());
            match fault.or(slow) {
                Some(cause) if !is_agreed && settings.managed_password.is_some() => {
                    self.report(Store::RedisFailing(format!("{cause}. {VOLUME_HINT}")));
                }
                Some(cause) => self.report(Store::RedisFailing(cause)),
                None if is_agreed => {
                    self.report(Store::Redis);
                    self.refusals.sweep(Instant::now());
                }
                None => {}
            }
            tokio::time::sleep(if self.health.borrow().is_some() { TICK } else { FIRST_TICK }).await;
        }
    }

    fn report(&self, health: Store) {
        self.common.metrics.up.set((health == Store::Redis).into());
        if self.health.send_replace(Some(health.clone())).as_ref() != Some(&health) {
            if let Store::RedisFailing(cause) = health {
                tracing::error!(cause, "Redis is failing, so checks follow their failureMode");
            } else {
                tracing::info!("counting in Redis");
            }
        }
    }
}
