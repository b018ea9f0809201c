//! The API for the node's owner, on loopback, with the routes that OpenYurt's clients use.

use std::net::TcpListener;
use std::sync::Arc;
use std::time::Duration;

use actix_web::dev::Server;
use actix_web::http::header::{AUTHORIZATION, HOST, ORIGIN};
use actix_web::web::{self, Data, Path, Payload};
use actix_web::{App, HttpRequest, HttpResponse, HttpServer};
use k8s_openapi::api::core::v1::Pod;
use serde::Deserialize;
use serde_json::{Value, json};
use subtle::ConstantTimeEq;

use super::Agent;
use super::outbox::Entry;
use super::pods::List;
use crate::cluster::Refusal;
use crate::keys::pod::NEED_UPGRADE;
use crate::upgrade::{LATEST, Order, Phase, PodUpgrade, Verb};
use crate::web::{no_such_path, read_body, resource};

/// A link that has just died still looks up. After this long the caller is told that the request is kept.
const REPLY_TIMEOUT: Duration = Duration::from_secs(4);

pub fn serve(socket: TcpListener, agent: Arc<Agent>) -> std::io::Result<Server> {
    let orders = "/openyurt.io/v1/namespaces/{namespace}/pods/{name}/{verb:upgrade|suspend|resume|imagepull}";
    let app = move || {
        App::new()
            .app_data(Data::from(agent.clone()))
            .service(resource("/pods").route(web::get().to(list)))
            .service(resource(orders).route(web::post().to(order)))
            .route("/healthz", web::get().to(async || "ok\n"))
            .route(
                "/version",
                web::get().to(async || format!("{}{}\n", super::VERSION_PREFIX, env!("CARGO_PKG_VERSION"))),
            )
            .route("/readyz", web::get().to(ready))
            .default_service(web::to(no_such_path))
    };
    Ok(HttpServer::new(app).workers(1).shutdown_timeout(2).disable_signals().listen(socket)?.run())
}

async fn ready(agent: Data<Agent>) -> HttpResponse {
    match agent.link.is_ready() {
        true => HttpResponse::Ok().body("ok\n"),
        false => HttpResponse::ServiceUnavailable().body("not connected to a server\n"),
    }
}

/// Admits the caller, and gives the list that the call is answered from.
fn admit(agent: &Agent, request: &HttpRequest) -> Result<Arc<List>, Refusal> {
    let header = |name: &str| request.headers().get(name).map(|value| value.to_str().unwrap_or("?"));
    if header(ORIGIN.as_str()).is_some() || header("sec-fetch-site").is_some_and(|site| site != "none") {
        return Err(Refusal::new(403, "this API takes no calls from web pages"));
    }
    // A page can point a name of its own at 127.0.0.1, but cannot change the name that it sends.
    let host = header(HOST.as_str()).unwrap_or("localhost");
    let host = host.rsplit_once(':').filter(|(_, port)| port.parse::<u16>().is_ok()).map_or(host, |(host, _)| host);
    if !["127.0.0.1", "localhost", "[::1]"].iter().any(|known| host.eq_ignore_ascii_case(known)) {
        return Err(Refusal::new(403, "the Host must be 127.0.0.1 or localhost"));
    }
    if let Some(file) = &agent.api_token_file {
        let unusable = |cause: String| Refusal::new(503, format!("the agent's token file {} {cause}", file.display()));
        let token = std::fs::read_to_string(file).map_err(|error| unusable(format!("cannot be read: {error}")))?;
        let token = Some(token.trim_start_matches('\u{feff}').trim()).filter(|token| !token.is_empty());
        let token = token.ok_or_else(|| unusable("is empty".into()))?;
        let given = header(AUTHORIZATION.as_str()).and_then(|value| value.split_once(' '));
        let given =
            given.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map_or("", |(_, given)| given.trim());
        if !bool::from(given.as_bytes().ct_eq(token.as_bytes())) {
            return Err(Refusal::new(401, "send the node's token as Authorization: Bearer TOKEN"));
        }
    }
    agent
        .pods
        .list()
        .ok_or_else(|| Refusal::new(503, "the agent has not yet heard from a server which pods this node has"))
}

async fn list(agent: Data<Agent>, request: HttpRequest) -> Result<HttpResponse, Refusal> {
    let (list, pending) = (admit(&agent, &request)?, agent.outbox.pending());
    let pods: Vec<_> = list.pods.iter().map(|pod| with_pending(pod, &pending)).collect();
    Ok(HttpResponse::Ok().json(json!({"apiVersion": "v1", "kind": "PodList", "metadata": {}, "items": pods})))
}

async fn order(
    agent: Data<Agent>,
    request: HttpRequest,
    path: Path<(String, String, String)>,
    payload: Payload,
) -> Result<HttpResponse, Refusal> {
    let list = admit(&agent, &request)?;
    let (namespace, name, verb) = path.into_inner();
    let verb = match verb.as_str() {
        "upgrade" => Verb::Upgrade,
        "suspend" => Verb::Suspend,
        "resume" => Verb::Resume,
        _ => Verb::Pull,
    };
    let revision = named_revision(request.query_string(), &read_body(&request, payload, 64 << 10).await?)?;
    let pod =
        list.pods.iter().find(|pod| pod["metadata"]["namespace"] == *namespace && pod["metadata"]["name"] == *name);
    let pod =
        pod.ok_or_else(|| Refusal::new(404, format!("this node has no pod {name:.253} in namespace {namespace:.63}")))?;
    let shown = || {
        let unmanaged = || Refusal::new(409, format!("pod {name} belongs to no DaemonSet that Holdfast manages"));
        view(&with_pending(pod, &agent.outbox.pending())).ok_or_else(unmanaged)
    };
    let PodUpgrade { metadata, status, .. } = shown()?;

    let live = Order {
        verb,
        namespace,
        name: name.clone(),
        uid: metadata.uid.as_deref().map(Into::into),
        revision,
        deferred: false,
    };
    let pinned = live.revision.clone().unwrap_or(status.target_revision.clone());
    if !agent.link.is_up() && matches!(verb, Verb::Upgrade | Verb::Pull) {
        if status.phase == Phase::Suspended {
            return Err(Refusal::new(409, format!("pod {name} is suspended; resume it first")));
        }
        if pinned == status.current_revision && pinned == status.target_revision {
            return Ok(HttpResponse::Ok().json(shown()?));
        }
    }
    let reply =
        agent.outbox.add(Entry::new(Order { revision: Some(pinned), ..live.clone() }, status.daemon_set), live).await?;
    if agent.link.is_up()
        && let Ok(Ok(reply)) = tokio::time::timeout(REPLY_TIMEOUT, reply).await
    {
        return Ok(HttpResponse::Ok().json(reply?));
    }
    let mut kept = shown()?;
    kept.spec.requested |= verb == Verb::Upgrade;
    Ok(HttpResponse::Ok().json(kept))
}

/// From `?revision=`, or from a body as the aggregated API takes it.
fn named_revision(query: &str, body: &[u8]) -> Result<Option<String>, Refusal> {
    let mut spec = crate::upgrade::PodUpgradeSpec::default();
    if !body.trim_ascii().is_empty() {
        let sent = serde_json::from_slice::<PodUpgrade>(body);
        spec = sent.map_err(|error| Refusal::new(400, format!("the body is not a PodUpgrade: {error}")))?.spec;
    }
    if spec.force {
        return Err(Refusal::new(
            403,
            "an upgrade can be forced only through the cluster's API; here, remove the inhibit file",
        ));
    }
    let in_query = form_urlencoded::parse(query.as_bytes()).find(|(key, _)| key == "revision");
    let revision = crate::keys::normalize(&in_query.map_or(spec.revision, |(_, value)| value.into()));
    if revision.len() > 63 {
        return Err(Refusal::new(422, format!("the revision must be a revision's hash or {LATEST:?}")));
    }
    Ok(Some(revision).filter(|revision| !revision.is_empty()))
}

/// `None` for a pod that Holdfast does not manage.
pub fn view(pod: &Value) -> Option<PodUpgrade> {
    pod["status"]["conditions"].as_array()?.iter().find(|condition| condition["type"] == NEED_UPGRADE)?;
    Some(PodUpgrade::from(&Pod::deserialize(pod).ok()?))
}

/// The pod as it will stand once the orders that are waiting for the connection have been delivered.
pub fn with_pending(pod: &Value, pending: &[Entry]) -> Value {
    let mut shown = pod.clone();
    let conditions = shown.pointer_mut("/status/conditions").and_then(Value::as_array_mut);
    let Some(condition) = conditions.into_iter().flatten().find(|condition| condition["type"] == NEED_UPGRADE) else {
        return shown;
    };
    for order in pending.iter().map(|entry| &entry.order).filter(|order| pod["metadata"]["uid"] == json!(order.uid)) {
        let phase = match order.verb {
            Verb::Upgrade | Verb::Pull => Phase::Waiting,
            Verb::Suspend => Phase::Suspended,
            _ if condition["status"] == "True" => Phase::Available,
            _ => Phase::UpToDate,
        };
        condition["reason"] = json!(phase);
        condition["message"] = "the request is kept on the node until it is back online".into();
    }
    shown
}
