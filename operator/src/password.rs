//! The password of the chart's Valkey, as the API server has it.

use futures::{Stream, StreamExt};
use k8s_openapi::api::core::v1::Secret;
use kube::runtime::watcher::watch_object;
use kube::{Api, Client};

use crate::watch::retrying;

/// The text under `key` in the Secret `name`, now and after each change. Nothing is emitted while it is missing.
pub fn watch_password(client: Client, namespace: &str, name: &str, key: String) -> impl Stream<Item = String> + use<> {
    let secrets = retrying("the Secret of Valkey", watch_object(Api::<Secret>::namespaced(client, namespace), name));
    secrets.filter_map(move |secret| {
        let bytes = secret.and_then(|secret| secret.data?.remove(&key));
        std::future::ready(bytes.and_then(|bytes| String::from_utf8(bytes.0).ok()))
    })
}
