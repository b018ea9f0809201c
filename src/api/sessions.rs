//! `sessions`: who is connected now. They are stored nowhere, so they have no version and no watch.

use actix_web::HttpResponse;
use serde_json::json;

use super::table::{self, Form};
use super::{Call, State};
use crate::cluster::Refusal;
use crate::keys;
use crate::tunnel::Session;

pub(super) async fn serve(state: &State, call: &Call) -> Result<HttpResponse, Refusal> {
    if ["labelSelector", "fieldSelector"]
        .iter()
        .any(|name| call.parameter(name).is_some_and(|selector| !selector.is_empty()))
    {
        return Err(Refusal::new(400, "sessions take no selector"));
    }
    let mut sessions = Session::all(&state.desk.hub, &state.cache).await;
    if call.verb == "get" {
        sessions.retain(|session| session.metadata.name.as_ref() == Some(&call.name));
        sessions.first().ok_or_else(|| Refusal::new(404, format!("there is no edge node {:.253}", call.name)))?;
    }
    Ok(HttpResponse::Ok().json(match Form::of(call)? {
        Form::Table { .. } => {
            let rows = sessions.iter().map(|session| json!({"cells": session.cells(), "object": session}));
            table::table(&Session::COLUMNS.map(|name| (name, false)), rows.collect(), json!({}))
        }
        _ if call.verb == "get" => json!(sessions[0]),
        _ => json!({"apiVersion": keys::GROUP_VERSION, "kind": "SessionList", "metadata": {}, "items": sessions}),
    }))
}
