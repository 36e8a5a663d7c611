//! The replicas' roll call in Redis, from which each learns how many they are and what secret they share.

use std::collections::VecDeque;
use std::num::NonZeroU32;
use std::sync::LazyLock;

use redis::Script;
use redis::aio::MultiplexedConnection;
use weir_engine::digest::Secret;

use super::Common;
use super::dial::Failure;

const REPLICA_SECONDS: u32 = 3;
/// Counters outlast a time with no replica only while the secret does.
const SECRET_SECONDS: u32 = 400 * 86_400;
/// The first replica to reach Redis after an outage finds itself alone. So the count is the highest of so many.
const CALLS_REMEMBERED: usize = 4;

static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("roll.lua")));

pub(super) struct Roll {
    counts: VecDeque<NonZeroU32>,
    pub replicas: NonZeroU32,
    pub secret: Secret,
}

impl Roll {
    /// `secret` is offered if Redis has none.
    pub fn new(replicas: NonZeroU32, secret: Secret) -> Self {
        Self { counts: [replicas].into(), replicas, secret }
    }

    pub async fn answer(&mut self, common: &Common, mut connection: MultiplexedConnection) -> Result<(), Failure> {
        let mut call = SCRIPT.key(&["replicas", "secret"].map(|name| common.keys.named(0, name)));
        call.arg(common.replica).arg(format!("{:032x}", u128::from_be_bytes(self.secret.0)));
        call.arg(REPLICA_SECONDS).arg(SECRET_SECONDS);
        let (count, secret): (u32, String) = common.settings.unless_silent(call.invoke_async(&mut connection)).await?;
        self.secret = Secret(u128::from_str_radix(&secret, 16).map_err(|_| Failure::Unreadable)?.to_be_bytes());
        let count = NonZeroU32::new(count).ok_or(Failure::Unreadable)?;
        self.counts.truncate(CALLS_REMEMBERED - 1);
        self.counts.push_front(count);
        self.replicas = self.counts.iter().copied().max().unwrap_or(count);
        Ok(())
    }
}
