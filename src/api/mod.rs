//! The aggregated API, `holdfast.dev/v1`.

mod auth;
mod discovery;
mod list;
mod openapi;
mod sessions;
mod table;
mod verbs;
mod watch;

use std::sync::{Arc, LazyLock};
use std::time::Instant;

use actix_web::web::{self, Data, Payload, ServiceConfig};
use actix_web::{HttpRequest, HttpResponse};
use kube::Client;
use prometheus::{HistogramVec, IntCounterVec, exponential_buckets, register_histogram_vec, register_int_counter_vec};
use tokio::sync::watch::Receiver;
use tokio_util::sync::CancellationToken;

use self::auth::User;
use crate::cluster::{Cache, Refusal};
use crate::pki::ClusterTrust;
use crate::upgrade::Desk;
use crate::web::resource;

static CALLS: LazyLock<IntCounterVec> = LazyLock::new(|| {
    let labels = ["verb", "resource", "subresource", "code"];
    register_int_counter_vec!("holdfast_api_requests_total", "Calls to the group holdfast.dev.", &labels)
        .expect("unique metric")
});

static LATENCY: LazyLock<HistogramVec> = LazyLock::new(|| {
    let (help, buckets) = ("Time until a call's answer, or a watch's start.", exponential_buckets(1e-3, 3.0, 10));
    register_histogram_vec!("holdfast_api_request_duration_seconds", help, &["verb"], buckets.expect("valid buckets"))
        .expect("unique metric")
});

const SESSIONS: &str = "/apis/holdfast.dev/v1/sessions";

pub struct State {
    pub client: Client,
    pub cache: Arc<Cache>,
    pub desk: Arc<Desk>,
    pub trust: Receiver<Arc<ClusterTrust>>,
    /// Ends watches, whose clients then resume on another replica.
    pub closing: CancellationToken,
}

pub fn routes(config: &mut ServiceConfig) {
    let pods = "/apis/holdfast.dev/v1/namespaces/{namespace}/pods";
    let (one, below) = (format!("{pods}/{{name}}"), format!("{pods}/{{name}}/{{subresource:upgrade|suspend|resume}}"));
    config
        .service(web::resource([SESSIONS.to_owned(), format!("{SESSIONS}/{{name}}")]).to(serve))
        .service(web::resource(["/apis/holdfast.dev/v1/pods", pods, &one, &below]).to(serve))
        .service(resource(discovery::PATHS).route(web::get().to(discovery::serve)))
        .service(resource(openapi::PATHS).route(web::get().to(openapi::serve)));
}

/// A call to a resource or subresource, as RBAC sees it. What the path leaves out is empty.
struct Call {
    request: HttpRequest,
    verb: &'static str,
    resource: &'static str,
    namespace: String,
    name: String,
    subresource: String,
    query: Vec<(String, String)>,
}

impl Call {
    fn new(request: HttpRequest) -> Self {
        let part = |name| request.match_info().get(name).unwrap_or_default().to_owned();
        let query = form_urlencoded::parse(request.query_string().as_bytes()).into_owned().collect();
        let (namespace, name, subresource) = (part("namespace"), part("name"), part("subresource"));
        let resource = if request.path().starts_with(SESSIONS) { "sessions" } else { "pods" };
        let mut call = Self { request, verb: "", resource, namespace, name, subresource, query };
        call.verb = match call.request.method().as_str() {
            "GET" if !call.name.is_empty() => "get",
            "GET"
                if call
                    .parameter("watch")
                    .is_some_and(|watch| watch != "0" && !watch.eq_ignore_ascii_case("false")) =>
            {
                "watch"
            }
            "GET" => "list",
            "POST" => "create",
            "PUT" => "update",
            "PATCH" => "patch",
            _ => "other",
        };
        call
    }

    fn parameter(&self, name: &str) -> Option<&str> {
        self.query.iter().find(|(key, _)| key == name).map(|(_, value)| value.as_str())
    }
}

async fn serve(state: Data<State>, request: HttpRequest, payload: Payload) -> Result<HttpResponse, Refusal> {
    let (started, call) = (Instant::now(), Call::new(request));
    let result = dispatch(state, &call, payload).await;
    let code = result.as_ref().map_or_else(|refusal| refusal.code, |response| response.status().as_u16());
    CALLS.with_label_values(&[call.verb, call.resource, &call.subresource, &code.to_string()]).inc();
    LATENCY.with_label_values(&[call.verb]).observe(started.elapsed().as_secs_f64());
    result
}

async fn dispatch(state: Data<State>, call: &Call, payload: Payload) -> Result<HttpResponse, Refusal> {
    let user = User::of(&call.request, &state.trust.borrow().clone())?;
    if call.resource == "sessions" {
        if !matches!(call.verb, "get" | "list") {
            return Err(Refusal::new(405, "sessions.holdfast.dev takes only get and list"));
        }
        user.authorize(&state.client, call, call.verb).await?;
        return sessions::serve(&state, call).await;
    }
    let is_offered = match call.subresource.as_str() {
        "" => matches!(call.verb, "get" | "list" | "watch"),
        "upgrade" => call.verb != "other",
        _ => call.verb == "create",
    };
    if !is_offered {
        let message = "pods.holdfast.dev can only be read; POST to its subresources upgrade, suspend or resume";
        return Err(Refusal::new(405, message));
    }
    user.authorize(&state.client, call, call.verb).await?;
    match call.verb {
        "list" => list::serve(&state, call).await,
        "watch" => watch::serve(state, call).await,
        "get" => verbs::get(&state, call).await,
        _ => verbs::write(&state, call, user, payload).await,
    }
}
