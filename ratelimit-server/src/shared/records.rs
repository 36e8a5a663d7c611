//! Small records that replicas move by compare-and-set.

use std::sync::LazyLock;
use std::time::Duration;

use redis::Script;
use weir_engine::time::Micros;

use super::SharedStore;
use super::keys::GROUPS;

/// A replica that still has a record writes it again when it expires.
const RECORD_SECONDS: u32 = 7 * 86_400;
const VERSION_BYTES: usize = 16;

static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("swap.lua")));

/// A record as Redis has it. Both parts are empty if it has none.
#[derive(Clone, Debug, Default)]
pub(crate) struct Stored {
    pub version: String,
    pub text: String,
}

pub(crate) struct Swap<'a> {
    pub id: u64,
    pub known_version: &'a str,
    pub new: Option<&'a Stored>,
}

impl Stored {
    pub fn new(text: String) -> Self {
        Self { version: format!("{:016x}", rand::random::<u64>()), text }
    }
}

impl SharedStore {
    /// Records with the same group can be swapped in one call.
    pub fn group_of(&self, id: u64) -> usize {
        if self.common.is_sharded() { group(id) } else { 0 }
    }

    /// Returns the store's time, and for each swap whose version was not the stored one, what is stored.
    pub async fn swap(&self, kind: &str, swaps: &[Swap<'_>]) -> Option<(Micros, Vec<Option<Stored>>)> {
        let mut connection = self.routes.owner(group(swaps.first()?.id))?.connection()?;
        let mut call = SCRIPT.arg(RECORD_SECONDS);
        for Swap { id, known_version, new } in swaps {
            call.key(self.common.keys.named(group(*id), &format!("{kind}:{id:016x}")));
            call.arg(known_version).arg(new.map_or_else(String::new, |new| format!("{}{}", new.version, new.text)));
        }
        let answer = tokio::time::timeout(self.common.settings.timeout, call.invoke_async(&mut connection));
        let (seconds, micros, found): (u64, u32, Vec<Option<String>>) = answer.await.ok()?.ok()?;
        let stored = |value: String| {
            let (version, text) = value.split_at_checked(VERSION_BYTES).unwrap_or((&value, ""));
            Stored { version: version.into(), text: text.into() }
        };
        let now = Duration::from_secs(seconds) + Duration::from_micros(micros.into());
        Some((now.into(), found.into_iter().map(|value| value.map(stored)).collect()))
    }
}

pub(super) fn group(id: u64) -> usize {
    usize::from(id.to_le_bytes()[0]) % GROUPS
}
