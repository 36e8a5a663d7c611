//! The server for Envoy's rate-limit API.
//!
//! A [`Limiter`] answers calls from a snapshot and a store. A [`Server`] puts it on a gRPC port, and [`admin`] serves
//! probes and metrics. The [`console`] shows people what it is doing.

pub mod admin;
mod billing;
mod breakers;
mod call;
mod callers;
mod clock;
mod connection;
pub mod console;
mod degrade;
mod held;
mod inspect;
mod limiter;
mod listener;
mod loader;
mod memory;
mod memory_budget;
mod metrics;
mod reply;
mod report;
mod server;
mod shared;
mod status_log;
mod tls;
mod traces;

pub use self::limiter::Limiter;
pub use self::loader::give_way;
pub use self::memory_budget::MemoryBudget;
pub use self::server::Server;
pub use self::shared::{BadUrl, Failure, ManagedPassword, RedisSettings, RedisUrl};
pub use self::tls::{BadTlsFile, Tls, TlsFiles};
pub use self::traces::Traces;

/// The messages of `proto/rls.proto`.
#[allow(clippy::pedantic, reason = "generated")]
pub mod proto {
    include!(concat!(env!("OUT_DIR"), "/envoy.service.ratelimit.v3.rs"));

    pub(crate) const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/rls.bin"));
}
