//! Discovery, legacy and aggregated. It depends on nothing, since the cluster cannot delete namespaces without it.

use actix_web::http::header::ACCEPT;
use actix_web::web::Data;
use actix_web::{HttpRequest, HttpResponse};
use serde_json::{Value, json};

use super::State;
use super::auth::User;
use crate::cluster::Refusal;
use crate::keys::{GROUP, GROUP_VERSION};

pub(super) const PATHS: [&str; 3] = ["/apis", "/apis/holdfast.dev", "/apis/holdfast.dev/v1"];
/// With no `delete`, the garbage collector and the namespace controller leave this resource alone.
const VERBS: [&str; 3] = ["get", "list", "watch"];
pub(super) const SUBRESOURCES: [(&str, &[&str]); 3] =
    [("upgrade", &["create", "get", "patch", "update"]), ("suspend", &["create"]), ("resume", &["create"])];
const KIND: &str = "PodUpgrade";
const SINGULAR: &str = "podupgrade";

/// Open to any authenticated caller: some of kube-apiserver's own probes carry no privileged group.
pub(super) async fn serve(state: Data<State>, request: HttpRequest) -> Result<HttpResponse, Refusal> {
    User::of(&request, &state.trust.borrow().clone())?;
    let version = json!({"groupVersion": GROUP_VERSION, "version": "v1"});
    let group = json!({"apiVersion": "v1", "kind": "APIGroup", "name": GROUP, "versions": [version], "preferredVersion": version});
    let accept = request.headers().get(ACCEPT).and_then(|accept| accept.to_str().ok()).unwrap_or_default();
    let wanted = ["v2", "v2beta1"].into_iter().find(|version| {
        accept.split(',').any(|offer| {
            ["as=APIGroupDiscoveryList", &format!("v={version}")]
                .iter()
                .all(|part| offer.split(';').any(|p| p.trim() == *part))
        })
    });
    Ok(match (request.path(), wanted) {
        ("/apis", Some(version)) => HttpResponse::Ok()
            .content_type(format!("application/json;g=apidiscovery.k8s.io;v={version};as=APIGroupDiscoveryList"))
            .body(aggregated(version).to_string()),
        ("/apis", None) => {
            HttpResponse::Ok().json(json!({"apiVersion": "v1", "kind": "APIGroupList", "groups": [group]}))
        }
        ("/apis/holdfast.dev", _) => HttpResponse::Ok().json(group),
        _ => HttpResponse::Ok().json(resources()),
    })
}

fn resources() -> Value {
    let entry = |name: &str, singular, verbs: &[&str]| json!({"name": name, "singularName": singular, "namespaced": true, "kind": KIND, "verbs": verbs});
    let mut resources = vec![entry("pods", SINGULAR, &VERBS)];
    resources.extend(SUBRESOURCES.map(|(name, verbs)| entry(&format!("pods/{name}"), "", verbs)));
    resources.push(json!({"name": "sessions", "singularName": "session", "namespaced": false, "kind": "Session", "verbs": VERBS[..2]}));
    json!({"apiVersion": "v1", "kind": "APIResourceList", "groupVersion": GROUP_VERSION, "resources": resources})
}

fn aggregated(version: &str) -> Value {
    let kind = json!({"group": GROUP, "version": "v1", "kind": KIND});
    let pods = json!({
        "resource": "pods",
        "singularResource": SINGULAR,
        "responseKind": kind,
        "scope": "Namespaced",
        "verbs": VERBS,
        "subresources": SUBRESOURCES.map(|(name, verbs)| json!({"subresource": name, "responseKind": kind, "verbs": verbs})),
    });
    let sessions = json!({
        "resource": "sessions",
        "singularResource": "session",
        "responseKind": {"group": GROUP, "version": "v1", "kind": "Session"},
        "scope": "Cluster",
        "verbs": VERBS[..2],
    });
    json!({
        "apiVersion": format!("apidiscovery.k8s.io/{version}"),
        "kind": "APIGroupDiscoveryList",
        "metadata": {},
        "items": [{"metadata": {"name": GROUP}, "versions": [{"version": "v1", "freshness": "Current", "resources": [pods, sessions]}]}],
    })
}
