//! Policies applied with kubectl to a real API server.
#![cfg(test)]

mod breaker;
mod dashboard;
mod degrade;
mod end_to_end;
mod looking;
mod operator;
mod schema;
mod site;
mod switches;

use tokio::sync::Mutex;

/// An API server that is starting takes every core, and would slow the test beside it.
static ONE_AT_A_TIME: Mutex<()> = Mutex::const_new(());
