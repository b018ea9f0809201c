//! Handles a request to upgrade, roll back, suspend or resume a pod, or to pull its next images.
//!
//! The request is written to the outbox first. If the agent is connected and a server replies in time, the caller gets
//! that reply. Otherwise the caller gets the status that the pod will have once the request has been delivered.

use std::time::Duration;

use actix_web::HttpRequest;
use actix_web::web::{Data, Json, Path, Payload};
use serde_json::Value;
use tokio::time::timeout;

use super::{auth, known_pods};
use crate::edge::agent::outbox::Entry;
use crate::edge::agent::{Agent, pod_view};
use crate::k8s::StatusError;
use crate::parse;
use crate::upgrade_api::{LATEST, Phase, PodUpgrade, PodUpgradeSpec, Suspension, UpgradeCommand, Verb};
use crate::web::read_body;

pub const ROUTE: &str =
    "/openyurt.io/v1/namespaces/{namespace}/pods/{name}/{verb:upgrade|rollback|suspend|resume|imagepull}";

/// A connection that has just failed still looks open. After this long, the caller is told that the request is queued.
const REPLY_TIMEOUT: Duration = Duration::from_secs(4);
const MAX_BODY_SIZE: usize = 64 << 10;
/// A revision's hash is a label value, which cannot be longer.
const MAX_REVISION_LENGTH: usize = 63;

/// Serves [`ROUTE`].
pub async fn handle(
    agent: Data<Agent>,
    request: HttpRequest,
    path: Path<(String, String, String)>,
    payload: Payload,
) -> Result<Json<PodUpgrade>, StatusError> {
    auth::authorize(&request, agent.api_token_file.as_deref())?;
    let list = known_pods(&agent)?;

    let (namespace, name, verb) = path.into_inner();
    let body = read_body(&request, payload, MAX_BODY_SIZE).await?;
    let spec = parse_spec(&body)?;
    let revision = requested_revision(request.query_string(), &spec)?;
    let reason = query_parameter(request.query_string(), "reason").unwrap_or(spec.reason);
    let reason = Suspension::parse_reason(&reason).map_err(|message| StatusError::new(422, message))?;

    let Some(pod) = list.find(&namespace, &name) else {
        return Err(StatusError::new(404, format!("this node has no pod {name:.253} in namespace {namespace:.63}")));
    };
    let uid = pod["metadata"]["uid"].as_str().map(Into::into);
    let command = UpgradeCommand { verb: parse_verb(&verb), namespace, name, uid, revision, reason, deferred: false };
    submit(&agent, &pod, command).await.map(Json)
}

/// Queues the command for `pod`, and returns that pod's upgrade status afterwards.
async fn submit(agent: &Agent, pod: &Value, command: UpgradeCommand) -> Result<PodUpgrade, StatusError> {
    let verb = command.verb;
    let (namespace, name) = (command.namespace.clone(), command.name.clone());
    let before = local_status(agent, pod, &name)?;
    // An upgrade may be delivered much later, and must not then install a revision that its caller has never seen.
    let seen_revision = (verb != Verb::Rollback).then(|| before.status.target_revision.clone());
    let stored_revision = command.revision.clone().or(seen_revision);

    // While offline, the agent gives the answers that it can predict, and queues nothing for them.
    if !agent.connection.is_connected() && matches!(verb, Verb::Upgrade | Verb::Rollback | Verb::Pull) {
        let status = &before.status;
        if status.phase == Phase::Suspended {
            return Err(StatusError::new(409, format!("pod {name} is suspended; resume it first")));
        }
        if verb == Verb::Rollback && !pod_view::is_pinned(pod) {
            let message = format!("pod {name} cannot be rolled back, because its DaemonSet does not pin revisions");
            return Err(StatusError::new(409, message));
        }
        let names_own_revision = stored_revision.as_ref() == Some(&status.current_revision);
        if names_own_revision && status.current_revision == status.target_revision {
            return Ok(before);
        }
    }

    let stored_command = UpgradeCommand { revision: stored_revision, ..command.clone() };
    let entry = Entry::new(stored_command, before.status.daemon_set).for_revision(before.status.current_revision);
    let reply = agent.outbox.add(entry, command).await?;
    if agent.connection.is_connected()
        && let Ok(Ok(reply)) = timeout(REPLY_TIMEOUT, reply).await
    {
        return Ok(*reply?);
    }

    let mut queued = local_status(agent, pod, &name)?;
    queued.spec.requested |= matches!(verb, Verb::Upgrade | Verb::Rollback);
    if let Some(cause) = agent.outbox.failure_for(&namespace, &queued.status.daemon_set) {
        queued.status.message =
            format!("the request is kept on the node, because the cluster cannot record it yet: {cause}");
    }
    Ok(queued)
}

/// The pod's upgrade status as the agent knows it, including the effect of queued requests.
fn local_status(agent: &Agent, pod: &Value, name: &str) -> Result<PodUpgrade, StatusError> {
    let pod = pod_view::with_pending(pod, &agent.outbox.pending());
    let unmanaged = || StatusError::new(409, format!("pod {name} belongs to no DaemonSet that Holdfast manages"));
    pod_view::pod_upgrade(&pod).ok_or_else(unmanaged)
}

fn parse_verb(segment: &str) -> Verb {
    match segment {
        "upgrade" => Verb::Upgrade,
        "rollback" => Verb::Rollback,
        "suspend" => Verb::Suspend,
        "resume" => Verb::Resume,
        // The route matches only one other value, `imagepull`.
        _ => Verb::Pull,
    }
}

/// Takes the revision from `?revision=`, or else from a PodUpgrade in the body, as the aggregated API accepts it.
fn requested_revision(query: &str, spec: &PodUpgradeSpec) -> Result<Option<String>, StatusError> {
    if spec.force {
        let message = "an upgrade can be forced only through the cluster's API; here, remove the inhibit file";
        return Err(StatusError::new(403, message));
    }

    let revision = parse::normalize(&query_parameter(query, "revision").unwrap_or(spec.revision.clone()));
    if revision.len() > MAX_REVISION_LENGTH {
        return Err(StatusError::new(422, format!("the revision must be a revision's hash or {LATEST:?}")));
    }
    Ok(Some(revision).filter(|revision| !revision.is_empty()))
}

fn query_parameter(query: &str, name: &str) -> Option<String> {
    form_urlencoded::parse(query.as_bytes()).find(|(key, _)| key == name).map(|(_, value)| value.into_owned())
}

fn parse_spec(body: &[u8]) -> Result<PodUpgradeSpec, StatusError> {
    if body.trim_ascii().is_empty() {
        return Ok(PodUpgradeSpec::default());
    }
    match serde_json::from_slice::<PodUpgrade>(body) {
        Ok(pod_upgrade) => Ok(pod_upgrade.spec),
        Err(error) => Err(StatusError::new(400, format!("the body is not a PodUpgrade: {error}"))),
    }
}
