//! Weir's decisions, as plain functions of state, input and `now`.
//!
//! A [`snapshot`] is compiled into a [`rulebook`]. The rulebook turns a call into a [`check`]: a list of charges.
//! A store runs the atomic [`step`] over them, and the [`decision`] reads the result. A [`breaker`] may refuse first.

pub mod bill;
pub mod breaker;
pub mod check;
pub mod counter;
pub mod decision;
pub mod degrade;
pub mod digest;
pub mod explain;
pub mod fairness;
pub mod key;
pub mod leaders;
pub mod lease;
pub mod limit;
pub mod matcher;
pub mod pattern;
pub mod rate;
pub mod receipt;
pub mod request;
pub mod rulebook;
pub mod serving;
pub mod snapshot;
pub mod step;
pub mod switch;
pub mod time;
pub mod wire;
pub mod work;
