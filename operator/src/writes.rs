//! Counts and bounds the operator's writes.

use std::time::Duration;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::registry::Registry;

/// Between batches the loop looks for edits, so a long run of writes never holds one up.
pub(crate) const BATCH: usize = 16;
const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
pub(crate) enum WriteError {
    #[error("{}", .0.message)]
    Refused(Box<kube::core::Status>),
    #[error(transparent)]
    Api(kube::Error),
    #[error("the API server did not answer in {TIMEOUT:?}")]
    Timeout,
}

#[derive(Clone, Default)]
pub(crate) struct Writes {
    all: Counter,
    failed: Counter,
}

impl Writes {
    pub fn new(registry: &mut Registry) -> Self {
        let writes = Self::default();
        registry.register("operator_writes", "Writes of the snapshot, a mesh object or a status", writes.all.clone());
        registry.register("operator_write_failures", "Writes that failed, and are tried again", writes.failed.clone());
        writes
    }

    pub async fn run<T>(&self, write: impl Future<Output = kube::Result<T>>) -> Result<T, WriteError> {
        self.all.inc();
        let result = match tokio::time::timeout(TIMEOUT, write).await {
            Ok(Ok(written)) => return Ok(written),
            Ok(Err(kube::Error::Api(status))) => WriteError::Refused(status),
            Ok(Err(error)) => WriteError::Api(error),
            Err(_) => WriteError::Timeout,
        };
        self.failed.inc();
        Err(result)
    }
}
