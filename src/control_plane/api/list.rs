//! Lists `pods.holdfast.dev`.
//!
//! A list is kube-apiserver's own list of pods, filtered and converted one pod at a time. Its `resourceVersion` and
//! `continue` token are passed through, so selectors, paging and versions work the same on every replica.

use std::collections::HashSet;

use actix_web::HttpResponse;
use actix_web::web::Data;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::{ListParams, ObjectMeta};
use kube::core::ListMeta;
use kube::{Api, ResourceExt};
use serde_json::{Value, json};

use super::State;
use super::format::ResponseFormat;
use super::managed::ManagedFilter;
use super::objects::{Framing, Objects, unreadable};
use super::request::ApiRequest;
use super::streaming::{self, Sink};
use super::upstream::pods_request;
use crate::k8s::{NodeName, PodInfo, StatusError};
use crate::upgrade_api::{NODE_SELECTOR, PodUpgrade};
use crate::web::Charge;

/// The most pods that kube-apiserver is asked for at once.
const UPSTREAM_PAGE_SIZE: usize = 250;
const NODE_PAGE_SIZE: u32 = 100;
/// The most upstream pages that are read to fill one page for the client. The API allows a page to be short.
const MAX_UPSTREAM_PAGES: usize = 20;
/// The client's parameters that say where a list starts.
const START_PARAMETERS: [&str; 3] = ["continue", "resourceVersion", "resourceVersionMatch"];

pub(super) async fn serve(
    state: Data<State>,
    request: &ApiRequest,
    charge: Charge,
) -> Result<HttpResponse, StatusError> {
    let format = ResponseFormat::negotiate(request)?;
    let limit = parse_limit(request)?;

    let own_request = ApiRequest::new(request.http.clone());
    let produce = async move |sink: &mut Sink| write_list(&state, &own_request, format, limit, sink).await;
    streaming::respond(&request.http, charge, produce).await
}

/// As in kube-apiserver, zero means no limit.
fn parse_limit(request: &ApiRequest) -> Result<Option<usize>, StatusError> {
    match request.parameter("limit").map(str::parse) {
        None | Some(Ok(0)) => Ok(None),
        Some(Ok(limit)) => Ok(Some(limit)),
        Some(Err(_)) => Err(StatusError::new(400, "limit must be a whole number")),
    }
}

async fn write_list(
    state: &State,
    request: &ApiRequest,
    format: ResponseFormat,
    limit: Option<usize>,
    sink: &mut Sink,
) -> Result<(), StatusError> {
    let items_field = if matches!(format, ResponseFormat::Table { .. }) { "rows" } else { "items" };
    let render_item = |pod: PodUpgrade| format.list(&[pod], Value::Null)[items_field][0].take();

    // The metadata comes last, since the token for the next page is known only then.
    sink.write(b"{").await;
    for (field, value) in format.list(&[], Value::Null).as_object().into_iter().flatten() {
        if field != items_field && field != "metadata" {
            sink.write(format!("\"{field}\":{value},").as_bytes()).await;
        }
    }
    let nodes = match request.parameter(NODE_SELECTOR) {
        Some(selector) => {
            sink.write(format!("\"{NODE_SELECTOR}\":{},", json!(selector)).as_bytes()).await;
            Some(nodes_matching(state, selector).await?)
        }
        None => None,
    };
    sink.write(format!("\"{items_field}\":[").as_bytes()).await;

    let mut pods = PodList::open(state, request, limit, &START_PARAMETERS).await?;
    let mut filter = ManagedFilter::default();
    while let Some(pod) = pods.next(|pod| render_item(filter.view(&state.cache, pod))).await? {
        let is_on_selected_node = nodes.as_ref().is_none_or(|nodes| nodes.contains(&pod.node));
        if is_on_selected_node && filter.includes(state, &pod.ownership).await? {
            if pods.accepted > 0 {
                sink.write(b",").await;
            }
            sink.write(pod.json.as_bytes()).await;
            pods.accepted += 1;
        }
    }

    let mut metadata = json!({"resourceVersion": pods.metadata.resource_version});
    if let Some(token) = pods.metadata.continue_ {
        metadata["continue"] = token.into();
    }
    sink.write(format!("],\"metadata\":{metadata}}}").as_bytes()).await;
    Ok(())
}

/// The names of the Nodes that match a label selector, which kube-apiserver evaluates.
pub(super) async fn nodes_matching(state: &State, selector: &str) -> Result<HashSet<NodeName>, StatusError> {
    let api = Api::<Node>::all(state.client.clone());
    let mut params = ListParams::default().labels(selector).limit(NODE_PAGE_SIZE);

    let mut names = HashSet::new();
    loop {
        let page = api.list_metadata(&params).await?;
        names.extend(page.iter().map(|node| NodeName::from(node.name_any().as_str())));
        params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if params.continue_token.is_none() {
            return Ok(names);
        }
    }
}

/// A pod as it is kept during a wait. A parsed pod can take many times the memory of its JSON.
pub(super) struct RenderedPod {
    /// What the client gets.
    pub json: String,
    /// A pod with only the namespace and the controller of the real one, for [`ManagedFilter`].
    pub ownership: Pod,
    pub has_owner: bool,
    node: NodeName,
}

impl RenderedPod {
    pub fn new(pod_json: &[u8], render: impl Fn(&Pod) -> Value) -> Result<Self, StatusError> {
        let pod: Pod = serde_json::from_slice(pod_json).map_err(unreadable)?;
        let json = render(&pod).to_string();
        let node = PodInfo::from(&pod).node;

        let ObjectMeta { namespace, owner_references, .. } = pod.metadata;
        let owners = owner_references.unwrap_or_default();
        let controller = owners.iter().find(|owner| owner.controller == Some(true)).cloned();
        let metadata =
            ObjectMeta { namespace, owner_references: Some(Vec::from_iter(controller)), ..Default::default() };
        Ok(Self { json, ownership: Pod { metadata, ..Default::default() }, has_owner: !owners.is_empty(), node })
    }
}

/// The pods that a request selects, read from kube-apiserver page by page.
pub(super) struct PodList<'a> {
    state: &'a State,
    request: &'a ApiRequest,
    /// The list ends once the caller has accepted this many pods.
    limit: Option<usize>,
    pub accepted: usize,
    page: Objects,
    pages_read: usize,
    /// That of the last page that was read. Once the list has ended, its token is set if there are more pods.
    pub metadata: ListMeta,
}

impl<'a> PodList<'a> {
    /// `forwarded` names the client's parameters that say where the list starts. With none, it is the current state.
    pub async fn open(
        state: &'a State,
        request: &'a ApiRequest,
        limit: Option<usize>,
        forwarded: &[&str],
    ) -> Result<Self, StatusError> {
        let page = open_page(state, request, limit, forwarded, None).await?;
        Ok(Self { state, request, limit, accepted: 0, page, pages_read: 0, metadata: ListMeta::default() })
    }

    pub async fn next(&mut self, render: impl Fn(&Pod) -> Value) -> Result<Option<RenderedPod>, StatusError> {
        loop {
            if let Some(pod_json) = self.page.next().await? {
                return RenderedPod::new(&pod_json, render).map(Some);
            }

            self.pages_read += 1;
            self.metadata = self.page.list_metadata()?;
            self.metadata.continue_.take_if(|token| token.is_empty());

            let room = self.limit.map(|limit| limit.saturating_sub(self.accepted));
            let is_finished = room.is_some_and(|room| room == 0 || self.pages_read == MAX_UPSTREAM_PAGES);
            let Some(token) = self.metadata.continue_.as_deref().filter(|_| !is_finished) else { return Ok(None) };
            self.page = open_page(self.state, self.request, room, &[], Some(token)).await?;
        }
    }
}

async fn open_page(
    state: &State,
    request: &ApiRequest,
    room: Option<usize>,
    forwarded: &[&str],
    continue_token: Option<&str>,
) -> Result<Objects, StatusError> {
    // A token cannot point into the middle of an upstream page, so no more is requested than still fits.
    let size = room.unwrap_or(usize::MAX).min(UPSTREAM_PAGE_SIZE).to_string();
    let mut added = vec![("limit", size.as_str())];
    added.extend(continue_token.map(|token| ("continue", token)));

    // With a limit, a version alone means exactly that version. A client that gave no limit did not ask for that.
    let is_forwarded =
        |name| forwarded.contains(&name) && request.parameter(name).is_some_and(|value| !value.is_empty());
    let has_version_alone =
        is_forwarded("resourceVersion") && !is_forwarded("resourceVersionMatch") && !is_forwarded("continue");
    if room.is_none() && has_version_alone {
        added.push(("resourceVersionMatch", "NotOlderThan"));
    }

    let upstream_request = pods_request(request, forwarded, &added)?;
    Objects::open(&state.client, upstream_request, Framing::List, Charge::new(&request.http)).await
}
