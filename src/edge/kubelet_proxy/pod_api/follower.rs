//! Keeps a watched collection up to date with kube-apiserver, and its slices with the site.
//!
//! After an outage, kube-apiserver's watch continues from where it stopped. The list is fetched again only if that is no
//! longer possible or would take more bytes, so a link that flaps causes little traffic.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use http::StatusCode;
use serde_json::Value;
use tokio::time::{Instant, sleep, timeout_at};
use tokio_util::task::AbortOnDropHandle;
use tracing::{Instrument, debug, info_span};

use super::PodApi;
use super::collection::{Collection, name_of};
use super::encoding::Events;
use super::handler::{get_as, is_temporary_failure};
use super::list::{Fetched, Listing};
use super::own_node::{self, NodeEvents};
use super::request::Target;
use super::sharing::Filter;
use super::site_local;
use crate::edge::kubelet_proxy::event_reader::{Event, EventKind};
use crate::edge::kubelet_proxy::protobuf::slices;
use crate::edge::kubelet_proxy::upstream::sanitized;
use crate::edge::kubelet_proxy::watch::MAX_SIZE_WITHOUT_BOOKMARKS;
use crate::k8s::{Backoff, StatusError};
use crate::timer::{Timer, TimerName};

/// A watch that has lasted this long resets the backoff.
const STABLE_WATCH: Duration = Duration::from_secs(10);
/// kube-apiserver authorizes each new watch, so this is how long a permission that was taken away goes on working.
const MAX_WATCH_DURATION: Timer = Timer::from_secs(TimerName::PodWatchRenewal, 600);
/// A collection that follows the kubelet has a watch of its own for this part of that time.
const OWN_WATCH_DIVISOR: u64 = 60;
/// After this many failures in a row while the node is online, a collection's mirrors follow kube-apiserver themselves.
const MAX_FAILURES_OF_A_SOURCE: u32 = 4;
/// For a watch that is opened only to be authorized.
const LABEL_OF_NO_OBJECT: &str = "holdfast.dev/authorization-check";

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

    async fn follow_upstream(&self, collection: &Arc<Collection>) {
        let mut backoff = Backoff::default();
        let (mut needs_list, mut failures, mut offer) = (false, 0, None);
        loop {
            if failures >= MAX_FAILURES_OF_A_SOURCE {
                offer = None;
            } else if offer.is_none() {
                offer = self.offer(collection);
            }
            let waiting_since = Instant::now();
            self.upstream.until_online().await;
            let started = Instant::now();

            let size = collection.contents().size;
            needs_list |= collection.change_rate.lock().favours_list(size, started - waiting_since, started);

            let result = if let Some((source, filter)) = self.source_for(collection) {
                // A mirror has no version of its own from which a watch could continue.
                needs_list = true;
                self.mirror(collection, &source, filter).await
            } else if let Some(version) = self.version_to_continue_from(collection).filter(|_| !needs_list) {
                self.watch_upstream(collection, &version).await
            } else {
                needs_list = true;
                self.list_upstream(collection).await
            };

            failures = if result.is_err() && self.upstream.is_online() { failures + 1 } else { 0 };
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

    fn version_to_continue_from(&self, collection: &Collection) -> Option<String> {
        let omits_other_sites = self.omits_other_sites(&collection.caller, &collection.target);
        // Only a list brings the objects back that did not fit in the store.
        let has_room_again = self.store.has_room_again(&collection.key);

        let contents = collection.contents();
        contents
            .upstream_version
            .clone()
            .filter(|_| !has_room_again && (omits_other_sites || !contents.lacks_other_sites))
    }

    pub(super) fn token_for(&self, collection: &Collection) -> anyhow::Result<String> {
        self.tokens.newest_of(&collection.caller).context("the account has no pod on this node")
    }

    async fn list_upstream(&self, collection: &Collection) -> anyhow::Result<Next> {
        let (caller, target) = (&collection.caller, &collection.target);
        let listing = if self.omits_other_sites(caller, target) { Listing::WithoutSiteLocal } else { Listing::CatchUp };

        match self.fetch_list(caller, &self.token_for(collection)?, target, listing).await? {
            Fetched::Stored(stored) if std::ptr::eq(&*stored, collection) => Ok(Next::Watch),
            Fetched::Rejected(response) if is_temporary_failure(response.status()) => bail!("{}", response.status()),
            // The callers list again, and so learn the reason from kube-apiserver.
            _ => Ok(Next::Fail(failure(StatusCode::GONE, "the kubelet proxy needs a new list"))),
        }
    }

    /// Mirrors `source` for as long as a watch would last, if kube-apiserver allows that watch.
    async fn mirror(
        &self,
        collection: &Arc<Collection>,
        source: &Arc<Collection>,
        filter: Filter,
    ) -> anyhow::Result<Next> {
        let mirror = async {
            let version = source.until_listed().await;
            let without_events = collection.target.narrowed("labelSelector", LABEL_OF_NO_OBJECT);
            if let Err(Next::Fail(status)) =
                self.open_watch(collection, &without_events, &version, watch_duration()).await?
            {
                return Ok(Next::Fail(status));
            }

            let _mirror = source.mirror_to(collection.clone(), filter);
            sleep(watch_duration()).await;
            Ok(Next::List)
        };
        let mut replaced = collection.replaced.subscribe();
        tokio::select! {
            biased;
            _ = replaced.changed() => Ok(Next::List),
            () = self.until_withdrawn(source) => Ok(Next::List),
            cause = self.upstream.until_offline() => bail!(cause),
            result = mirror => result,
        }
    }

    async fn watch_upstream(&self, collection: &Collection, version: &str) -> anyhow::Result<Next> {
        let watch = async {
            if let Some(events) = self.node_watch.events_for(collection) {
                return self.watch_through_kubelet(collection, version, events).await;
            }
            tokio::select! {
                () = self.node_watch.until_open_for(collection) => Ok(Next::Watch),
                result = self.apply_events(collection, version, watch_duration()) => result,
            }
        };
        let mut replaced = collection.replaced.subscribe();
        tokio::select! {
            biased;
            _ = replaced.changed() => Ok(Next::Watch),
            () = self.until_source_for(collection) => Ok(Next::Watch),
            cause = self.upstream.until_connections_end() => bail!(cause),
            result = watch => result,
        }
    }

    /// Catches up with a short watch of the collection's own, and then takes the kubelet's events.
    async fn watch_through_kubelet(
        &self,
        collection: &Collection,
        version: &str,
        events: NodeEvents,
    ) -> anyhow::Result<Next> {
        let started = Instant::now();
        let own_duration = Duration::from_secs(MAX_WATCH_DURATION.get().as_secs().div_ceil(OWN_WATCH_DIVISOR));
        let next = self.apply_events(collection, version, own_duration).await?;

        // A watch that has ended early may not have caught up.
        if matches!(next, Next::Watch) && started.elapsed() >= own_duration {
            let _ = timeout_at(started + watch_duration(), own_node::apply_events(collection, events)).await;
        }
        Ok(next)
    }

    /// Starts a watch with the collection's token. If kube-apiserver refuses it, this says what to do instead.
    async fn open_watch(
        &self,
        collection: &Collection,
        target: &Target,
        version: &str,
        duration: Duration,
    ) -> anyhow::Result<Result<Events, Next>> {
        let wants_bookmarks = collection.contents().size > MAX_SIZE_WITHOUT_BOOKMARKS;
        let path_and_query = target.with_parameters(&[
            ("watch", "true"),
            ("allowWatchBookmarks", &wants_bookmarks.to_string()),
            ("resourceVersion", version),
            ("timeoutSeconds", &duration.as_secs().max(1).to_string()),
        ]);
        let accept = if self.reads_protobuf(target) { slices::ACCEPT.into() } else { target.accept_for_watch() };
        let request = get_as(&self.token_for(collection)?, &path_and_query, &accept)?;
        let response = sanitized(self.upstream.send_promptly(&None, request).await?);

        Ok(match response.status() {
            StatusCode::OK => Ok(Events::new(response)),
            // The second means that the version is too new, as it is after etcd has been restored.
            StatusCode::GONE | StatusCode::GATEWAY_TIMEOUT => Err(Next::List),
            status if is_temporary_failure(status) => bail!("{status}"),
            status => {
                // This removes the stored objects if the account may no longer list them either.
                self.list_upstream(collection).await?;
                Err(Next::Fail(failure(status, "kube-apiserver does not allow this watch")))
            }
        })
    }

    async fn apply_events(&self, collection: &Collection, version: &str, duration: Duration) -> anyhow::Result<Next> {
        let mut summaries = self.site.summaries.subscribe();
        summaries.mark_changed();
        let omits_other_sites = self.omits_other_sites(&collection.caller, &collection.target);
        collection.contents().lacks_other_sites |= omits_other_sites;

        let target = if omits_other_sites { collection.target.without_site_local() } else { collection.target.clone() };
        let mut events = match self.open_watch(collection, &target, version, duration).await? {
            Ok(events) => events,
            Err(next) => return Ok(next),
        };
        loop {
            tokio::select! {
                next = self.next_event(&mut events) => {
                    let Some((event, bytes)) = next else { return Ok(Next::Watch) };
                    if event.kind == EventKind::Error {
                        return Ok(Next::List);
                    }
                    if event.kind == EventKind::Modified {
                        collection.change_rate.lock().note_change(bytes, Instant::now());
                    }
                    self.apply_event(collection, event, omits_other_sites).await?;
                }
                _ = summaries.changed() => {
                    if self.omits_other_sites(&collection.caller, &collection.target) != omits_other_sites {
                        return Ok(Next::Watch);
                    } else if omits_other_sites {
                        self.sync_site_local(collection).await?;
                    }
                }
            }

            let size = collection.contents().size;
            if size > self.memory_left(&collection.caller, &collection.key) {
                return Ok(Next::List);
            }
        }
    }

    async fn apply_event(&self, collection: &Collection, event: Event, omits_other_sites: bool) -> anyhow::Result<()> {
        // To such a watch, a slice that has become site-local looks like one that was deleted.
        if omits_other_sites
            && event.kind == EventKind::Deleted
            && site_local::is_needed(&self.site.view(), &event.object)
        {
            self.read_slices(collection, [name_of(&event.object)].into()).await?;
            collection.advance_to(&event.object);
        } else {
            collection.apply(event);
        }
        Ok(())
    }
}

/// Each watch takes a different time, so that they are not all renewed at once.
fn watch_duration() -> Duration {
    MAX_WATCH_DURATION.get().mul_f64(0.9 + fastrand::f64() / 10.0)
}

fn failure(code: StatusCode, message: &str) -> Value {
    StatusError::new(code.as_u16(), message).to_status()
}
