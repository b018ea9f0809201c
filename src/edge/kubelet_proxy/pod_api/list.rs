//! Answers a list from a collection, which is first filled from kube-apiserver or else from the store.

use std::sync::Arc;

use bytes::Bytes;
use futures::stream;
use http::header::ACCEPT_ENCODING;
use http::{Response, StatusCode};
use serde::Deserialize;
use serde_json::json;
use tokio::time::Instant;

use super::changed_slices::Difference;
use super::collection::{Collection, ListType};
use super::handler::{Answer, Call, get_as, is_temporary_failure};
use super::request::{Page, Target};
use super::tokens::Caller;
use super::{PodApi, quota, site_local};
use crate::disk;
use crate::edge::kubelet_proxy::kubelet_view::RawItems;
use crate::edge::kubelet_proxy::protobuf::slices;
use crate::edge::kubelet_proxy::response::{self, Body};
use crate::edge::kubelet_proxy::upstream::{GZIP, TooLarge};
use crate::k8s::ResourceVersion;

/// What came of asking kube-apiserver for a list.
pub enum Fetched {
    Stored(Arc<Collection>),
    Rejected(Response<Bytes>),
    /// It is not a list that can be watched, or it is larger than the account may keep.
    NotKept,
}

/// How a list is read from kube-apiserver.
#[derive(Clone, Copy, PartialEq)]
pub enum Listing {
    Latest,
    /// kube-apiserver may answer from its own cache.
    MayBeStale,
    /// The latest, for a collection that has missed changes. No caller sees the response, so it need not be JSON.
    CatchUp,
    /// As `CatchUp`, but the site-local slices are left out, and those that the site needs stay as they are.
    WithoutSiteLocal,
}

/// A collection to answer from, or else the answer.
pub enum Opened {
    Fresh(Arc<Collection>),
    Stale(Arc<Collection>),
    Failed(Answer),
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct List<'a> {
    api_version: String,
    kind: String,
    pub metadata: ListMetadata,
    #[serde(borrow)]
    pub items: RawItems<'a>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ListMetadata {
    pub resource_version: String,
}

impl PodApi {
    pub(super) async fn list(&self, call: &Call<'_>, target: &Target, page: &Page) -> anyhow::Result<Answer> {
        if let Some((version, _)) = &page.after {
            let collection = self.in_memory(call.caller, target);
            return Ok(Answer::Cloud(
                match collection.filter(|found| found.contents().journal.can_continue_from(*version)) {
                    Some(collection) => respond(&collection, page),
                    None => {
                        response::error(StatusCode::GONE, "the continue token has expired; list again from the start")
                    }
                },
            ));
        }

        Ok(match self.open(call, target, page.may_be_stale).await? {
            Opened::Fresh(collection) => Answer::Cloud(respond(&collection, page)),
            Opened::Stale(collection) => Answer::Disk(respond(&collection, page)),
            Opened::Failed(answer) => answer,
        })
    }

    /// Lists with the caller's token, which also has kube-apiserver authorize the caller whenever it can be reached.
    pub(super) async fn open(&self, call: &Call<'_>, target: &Target, may_be_stale: bool) -> anyhow::Result<Opened> {
        let _buffer = call.limits.buffers.acquire().await?;
        let to_answer = |response: Response<Bytes>| Opened::Failed(Answer::Cloud(response.map(response::full_body)));

        let listing = if may_be_stale { Listing::MayBeStale } else { Listing::Latest };
        let failure = match self.fetch_list(call.caller, call.token, target, listing).await {
            Ok(Fetched::Stored(collection)) => return Ok(Opened::Fresh(collection)),
            Ok(Fetched::NotKept) => return Ok(Opened::Failed(Answer::Forward)),
            Ok(Fetched::Rejected(response)) if !is_temporary_failure(response.status()) => {
                return Ok(to_answer(response));
            }
            Ok(Fetched::Rejected(response)) => Ok(to_answer(response)),
            Err(error) => Err(error),
        };
        self.last_known(call.caller, target).await.map_or(failure, |collection| Ok(Opened::Stale(collection)))
    }

    /// The list is not fetched in pages, because it is stored completely or not at all.
    pub(super) async fn fetch_list(
        &self,
        caller: &Caller,
        token: &str,
        target: &Target,
        listing: Listing,
    ) -> anyhow::Result<Fetched> {
        let key = quota::key_for(caller, target);
        let is_for_caller = matches!(listing, Listing::Latest | Listing::MayBeStale);
        let mut wanted =
            if listing == Listing::WithoutSiteLocal { target.without_site_local() } else { target.clone() };

        let difference = match self.in_memory(caller, target).filter(|_| !is_for_caller) {
            Some(collection) => self.compare_slices(&collection, token, &wanted).await?,
            None => None,
        };
        if let Some(difference) = &difference {
            wanted = difference.changed_part(&wanted);
        }

        let parameters: &[_] = if listing == Listing::MayBeStale { &[("resourceVersion", "0")] } else { &[] };
        let accept = if !is_for_caller && self.reads_protobuf(target) { slices::ACCEPT } else { &target.accept };
        let limit = self.memory_left(caller, &key);
        let Some(response) = self.read_list(token, &wanted.with_parameters(parameters), accept, limit).await? else {
            self.forget(&key);
            return Ok(Fetched::NotKept);
        };

        let (head, body) = response.into_parts();
        if !head.status.is_success() {
            if matches!(head.status, StatusCode::FORBIDDEN | StatusCode::NOT_FOUND) {
                self.forget(&key);
            }
            return Ok(Fetched::Rejected(Response::from_parts(head, body)));
        }

        let body = self.list_as_json(&head.headers, body)?;
        let Ok(list) = serde_json::from_slice(&body) else { return Ok(Fetched::NotKept) };
        Ok(Fetched::Stored(self.store_list(caller, target, listing, list, difference).await?))
    }

    /// Returns kube-apiserver's response, or `None` if it has more than `limit` bytes.
    pub(super) async fn read_list(
        &self,
        token: &str,
        path_and_query: &str,
        accept: &str,
        limit: usize,
    ) -> anyhow::Result<Option<Response<Bytes>>> {
        let mut request = get_as(token, path_and_query, accept)?;
        request.headers_mut().insert(ACCEPT_ENCODING, GZIP);
        let response = self.upstream.send_promptly(&None, request).await?;

        match self.upstream.read_objects(response, limit).await {
            Err(error) if error.is::<TooLarge>() => Ok(None),
            response => response.map(Some),
        }
    }

    /// With a `difference`, the list has only the part that has changed.
    async fn store_list(
        &self,
        caller: &Caller,
        target: &Target,
        listing: Listing,
        List { api_version, kind, metadata, items }: List<'_>,
        difference: Option<Difference>,
    ) -> anyhow::Result<Arc<Collection>> {
        let objects = || difference.iter().flat_map(Difference::unchanged_slices).chain(items.objects());
        let version = difference.as_ref().map_or(metadata.resource_version, |difference| difference.version.clone());

        // Only the items of a custom resource name their kind, which need not be the start of the list's.
        let first_kind = items.objects().next().and_then(|first| Some(first["kind"].as_str()?.to_owned()));
        let item_kind = first_kind.unwrap_or_else(|| kind.trim_end_matches("List").into());
        let list_type = ListType { api_version, list_kind: kind, item_kind };

        let collection =
            self.in_memory(caller, target).unwrap_or_else(|| Arc::new(Collection::new(self, caller, target)));
        let (view, omits_other_sites) = (self.site.view(), self.omits_other_sites(caller, target));
        let listed = objects().filter(|object| !(omits_other_sites && site_local::is_of_no_use(&view, object)));

        let kept = match listing {
            Listing::WithoutSiteLocal => site_local::unlisted_but_needed(&collection, &view, objects()),
            _ => Vec::new(),
        };
        let doubtful = site_local::doubtful(&kept, ResourceVersion::parse(Some(&version)));

        collection.replace(list_type, version, listed.chain(kept));
        collection.contents().lacks_other_sites = omits_other_sites || listing == Listing::WithoutSiteLocal;
        self.collections.lock().insert(collection.key.clone(), collection.clone());
        self.enforce_disk_quota(&collection.key);
        self.read_slices(&collection, doubtful).await?;
        Ok(collection)
    }

    pub(super) fn in_memory(&self, caller: &Caller, target: &Target) -> Option<Arc<Collection>> {
        let collection = self.collections.lock().get(&quota::key_for(caller, target))?.clone();
        *collection.last_used.lock() = Instant::now();
        let is_usable = collection.contents().failure.is_none();
        is_usable.then_some(collection)
    }

    async fn last_known(&self, caller: &Caller, target: &Target) -> Option<Arc<Collection>> {
        if let Some(collection) = self.in_memory(caller, target) {
            collection.refresh();
            return Some(collection);
        }

        let collection = Arc::new(Collection::new(self, caller, target));
        let (store, key) = (self.store.clone(), collection.key.clone());
        let stored = disk::run_blocking(move || Ok(store.read(&key))).await.ok()??;

        // Another request may have been quicker.
        self.in_memory(caller, target).or_else(|| {
            collection.restore(&stored.objects).then_some(())?;
            self.collections.lock().insert(collection.key.clone(), collection.clone());
            Some(collection)
        })
    }
}

/// A later page has the objects as they are now, but the version of the first. A watch from that version then repeats
/// whatever has changed in between.
fn respond(collection: &Collection, page: &Page) -> Response<Body> {
    let contents = collection.contents();
    let (version, after) = page.after.clone().unwrap_or((contents.journal.latest(), String::new()));

    let mut remaining = contents.journal.objects_after(&after);
    let objects: Vec<_> = remaining.by_ref().take(page.limit.unwrap_or(usize::MAX)).collect();
    let mut metadata = json!({"resourceVersion": version.to_string()});
    if let (Some(_), Some((last_name, _))) = (remaining.next(), objects.last()) {
        metadata["continue"] = Page::continue_token(version, last_name).into();
    }

    let ListType { api_version, list_kind, .. } = &contents.list_type;
    let (api_version, kind) = (json!(api_version), json!(list_kind));
    let mut chunks =
        vec![Bytes::from(format!(r#"{{"apiVersion":{api_version},"kind":{kind},"metadata":{metadata},"items":["#))];
    for (index, (_, json)) in objects.into_iter().enumerate() {
        chunks.extend((index > 0).then(|| Bytes::from_static(b",")));
        chunks.push(json.clone());
    }
    chunks.push(Bytes::from_static(b"]}"));
    response::json(StatusCode::OK, response::streaming_body(response::coalesce(stream::iter(chunks))))
}
