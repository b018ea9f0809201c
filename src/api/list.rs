//! Lists. They are kube-apiserver's own lists of pods, so selectors, paging and versions agree on every replica.

use std::collections::HashMap;

use actix_web::HttpResponse;
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use kube::core::ObjectList;
use serde_json::{Value, json};

use super::table::Form;
use super::{Call, State};
use crate::cluster::{PodFacts, Refusal, Uid};
use crate::keys;
use crate::upgrade::PodUpgrade;
use crate::upgrade::policy::Policy;

/// Bounds the pods in memory at once.
const PAGE: usize = 250;
/// Pages read to fill one of the caller's. A short page is allowed, and an endless search is not.
const MAX_PAGES: usize = 20;

/// The call for the pods that `call` selects, with those of its parameters named in `passed`, and `added`.
pub(super) fn upstream(
    call: &Call,
    passed: &[&str],
    added: &[(&str, &str)],
) -> Result<http::Request<Vec<u8>>, Refusal> {
    let scope = match call.namespace.as_str() {
        "" => String::new(),
        namespace if keys::is_object_name(namespace) => format!("/namespaces/{namespace}"),
        namespace => return Err(Refusal::new(400, format!("{namespace:?} is not a namespace's name"))),
    };
    let selector = call.parameter("labelSelector").filter(|selector| !selector.trim().is_empty());
    let selector =
        selector.map_or(keys::pod::REVISION.into(), |selector| format!("{selector},{}", keys::pod::REVISION));
    let passed = ["fieldSelector"].iter().chain(passed).filter_map(|name| Some((*name, call.parameter(name)?)));
    let mut query = form_urlencoded::Serializer::new(String::new());
    query.append_pair("labelSelector", &selector).extend_pairs(passed).extend_pairs(added);
    let request = http::Request::get(format!("/api/v1{scope}/pods?{}", query.finish())).body(Vec::new());
    request.map_err(|error| Refusal::new(400, error.to_string()))
}

/// Which DaemonSets are managed, as one call has come to know it.
#[derive(Default)]
pub(super) struct Managed(pub HashMap<Uid, bool>);

impl Managed {
    pub async fn includes(&mut self, state: &State, pod: &Pod) -> Result<bool, Refusal> {
        let PodFacts { daemon_set: Some(owner), namespace, .. } = PodFacts::from(pod) else { return Ok(false) };
        if let Some(known) = self.0.get(&owner.uid) {
            return Ok(*known);
        }
        let managed = match state.cache.daemon_set(&owner.uid) {
            Some(daemon_set) => Policy::of(&daemon_set).manages(),
            None if !keys::is_object_name(&owner.name) => false,
            // It may be newer than the cache.
            None => {
                let live = Api::<DaemonSet>::namespaced(state.client.clone(), &namespace).get_opt(&owner.name).await?;
                live.is_some_and(|live| Uid::of(&live.metadata) == owner.uid && Policy::of(&live).manages())
            }
        };
        self.0.insert(owner.uid, managed);
        Ok(managed)
    }
}

pub(super) async fn serve(state: &State, call: &Call) -> Result<HttpResponse, Refusal> {
    let form = Form::of(call)?;
    let limit = call.parameter("limit").map_or(Ok(0), str::parse::<usize>);
    let limit = limit.map_err(|_| Refusal::new(400, "limit must be a whole number"))?;
    let (items, metadata) =
        gather(state, call, limit, &["continue", "resourceVersion", "resourceVersionMatch"]).await?;
    Ok(HttpResponse::Ok().json(form.many(&items, metadata)))
}

/// Up to `limit` objects, or all for zero, and the list's metadata.
pub(super) async fn gather(
    state: &State,
    call: &Call,
    limit: usize,
    passed: &[&str],
) -> Result<(Vec<PodUpgrade>, Value), Refusal> {
    let (mut items, mut managed) = (Vec::new(), Managed::default());
    let (mut token, mut pages) = (String::new(), 0);
    loop {
        let size = if limit == 0 { PAGE } else { PAGE.min(limit - items.len()) }.to_string();
        let request = match pages {
            0 => upstream(call, passed, &[("limit", &size)])?,
            _ => upstream(call, &[], &[("limit", &size), ("continue", &token)])?,
        };
        let page: ObjectList<Pod> = state.client.request(request).await?;
        for pod in &page.items {
            if managed.includes(state, pod).await? {
                items.push(PodUpgrade::from(pod));
            }
        }
        (token, pages) = (page.metadata.continue_.unwrap_or_default(), pages + 1);
        if token.is_empty() || (limit > 0 && (items.len() >= limit || pages == MAX_PAGES)) {
            let mut metadata = json!({"resourceVersion": page.metadata.resource_version});
            if !token.is_empty() {
                metadata["continue"] = token.into();
            }
            return Ok((items, metadata));
        }
    }
}
