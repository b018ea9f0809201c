//! The discovery documents, from which clients learn the API's resources and verbs.
//!
//! Both forms are served: the legacy one, with a document for each level of the path, and aggregated discovery, which
//! is one document at `/apis`. The cluster cannot delete any namespace while discovery of an API group fails. So these
//! documents are constant, and serving them makes no request to kube-apiserver.

use actix_web::web::Data;
use actix_web::{HttpRequest, HttpResponse};
use serde_json::{Value, json};
use tracing::info_span;

use super::State;
use super::accept::media_ranges;
use super::request::{Resource, Subresource, Verb};
use crate::k8s::StatusError;
use crate::keys::{GROUP, GROUP_VERSION};

const ROOT_PATH: &str = "/apis";
const GROUP_PATH: &str = "/apis/holdfast.dev";
const VERSION_PATH: &str = "/apis/holdfast.dev/v1";
pub(super) const PATHS: [&str; 3] = [ROOT_PATH, GROUP_PATH, VERSION_PATH];

/// The versions of `apidiscovery.k8s.io` that are served, the preferred one first.
const AGGREGATED_VERSIONS: [&str; 2] = ["v2", "v2beta1"];

/// Requires no RBAC permission, since some of kube-apiserver's own probes carry no privileged group.
pub(super) async fn serve(state: Data<State>, request: HttpRequest) -> Result<HttpResponse, StatusError> {
    info_span!("api_request", path = request.path()).in_scope(|| {
        state.authenticate(&request)?;
        Ok(match request.path() {
            ROOT_PATH => serve_root(&request),
            GROUP_PATH => HttpResponse::Ok().json(legacy_group()),
            _ => HttpResponse::Ok().json(legacy_resources()),
        })
    })
}

fn serve_root(request: &HttpRequest) -> HttpResponse {
    let is_accepted = |version: &&str| {
        media_ranges(request).any(|range| range.kind() == Some("APIGroupDiscoveryList") && range.has_version(version))
    };

    match AGGREGATED_VERSIONS.into_iter().find(is_accepted) {
        Some(version) => HttpResponse::Ok()
            .content_type(format!("application/json;g=apidiscovery.k8s.io;v={version};as=APIGroupDiscoveryList"))
            .body(aggregated(version).to_string()),
        None => {
            HttpResponse::Ok().json(json!({"apiVersion": "v1", "kind": "APIGroupList", "groups": [legacy_group()]}))
        }
    }
}

fn legacy_group() -> Value {
    let version = json!({"groupVersion": GROUP_VERSION, "version": "v1"});
    json!({"apiVersion": "v1", "kind": "APIGroup", "name": GROUP, "versions": [version], "preferredVersion": version})
}

fn legacy_resources() -> Value {
    let pod_entry = |name: &str, singular: &str, verbs: &[Verb]| {
        json!({
            "name": name,
            "singularName": singular,
            "namespaced": true,
            "kind": "PodUpgrade",
            "verbs": verbs,
        })
    };

    let mut resources = vec![pod_entry("pods", "podupgrade", Resource::Pods.verbs())];
    for subresource in Subresource::ALL {
        resources.push(pod_entry(&format!("pods/{}", subresource.as_str()), "", subresource.verbs()));
    }
    resources.push(json!({
        "name": "rollouthistories",
        "singularName": "rollouthistory",
        "namespaced": true,
        "kind": "RolloutHistory",
        "verbs": Resource::Histories.verbs(),
    }));
    resources.push(json!({
        "name": "sessions",
        "singularName": "session",
        "namespaced": false,
        "kind": "Session",
        "verbs": Resource::Sessions.verbs(),
    }));
    json!({"apiVersion": "v1", "kind": "APIResourceList", "groupVersion": GROUP_VERSION, "resources": resources})
}

fn aggregated(discovery_version: &str) -> Value {
    let pod_kind = json!({"group": GROUP, "version": "v1", "kind": "PodUpgrade"});
    let subresources = Subresource::ALL.map(|subresource| {
        json!({
            "subresource": subresource.as_str(),
            "responseKind": pod_kind,
            "verbs": subresource.verbs(),
        })
    });
    let describe = |resource: Resource, kind: &str, scope: &str| {
        json!({
            "resource": resource.as_str(),
            "singularResource": kind.to_lowercase(),
            "responseKind": {"group": GROUP, "version": "v1", "kind": kind},
            "scope": scope,
            "verbs": resource.verbs(),
        })
    };
    let mut pods = describe(Resource::Pods, "PodUpgrade", "Namespaced");
    pods["subresources"] = json!(subresources);
    let histories = describe(Resource::Histories, "RolloutHistory", "Namespaced");
    let sessions = describe(Resource::Sessions, "Session", "Cluster");

    let version = json!({"version": "v1", "freshness": "Current", "resources": [pods, histories, sessions]});
    json!({
        "apiVersion": format!("apidiscovery.k8s.io/{discovery_version}"),
        "kind": "APIGroupDiscoveryList",
        "metadata": {},
        "items": [{"metadata": {"name": GROUP}, "versions": [version]}],
    })
}
