//! Starts the real programs that the suites and the demo run: Weir, Envoy, Valkey, etcd and kube-apiserver.
//!
//! Only the [`shop`] is a mock. Everything listens on loopback, and ends when its handle is dropped.

pub mod client;
pub mod cluster;
pub mod envoy;
pub mod istio;
pub mod jwt;
pub mod log;
pub mod pki;
pub mod pod_network;
pub mod policy;
pub mod process;
pub mod rls;
pub mod shop;
pub mod store;
pub mod weir;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

/// Long enough for a busy machine. Only a failing test waits this long.
const PATIENCE: Duration = Duration::from_secs(45);

/// How long to watch for something that must not happen.
pub const QUIET: Duration = Duration::from_secs(2);

/// A path in the checkout.
pub fn checkout(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name(path)
}

/// Tries until `attempt` succeeds. If it never does, the error is its last one.
pub async fn eventually<T>(mut attempt: impl AsyncFnMut() -> Result<T>) -> Result<T> {
    let started = Instant::now();
    loop {
        match attempt().await {
            Err(_) if started.elapsed() < PATIENCE => tokio::time::sleep(Duration::from_millis(20)).await,
            result => return result.with_context(|| format!("still so after {PATIENCE:?}")),
        }
    }
}

/// Waits until `read` gives `wanted`.
pub async fn until<T: PartialEq<U> + std::fmt::Debug, U: std::fmt::Debug>(
    wanted: U,
    mut read: impl AsyncFnMut() -> Result<T>,
) -> Result<()> {
    eventually(async || {
        let found = read().await?;
        anyhow::ensure!(found == wanted, "found {found:?}, and not {wanted:?}");
        Ok(())
    })
    .await
}
