//! Kubernetes' timestamps. They are of an older `jiff` than the one that the engine converts.

use k8s_openapi::jiff::Timestamp;
use weir_engine::time::Micros;

/// What is before the epoch is the epoch.
pub fn micros(time: Timestamp) -> Micros {
    Micros(time.as_microsecond().try_into().unwrap_or_default())
}

pub fn timestamp(time: Micros) -> Timestamp {
    Timestamp::UNIX_EPOCH.checked_add(std::time::Duration::from(time)).unwrap_or(Timestamp::MAX)
}
