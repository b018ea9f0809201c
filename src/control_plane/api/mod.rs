//! The aggregated API, `holdfast.dev/v1`.
//!
//! kube-apiserver proxies this API group to the servers, so kubectl and client libraries use it like any other. It has
//! no storage of its own. Each response is computed from Kubernetes objects or from the tunnel's state:
//!
//! | Resource | Verbs | Modules |
//! |---|---|---|
//! | `pods`, a `PodUpgrade` for each managed pod | get, list, watch | `pod`, `list`, `watch` |
//! | `pods/upgrade` | get, create, update, patch | `pod`, `write_body` |
//! | `pods/rollback`, `pods/suspend`, `pods/resume` | create | `pod`, `write_body` |
//! | `rollouthistories`, a `RolloutHistory` for each managed DaemonSet | get | `upgrade::history` |
//! | `sessions`, a `Session` for each edge node | get, list | `sessions` |
//!
//! A request is parsed (`request`), authenticated and authorized (`auth`), handled, and answered in the format that the
//! client accepts (`format`). `discovery` and `openapi` describe the API to clients.
//!
//! Lists and watches hold one pod at a time: `objects` reads kube-apiserver's response piece by piece, and `streaming`
//! sends the client's in the same way.

mod accept;
mod auth;
mod discovery;
mod format;
mod list;
mod managed;
mod objects;
mod openapi;
mod pod;
mod request;
mod sessions;
mod streaming;
mod table;
mod upstream;
mod watch;
mod write_body;

use std::sync::{Arc, LazyLock};
use std::time::Instant;

use actix_web::web::{self, Data, Payload, ServiceConfig};
use actix_web::{HttpRequest, HttpResponse};
use kube::Client;
use prometheus::{HistogramVec, IntCounterVec, exponential_buckets, register_histogram_vec, register_int_counter_vec};
use tokio::sync::watch::Receiver;
use tokio_util::sync::CancellationToken;
use tracing::{Instrument, info_span};

use self::auth::User;
use self::request::{ApiRequest, Resource, Subresource, Verb};
use crate::control_plane::upgrade::{UpgradeService, history};
use crate::k8s::{InformerCache, StatusError};
use crate::pki::ClusterTrust;
use crate::web::{Charge, Connection, Turns, resource};

const SESSIONS_PATH: &str = "/apis/holdfast.dev/v1/sessions";
const HISTORY_PATH: &str = "/apis/holdfast.dev/v1/namespaces/{namespace}/rollouthistories/{name}";
const ALL_PODS_PATH: &str = "/apis/holdfast.dev/v1/pods";
const NAMESPACED_PODS_PATH: &str = "/apis/holdfast.dev/v1/namespaces/{namespace}/pods";

/// The user as which kube-apiserver calls itself.
const KUBE_APISERVER_USER: &str = "system:apiserver";

/// What a request is charged while it is handled, mostly for a connection of its own to kube-apiserver.
const REQUEST_BYTES: usize = 64 << 10;

/// Limits each user's requests that hold whole objects, which are all but lists and watches of pods.
static WHOLE_OBJECT_TURNS: Turns = Turns::new(16);

static REQUESTS: LazyLock<IntCounterVec> = LazyLock::new(|| {
    let help = "Requests to the API group holdfast.dev.";
    let labels = ["verb", "resource", "subresource", "code"];
    register_int_counter_vec!("holdfast_api_requests_total", help, &labels).expect("unique metric")
});

static LATENCY: LazyLock<HistogramVec> = LazyLock::new(|| {
    let help = "Time until the response to a request, or until the start of a watch.";
    let buckets = exponential_buckets(1e-3, 3.0, 10).expect("valid buckets");
    register_histogram_vec!("holdfast_api_request_duration_seconds", help, &["verb"], buckets).expect("unique metric")
});

/// What the handlers share.
pub struct State {
    pub client: Client,
    pub cache: Arc<InformerCache>,
    pub upgrades: Arc<UpgradeService>,
    pub trust: Receiver<Arc<ClusterTrust>>,
    /// Cancelled when the replica starts to drain. That ends the watches, whose clients resume on another replica.
    pub draining: CancellationToken,
}

impl State {
    fn authenticate(&self, request: &HttpRequest) -> Result<User, StatusError> {
        let trust = self.trust.borrow().clone();
        User::authenticate(request, &trust)
    }

    /// Fails unless kube-apiserver has made the request itself, and not merely proxied it for a user.
    pub fn require_kube_apiserver(&self, request: &HttpRequest) -> Result<(), StatusError> {
        if self.authenticate(request)?.name == KUBE_APISERVER_USER {
            return Ok(());
        }
        Err(StatusError::new(403, "only kube-apiserver itself may call this path"))
    }
}

/// Adds the API's routes. The app's data must include a [`State`].
pub fn routes(config: &mut ServiceConfig) {
    let session_paths = [SESSIONS_PATH.to_owned(), format!("{SESSIONS_PATH}/{{name}}")];
    let pod_paths = [
        ALL_PODS_PATH.to_owned(),
        NAMESPACED_PODS_PATH.to_owned(),
        format!("{NAMESPACED_PODS_PATH}/{{name}}"),
        format!("{NAMESPACED_PODS_PATH}/{{name}}/{{subresource:upgrade|rollback|suspend|resume}}"),
    ];

    config
        .service(web::resource(session_paths).to(serve))
        .service(web::resource(HISTORY_PATH).to(serve))
        .service(web::resource(pod_paths).to(serve))
        .service(resource(discovery::PATHS).route(web::get().to(discovery::serve)))
        .service(resource(openapi::PATHS).route(web::get().to(openapi::serve)));
}

/// Handles a request for a resource, and records its metrics.
async fn serve(state: Data<State>, http_request: HttpRequest, payload: Payload) -> Result<HttpResponse, StatusError> {
    let started = Instant::now();
    let request = ApiRequest::new(http_request);
    let verb = request.verb.as_str();
    let resource = request.resource.as_str();
    let subresource = request.subresource_name();

    let span =
        info_span!("api_request", verb, resource, subresource, namespace = request.namespace, object = request.name);
    let result = dispatch(state, &request, payload).instrument(span).await;

    let code = match &result {
        Ok(response) => response.status().as_u16(),
        Err(error) => error.code,
    };
    REQUESTS.with_label_values(&[verb, resource, subresource, &code.to_string()]).inc();
    LATENCY.with_label_values(&[verb]).observe(started.elapsed().as_secs_f64());
    result
}

async fn dispatch(state: Data<State>, request: &ApiRequest, payload: Payload) -> Result<HttpResponse, StatusError> {
    let user = state.authenticate(&request.http)?;
    check_verb_is_supported(request)?;

    // All users arrive from kube-apiserver's address, and one of them must not use up the memory of the others.
    if let Some(connection) = Connection::of(&request.http) {
        connection.attribute_to_user(&user.name);
    }
    let charge = Charge::new(&request.http);
    if !charge.try_set(REQUEST_BYTES) {
        let message = format!("user {:?} has too many watches and requests open; close some, or try again", user.name);
        return Err(StatusError::new(429, message));
    }
    user.authorize(&state.client, request, request.verb.as_str()).await?;

    let is_streamed = matches!((request.resource, request.verb), (Resource::Pods, Verb::List | Verb::Watch));
    let _turn = if is_streamed { None } else { WHOLE_OBJECT_TURNS.wait(&request.http).await };

    match (request.resource, request.verb) {
        (Resource::Sessions, _) => sessions::serve(&state, request).await,
        (Resource::Histories, _) => {
            let history = history::read(&state.client, &state.cache, &request.namespace, &request.name).await?;
            Ok(HttpResponse::Ok().json(history))
        }
        (Resource::Pods, Verb::List) => list::serve(state, request, charge).await,
        (Resource::Pods, Verb::Watch) => watch::serve(state, request, charge).await,
        (Resource::Pods, Verb::Get) => pod::get(&state, request).await,
        (Resource::Pods, _) => pod::write(&state, request, user, payload).await,
    }
}

/// Fails with 405 unless discovery lists the request's verb for its resource.
fn check_verb_is_supported(request: &ApiRequest) -> Result<(), StatusError> {
    let supported = request.subresource.map_or(request.resource.verbs(), Subresource::verbs);
    if supported.contains(&request.verb) {
        return Ok(());
    }

    let message = match request.resource {
        Resource::Sessions => "sessions.holdfast.dev supports only get and list",
        Resource::Histories => "rollouthistories.holdfast.dev supports only get",
        Resource::Pods => {
            "pods.holdfast.dev can only be read; POST to its subresources upgrade, rollback, suspend or resume"
        }
    };
    Err(StatusError::new(405, message))
}
