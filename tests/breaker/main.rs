//! Circuit breakers, fallbacks and late costs, through two real Envoys, two replicas and Valkey.
#![cfg(test)]

mod costs;
mod fallbacks;
mod levels;
mod outcomes;
mod rig;
mod scenarios;
mod sharing;
mod stale;
mod states;
mod tuning;

use tokio::sync::Mutex;

/// Each test starts five programs, which would make the one beside it miss its times.
static ONE_AT_A_TIME: Mutex<()> = Mutex::const_new(());
