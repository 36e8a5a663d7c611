//! What a report must bring back for one breaker. It holds all that any replica needs to count the call.

use serde::{Deserialize, Serialize};

use crate::receipt::Receipt;
use crate::time::Micros;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Ticket {
    /// From [`crate::snapshot::Origin::id`].
    pub breaker: u64,
    /// When the call went on to the upstream, by the fleet's clock. A replica gives no two tickets the same time.
    pub issued: Micros,
    /// How long its caller said that it would wait, or zero.
    pub deadline: Micros,
    /// The replica that gave it.
    pub issuer: u32,
    /// How many calls its result stands for.
    pub weight: u16,
    /// How many calls it stands for while it has no answer. Unless that is none, the proxy tells when an answer begins.
    pub watched: u16,
    pub is_probe: bool,
}

impl Receipt for Ticket {}
