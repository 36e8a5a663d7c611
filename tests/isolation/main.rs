//! No client, peer or namespace can disable a limit, exhaust memory or delay another namespace.
#![cfg(test)]

mod clients;
mod clock;
mod control_plane;
mod memory;
mod snapshot;
mod store;

use tokio::sync::Mutex;

/// Each test saturates a small machine, and would make a concurrent one miss its deadlines.
static SERIAL_LOCK: Mutex<()> = Mutex::const_new(());

/// Moves policies from `shop` to another namespace.
fn set_namespace(policies: &str, namespace: &str) -> String {
    policies.replace("namespace: shop", &format!("namespace: {namespace}"))
}
