//! Watches that never end.

use std::collections::BTreeSet;
use std::fmt::Debug;
use std::time::Duration;

use futures::{Stream, StreamExt, stream};
use kube::api::{ApiResource, DynamicObject};
use kube::runtime::watcher::{self, Event};
use kube::{Api, Client, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use weir_mesh::istio::Key;

use crate::RETRY;

/// How often to look for a kind whose CRD is not installed.
const LOOK_AGAIN: Duration = Duration::from_secs(2);
/// Each page is held parsed, and an EnvoyFilter is about 100 kB that way.
const PAGE: u32 = 50;

/// A watch's items. It starts again after each error.
pub(crate) fn retrying<T>(what: &'static str, watch: impl Stream<Item = watcher::Result<T>>) -> impl Stream<Item = T> {
    watch.filter_map(move |item| async move {
        if let Err(error) = &item {
            tokio::time::sleep(pause_after(error, what)).await;
        }
        item.ok()
    })
}

/// It is routine for a watch to expire, and it then lists again.
fn pause_after(error: &watcher::Error, what: &str) -> Duration {
    if matches!(error, watcher::Error::WatchError(status) if status.code == 410) {
        return RETRY / 20;
    }
    tracing::warn!(%error, "cannot watch {what}; trying again");
    RETRY
}

pub(crate) enum Seen<Object = DynamicObject> {
    Object(Key, Box<Object>),
    Deleted(Key),
    /// The list is over, and these are all that there are.
    Listed(BTreeSet<Key>),
    /// The cluster has no such kind.
    Absent,
}

/// The objects of a kind, in all namespaces. They are untyped, so a misshapen one is a problem of its own.
pub(crate) fn objects(client: &Client, resource: &ApiResource, labels: &str) -> impl Stream<Item = Seen> + use<> {
    watch_api(Api::all_with(client.clone(), resource), resource.plural.clone(), labels)
}

/// `description` names the objects in the log.
pub(crate) fn watch_api<Object>(
    api: Api<Object>,
    description: String,
    labels: &str,
) -> impl Stream<Item = Seen<Object>> + use<Object>
where
    Object: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
{
    let events = watcher::watcher(api, watcher::Config::default().labels(labels).page_size(PAGE)).boxed();
    let key = |object: &Object| (object.namespace().unwrap_or_default(), object.name_any());
    let start = (events, description, BTreeSet::new(), Duration::ZERO);
    stream::unfold(start, move |(mut events, what, mut listed, mut pause)| async move {
        let seen = loop {
            if !pause.is_zero() {
                tokio::time::sleep(std::mem::take(&mut pause)).await;
            }
            match events.next().await? {
                Ok(Event::Init) => listed.clear(),
                Ok(Event::InitApply(object)) => {
                    listed.insert(key(&object));
                    break Seen::Object(key(&object), object.into());
                }
                Ok(Event::InitDone) => break Seen::Listed(std::mem::take(&mut listed)),
                Ok(Event::Apply(object)) => break Seen::Object(key(&object), object.into()),
                Ok(Event::Delete(object)) => break Seen::Deleted(key(&object)),
                Err(watcher::Error::InitialListFailed(kube::Error::Api(status))) if status.code == 404 => {
                    pause = LOOK_AGAIN;
                    break Seen::Absent;
                }
                Err(error) => pause = pause_after(&error, &what),
            }
        };
        Some((seen, (events, what, listed, pause)))
    })
}
