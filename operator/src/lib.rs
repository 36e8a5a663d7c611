//! The operator: it watches policies and their targets, plans each namespace, and writes the snapshot, the
//! mesh's config and each policy's status.

mod contact;
mod controller;
mod election;
mod filters;
mod gauges;
mod leader;
mod mesh;
mod password;
mod plan;
mod policies;
mod registration;
mod replicas;
mod report;
pub mod snapshot_store;
mod status;
mod status_queue;
mod watch;
mod writes;

use std::time::Duration;

pub use self::contact::{AskError, Replica};
pub use self::election::get_leader;
pub use self::leader::{Config, Operator};
pub use self::mesh::MeshConfig;
pub use self::password::watch_password;
pub use self::policies::origin;
pub use self::registration::Registration;

/// The field manager of every write, and the reporter of every Event.
const MANAGER: &str = "weir";
/// How soon a failed watch or write is tried again.
const RETRY: Duration = Duration::from_secs(1);
