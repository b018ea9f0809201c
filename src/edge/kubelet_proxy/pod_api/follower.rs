//! Keeps a watched collection up to date with kube-apiserver, and its slices with the site.
//!
//! After an outage, kube-apiserver's watch continues from where it stopped. The list is fetched again only if that is no
//! longer possible, so a link that flaps causes little traffic.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use http::StatusCode;
use serde_json::Value;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;
use tracing::{Instrument, debug, info_span};

use super::PodApi;
use super::collection::Collection;
use super::handler::{get_as, is_temporary_failure};
use super::list::Fetched;
use crate::edge::kubelet_proxy::event_reader::{Event, EventKind, EventReader};
use crate::edge::kubelet_proxy::handler::sanitized;
use crate::k8s::{Backoff, StatusError};

/// A watch that has lasted this long resets the backoff.
const STABLE_WATCH: Duration = Duration::from_secs(10);
/// kube-apiserver authorizes each new watch, so this is how long a permission that was taken away goes on working.
const WATCH_SECONDS: std::ops::Range<u32> = 300..600;

/// What to do after a list or a watch has ended.
enum Next {
    Watch,
    List,
    /// End the callers' watches with this `Status`.
    Fail(Value),
}

impl PodApi {
    /// Starts the task unless it is running. It ends when the last handle is dropped.
    pub(super) fn follow(self: &Arc<Self>, collection: &Arc<Collection>) -> Arc<AbortOnDropHandle<()>> {
        let mut running = collection.follower.lock();
        running.upgrade().unwrap_or_else(|| {
            let span = info_span!("follow", account = collection.caller.account, path = collection.target.path);
            let (api, collection) = (self.clone(), collection.clone());
            let task = async move {
                tokio::join!(api.follow_upstream(&collection), api.follow_site(&collection));
            };

            let handle = Arc::new(AbortOnDropHandle::new(tokio::spawn(task.instrument(span))));
            *running = Arc::downgrade(&handle);
            handle
        })
    }

    async fn follow_site(&self, collection: &Collection) {
        let mut views = self.site.subscribe();
        while collection.is_rewritten() {
            collection.refresh();
            let _ = views.changed().await;
        }
    }

    async fn follow_upstream(&self, collection: &Collection) {
        let mut backoff = Backoff::default();
        let mut needs_list = false;
        loop {
            self.upstream.until_online().await;
            let started = Instant::now();

            // Only a list brings the objects back that did not fit in the store.
            let version = collection.contents().upstream_version.clone();
            let result = match version.filter(|_| !needs_list && !self.store.has_room_again(&collection.key)) {
                Some(version) => self.watch_upstream(collection, &version).await,
                None => self.list_upstream(collection).await,
            };

            match result {
                Ok(Next::Fail(status)) => return collection.fail(status),
                Ok(next) => needs_list = matches!(next, Next::List),
                Err(error) => debug!(error = format!("{error:#}"), "cannot follow a pod's list; retrying"),
            }
            if started.elapsed() > STABLE_WATCH || !self.upstream.is_online() {
                backoff.reset();
            }
            backoff.sleep().await;
        }
    }

    fn token_for(&self, collection: &Collection) -> anyhow::Result<String> {
        self.tokens.newest_of(&collection.caller).context("the account has no pod on this node")
    }

    async fn list_upstream(&self, collection: &Collection) -> anyhow::Result<Next> {
        let token = self.token_for(collection)?;
        match self.fetch_list(&collection.caller, &token, &collection.target, false).await? {
            Fetched::Stored(stored) if std::ptr::eq(&*stored, collection) => Ok(Next::Watch),
            Fetched::Rejected(response) if is_temporary_failure(response.status()) => bail!("{}", response.status()),
            // The callers list again, and so learn the reason from kube-apiserver.
            _ => Ok(Next::Fail(failure(StatusCode::GONE, "the kubelet proxy needs a new list"))),
        }
    }

    async fn watch_upstream(&self, collection: &Collection, version: &str) -> anyhow::Result<Next> {
        let mut replaced = collection.replaced.subscribe();
        tokio::select! {
            biased;
            _ = replaced.changed() => Ok(Next::Watch),
            cause = self.upstream.until_offline() => bail!(cause),
            result = self.apply_events(collection, version) => result,
        }
    }

    async fn apply_events(&self, collection: &Collection, version: &str) -> anyhow::Result<Next> {
        let seconds = fastrand::u32(WATCH_SECONDS).to_string();
        let target = collection.target.with_parameters(&[
            ("watch", "true"),
            ("allowWatchBookmarks", "true"),
            ("resourceVersion", version),
            ("timeoutSeconds", &seconds),
        ]);
        let request = get_as(&self.token_for(collection)?, &target, &collection.target.accept_for_watch())?;
        let response = sanitized(self.upstream.send_promptly(&None, request).await?);

        match response.status() {
            StatusCode::OK => {}
            // The second means that the version is too new, as it is after etcd has been restored.
            StatusCode::GONE | StatusCode::GATEWAY_TIMEOUT => return Ok(Next::List),
            status if is_temporary_failure(status) => bail!("{status}"),
            status => {
                // This removes the stored objects if the account may no longer list them either.
                self.list_upstream(collection).await?;
                return Ok(Next::Fail(failure(status, "kube-apiserver does not allow this watch")));
            }
        }

        let mut events = EventReader::new(response.into_body());
        while let Some(line) = events.next_line().await {
            // One object that cannot be read must not hold up the others.
            let Ok(event) = serde_json::from_slice::<Event>(&line) else { continue };
            if event.kind == EventKind::Error {
                return Ok(Next::List);
            }

            collection.apply(event);
            let size = collection.contents().size;
            if size > self.memory_left(&collection.caller, &collection.key) {
                return Ok(Next::List);
            }
        }
        Ok(Next::Watch)
    }
}

fn failure(code: StatusCode, message: &str) -> Value {
    StatusError::new(code.as_u16(), message).to_status()
}
