//! Handles the requests for one pod: a get, and writes to the subresources `upgrade`, `rollback`, `suspend`
//! and `resume`.
//!
//! A `PodUpgrade` is not stored, so it cannot simply be written. Instead `write_body` computes the spec that the client
//! wants, and this file turns that into an [`UpgradeCommand`] for the upgrade service, which records it on the pod.

use actix_web::web::Payload;
use actix_web::{HttpMessage, HttpResponse};

use super::auth::User;
use super::format::ResponseFormat;
use super::request::{ApiRequest, Subresource, Verb};
use super::{State, write_body};
use crate::control_plane::upgrade::{Caller, RejectedUpdates};
use crate::k8s::StatusError;
use crate::upgrade_api::{PodUpgrade, PodUpgradeSpec, UpgradeCommand, Verb as CommandVerb};
use crate::web::read_body;

const MAX_BODY_BYTES: usize = 256 << 10;

pub(super) async fn get(state: &State, request: &ApiRequest) -> Result<HttpResponse, StatusError> {
    let format = ResponseFormat::negotiate(request)?;
    match read_current(state, request).await {
        Ok(pod) => Ok(HttpResponse::Ok().json(format.object(&pod))),
        // An unmanaged pod has no PodUpgrade. The subresource keeps the 409, which says more about a wrong target.
        Err(error) if error.code == 409 && request.subresource.is_none() => Err(StatusError { code: 404, ..error }),
        Err(error) => Err(error),
    }
}

/// Handles a create, an update or a patch of a subresource.
pub(super) async fn write(
    state: &State,
    request: &ApiRequest,
    user: User,
    payload: Payload,
) -> Result<HttpResponse, StatusError> {
    let dry_run = parse_dry_run(request)?;
    let body = read_body(&request.http, payload, MAX_BODY_BYTES).await?;
    let current = read_current(state, request).await?;
    let desired = write_body::desired_spec(request.verb, request.http.content_type(), &body, &current)?;

    let verb = match request.subresource {
        Some(Subresource::Suspend) => CommandVerb::Suspend,
        Some(Subresource::Resume) => CommandVerb::Resume,
        Some(Subresource::Rollback) if desired.requested => CommandVerb::Rollback,
        // The permission to roll back is none to withdraw an upgrade.
        Some(Subresource::Rollback) if !current.status.rollback => return Ok(HttpResponse::Ok().json(current)),
        // An update or a patch that carries a pending rollback along asks for nothing.
        _ if current.status.rollback && request.verb != Verb::Create && desired == current.spec => {
            return Ok(HttpResponse::Ok().json(current));
        }
        _ if desired.requested => CommandVerb::Upgrade,
        _ => CommandVerb::Withdraw,
    };
    if verb != CommandVerb::Suspend && !desired.reason.is_empty() {
        return Err(StatusError::new(422, "the PodUpgrade is invalid: only the suspend subresource takes spec.reason"));
    }
    let replaces_pod = matches!(verb, CommandVerb::Upgrade | CommandVerb::Rollback);
    let force = replaces_pod && asks_to_force(request.verb, &desired, &current.spec);
    if force {
        user.authorize(&state.client, request, "force").await?;
    }

    let command = UpgradeCommand {
        verb,
        namespace: request.namespace.clone(),
        name: request.name.clone(),
        uid: current.metadata.uid.as_deref().map(Into::into),
        revision: Some(desired.revision),
        reason: desired.reason,
        deferred: false,
    };
    let caller = Caller { name: user.name, node: None, force, dry_run };
    let accepted = state.upgrades.submit(&command, &caller).await?;
    Ok(HttpResponse::Ok().json(accepted.pod_upgrade))
}

/// Reads the pod from kube-apiserver. Fails with 404 if it does not exist, and with 409 if it is not managed.
async fn read_current(state: &State, request: &ApiRequest) -> Result<PodUpgrade, StatusError> {
    let (pod, daemon_set) = state.upgrades.find_managed_pod(&request.namespace, &request.name, None).await?;
    Ok(RejectedUpdates::of(&daemon_set).view(&pod))
}

fn parse_dry_run(request: &ApiRequest) -> Result<bool, StatusError> {
    match request.parameter("dryRun") {
        None => Ok(false),
        Some("All") => Ok(true),
        Some(other) => Err(StatusError::new(400, format!(r#"dryRun {other:?} is unknown; use "All""#))),
    }
}

/// Whether this request forces the upgrade.
///
/// An update or a patch that leaves the spec unchanged does not: it only carries along the `force` of an earlier one.
fn asks_to_force(verb: Verb, desired: &PodUpgradeSpec, current: &PodUpgradeSpec) -> bool {
    let is_new_request = verb == Verb::Create || desired != current;
    desired.force && is_new_request
}
