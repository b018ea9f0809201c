//! Watches that outlast the API server's outages.

use std::fmt::Debug;
use std::sync::Arc;

use futures::StreamExt;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Resource};
use serde::de::DeserializeOwned;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tracing::warn;

use super::Backoff;

pub enum Update<T> {
    /// Everything there is: at the start, and after a gap in the watch.
    All(Vec<T>),
    Put(T),
    Gone(T),
}

/// Feeds `apply` for ever. Objects pass through `trim` as they arrive, so a large list is never held whole.
pub async fn follow<K, T>(api: Api<K>, config: watcher::Config, trim: fn(K) -> T, mut apply: impl FnMut(Update<T>))
where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static,
{
    let mut events = watcher::watcher(api, config).boxed();
    let mut listed = Vec::new();
    let mut backoff = Backoff::default();
    while let Some(event) = events.next().await {
        match event {
            Ok(Event::Init) => listed.clear(),
            Ok(Event::InitApply(object)) => listed.push(trim(object)),
            Ok(Event::InitDone) => {
                backoff.reset();
                apply(Update::All(std::mem::take(&mut listed)));
            }
            Ok(Event::Apply(object)) => {
                backoff.reset();
                apply(Update::Put(trim(object)));
            }
            Ok(Event::Delete(object)) => apply(Update::Gone(trim(object))),
            // Routine after a pause; a new list follows.
            Err(watcher::Error::WatchError(status)) if status.code == 410 => {}
            Err(error) => {
                warn!(resource = %K::plural(&()), %error, "watch failed; retrying");
                backoff.pause().await;
            }
        }
    }
}

/// One object's latest state; `None` while it does not exist.
pub type Watched<K> = watch::Receiver<Option<Arc<K>>>;

/// Follows the object `name`, and returns once its present state is known.
pub async fn watch_one<K>(tasks: &mut JoinSet<()>, api: Api<K>, name: &str) -> Watched<K>
where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + Sync + 'static,
{
    watch_one_as(tasks, api, name, |object| object.map(Arc::new)).await
}

/// As [`watch_one`], holding what `read` makes of the object or of its absence.
pub async fn watch_one_as<K, T>(
    tasks: &mut JoinSet<()>,
    api: Api<K>,
    name: &str,
    read: fn(Option<K>) -> T,
) -> watch::Receiver<T>
where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + Sync + 'static,
    T: Send + Sync + 'static,
{
    let (sender, mut receiver) = watch::channel(read(None));
    let config = watcher::Config::default().fields(&format!("metadata.name={name}"));
    tasks.spawn(follow(
        api,
        config,
        |object| object,
        move |update| {
            sender.send_replace(read(match update {
                Update::All(mut objects) => objects.pop(),
                Update::Put(object) => Some(object),
                Update::Gone(_) => None,
            }));
        },
    ));
    // An error means that `tasks` is shutting down, and the caller with it.
    let _ = receiver.changed().await;
    receiver
}
