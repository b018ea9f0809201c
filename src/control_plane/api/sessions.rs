//! Serves `sessions.holdfast.dev`, which shows for each edge node whether its agent is connected, and to which replica.
//!
//! Sessions are computed for each request and stored nowhere, so they have no `resourceVersion` and cannot be watched.

use actix_web::HttpResponse;
use serde_json::json;

use super::format::ResponseFormat;
use super::request::{ApiRequest, Verb};
use super::{State, list, table};
use crate::k8s::StatusError;
use crate::keys;
use crate::tunnel::registry::Session;

/// Handles a get or a list. A label selector applies to the labels of the sessions' Nodes.
pub(super) async fn serve(state: &State, request: &ApiRequest) -> Result<HttpResponse, StatusError> {
    let parameter = |name| request.parameter(name).filter(|value| !value.is_empty());
    if parameter("fieldSelector").is_some() {
        return Err(StatusError::new(400, "sessions.holdfast.dev does not support field selectors"));
    }

    let mut sessions = Session::all(&state.upgrades.registry, &state.cache).await;
    if let Some(selector) = parameter("labelSelector") {
        let nodes = list::nodes_matching(state, selector).await?;
        sessions.retain(|session| nodes.contains(&session.metadata.name.as_deref().unwrap_or_default().into()));
    }
    let is_get = request.verb == Verb::Get;
    if is_get {
        sessions.retain(|session| session.metadata.name.as_ref() == Some(&request.name));
        if sessions.is_empty() {
            return Err(StatusError::new(404, format!("there is no edge node {:.253}", request.name)));
        }
    }

    let body = match ResponseFormat::negotiate(request)? {
        ResponseFormat::Table { .. } => table::of_sessions(&sessions),
        _ if is_get => json!(sessions[0]),
        _ => json!({"apiVersion": keys::GROUP_VERSION, "kind": "SessionList", "metadata": {}, "items": sessions}),
    };
    Ok(HttpResponse::Ok().json(body))
}
