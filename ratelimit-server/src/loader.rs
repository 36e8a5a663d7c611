//! Keeps the latest snapshot active: it loads each one, and loads it again when a switch expires.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use foldhash::{HashMap, HashSet};
use futures::{FutureExt, Stream, StreamExt};
use tokio::sync::watch;
use weir_engine::digest::Secret;
use weir_engine::rulebook::RuleRegexError;
use weir_engine::snapshot::Snapshot;
use weir_engine::time::Micros;

use crate::clock::get_utc_now;
use crate::limiter::Limiter;

/// Timers are monotonic, so the system clock is read at least this often in case it has been set.
const CLOCK_POLL_INTERVAL: Duration = Duration::from_millis(250);

/// Lets the threads that answer calls go before this one, for the rest of its life. On a busy CPU it gets a tenth.
pub fn give_way() {
    _ = rustix::process::setpriority_process(None, 10);
}

/// Calls `on_loaded` after each load. If `snapshots` ends, the last snapshot stays active.
pub(crate) async fn run(
    snapshots: impl Stream<Item = Snapshot>,
    limiter: &Arc<Limiter>,
    on_loaded: impl AsyncFn(),
) -> Infallible {
    let (_local_secret, local_secrets) = watch::channel(Secret(rand::random()));
    let mut secrets = limiter.shared().map_or(local_secrets, |store| store.secret());
    if let Some(store) = limiter.shared() {
        // A replica that took traffic first would count it by itself.
        _ = store.health().wait_for(Option::is_some).await;
    }
    let mut snapshots = pin!(snapshots.fuse());
    let mut active: Option<Arc<Snapshot>> = None;
    let mut loaded_at = Micros::ZERO;
    loop {
        let mut next = tokio::select! {
            Some(snapshot) = snapshots.next() => Some(snapshot),
            () = wait_for_switch_change(active.as_deref(), loaded_at) => None,
            _ = secrets.changed() => None,
        };
        // Only the latest matters, so a namespace that is edited constantly builds no queue for the others.
        while let Some(Some(snapshot)) = snapshots.next().now_or_never() {
            next = Some(snapshot);
        }
        let secret = *secrets.borrow_and_update();
        loaded_at = get_utc_now();
        let (loader, previous) = (Arc::clone(limiter), active.clone());
        let loading = tokio::task::spawn_blocking(move || {
            give_way();
            let snapshot = next.or_else(|| previous.as_deref().cloned())?;
            Some(load_supported_policies(&loader, snapshot, previous.as_deref(), secret, loaded_at))
        });
        if let Ok(Some(snapshot)) = loading.await {
            let policies = snapshot.policies.len();
            if active.replace(Arc::new(snapshot)).is_none() {
                // A new replica must not let calls through a breaker that is open.
                limiter.sync_breakers(true).await;
            }
            on_loaded().await;
            tracing::info!(policies, "policies are in force");
        }
    }
}

/// Resolves when the set of active switches differs from that at `loaded_at`, whichever way the clock has moved.
async fn wait_for_switch_change(snapshot: Option<&Snapshot>, loaded_at: Micros) {
    let Some(snapshot) = snapshot.filter(|snapshot| !snapshot.switches.is_empty()) else {
        return std::future::pending().await;
    };
    let next_expiry = snapshot.next_change(loaded_at);
    while snapshot.next_change(get_utc_now()) == next_expiry {
        let remaining = next_expiry.unwrap_or(Micros::MAX) - get_utc_now();
        tokio::time::sleep(CLOCK_POLL_INTERVAL.min(remaining.into())).await;
    }
}

/// Loads `snapshot`, with the `previous` version of each policy that this release cannot enforce. Returns the result.
fn load_supported_policies(
    limiter: &Limiter,
    mut snapshot: Snapshot,
    previous: Option<&Snapshot>,
    secret: Secret,
    now: Micros,
) -> Snapshot {
    loop {
        restore_previous_versions(&mut snapshot, previous);
        // A previous version has compiled before, so the second attempt succeeds.
        let Err(RuleRegexError(invalid)) = limiter.load(&snapshot, secret, now) else { break };
        let keys: HashSet<_> = invalid.iter().map(|policy| &policy.key).collect();
        snapshot.policies.retain(|policy| !keys.contains(&policy.origin.key()));
        snapshot.unsupported.extend(invalid);
    }
    if previous.is_none_or(|previous| previous.unsupported != snapshot.unsupported) {
        for policy in &snapshot.unsupported {
            tracing::error!(policy = policy.key, cause = policy.cause, "this release cannot enforce the stored policy");
        }
    }
    snapshot
}

fn restore_previous_versions(snapshot: &mut Snapshot, previous: Option<&Snapshot>) {
    let Some(previous) = previous.filter(|_| !snapshot.unsupported.is_empty()) else { return };
    let mut missing: HashMap<_, _> = snapshot.unsupported.iter().map(|policy| (&policy.key, &policy.uid)).collect();
    for policy in &snapshot.policies {
        missing.remove(&policy.origin.key());
    }
    let is_missing = |origin: &weir_engine::snapshot::Origin| missing.get(&origin.key()) == Some(&&origin.uid);
    snapshot.policies.extend(previous.policies.iter().filter(|policy| is_missing(&policy.origin)).cloned());
    snapshot.sort_by_precedence();
}
