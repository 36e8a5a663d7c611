//! Replicas of the server that share real Valkey and Redis.
#![cfg(test)]

mod access;
mod chaos;
mod exact;
mod failure_mode;
mod fleet;
mod flood;
mod stored;

use tokio::sync::Mutex;

/// Each test keeps both cores of a small machine busy, and would make the one beside it miss its deadlines.
static ONE_AT_A_TIME: Mutex<()> = Mutex::const_new(());
