//! Chooses how to answer one request of a pod.
//!
//! No request of a pod is ever sent with the kubelet's certificate. kube-apiserver sees the pod's own token, or none.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::StreamExt;
use http::header::{ACCEPT, AUTHORIZATION, HOST, RETRY_AFTER, UPGRADE, USER_AGENT};
use http::request::Parts;
use http::{Request, Response, StatusCode};
use http_body_util::{BodyExt, BodyStream, Full, Limited, StreamBody};
use hyper::body::Incoming;
use tokio::time::timeout;

use super::PodApi;
use super::listener::Limits;
use super::request::Read;
use super::tokens::Caller;
use crate::edge::kubelet_proxy::metrics::POD_REQUESTS;
use crate::edge::kubelet_proxy::response::{self, Body};
use crate::parse;

/// As in kube-apiserver.
const MAX_REQUEST_SIZE: usize = 3 << 20;
const REQUEST_BODY_TIMEOUT: Duration = Duration::from_secs(10);

/// How a read was answered.
pub enum Answer {
    Cloud(Response<Body>),
    Disk(Response<Body>),
    /// The proxy cannot keep what is read, so the request is passed on as it is.
    Forward,
}

/// A read of an authenticated pod.
pub struct Call<'a> {
    pub caller: &'a Caller,
    pub token: &'a str,
    pub limits: &'a Limits,
}

impl PodApi {
    pub(super) async fn handle(self: &Arc<Self>, limits: &Limits, request: Request<Incoming>) -> Response<Body> {
        let Ok(permit) = limits.requests.clone().try_acquire_owned() else {
            let mut response = response::error(StatusCode::TOO_MANY_REQUESTS, "this pod has too many requests open");
            response.headers_mut().insert(RETRY_AFTER, 1.into());
            return response;
        };

        let (source, response) = self.answer(limits, request).await;
        POD_REQUESTS.with_label_values(&[source]).inc();
        response::holding(response, permit)
    }

    /// Also returns the source of the response, for the metric.
    async fn answer(self: &Arc<Self>, limits: &Limits, request: Request<Incoming>) -> (&'static str, Response<Body>) {
        let (head, body) = request.into_parts();
        if head.headers.contains_key(UPGRADE) {
            let message = "exec, attach and port-forward do not work through the kubelet proxy; call the Service \
                           kubernetes.default.svc for them";
            return ("nobody", response::error(StatusCode::NOT_IMPLEMENTED, message));
        }

        let authorization = head.headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok());
        let token = authorization.and_then(parse::bearer_token).unwrap_or_default();
        let caller = match self.tokens.authenticate(token).await {
            Ok(caller) => caller,
            Err(error) => return ("nobody", self.refusal(None, &error)),
        };

        let answer = match (&caller, Read::parse(&head)) {
            (Some(caller), Some(read)) => self.read(&Call { caller, token, limits }, read).await,
            _ => Ok(Answer::Forward),
        };
        let answered = match answer {
            Ok(Answer::Cloud(response)) => Ok(("cloud", response)),
            Ok(Answer::Disk(response)) => Ok(("disk", response)),
            Ok(Answer::Forward) => self.forward(limits, head, body).await.map(|response| ("cloud", response)),
            Err(error) => Err(error),
        };
        answered.unwrap_or_else(|error| ("nobody", self.refusal(caller.as_ref(), &error)))
    }

    async fn read(self: &Arc<Self>, call: &Call<'_>, read: Read) -> anyhow::Result<Answer> {
        match read {
            Read::Document(target) => self.get_document(call, &target).await,
            Read::List(target, page) => self.list(call, &target, &page).await,
            Read::Watch(target, options) => self.watch(call, &target, options).await,
        }
    }

    async fn forward(&self, limits: &Limits, mut head: Parts, body: Incoming) -> anyhow::Result<Response<Body>> {
        let buffer = if hyper::body::Body::is_end_stream(&body) { None } else { Some(limits.buffers.acquire().await?) };
        let Ok(Ok(body)) = timeout(REQUEST_BODY_TIMEOUT, Limited::new(body, MAX_REQUEST_SIZE).collect()).await else {
            return Ok(response::error(StatusCode::PAYLOAD_TOO_LARGE, "the request's body is too large or incomplete"));
        };

        head.uri = head.uri.path_and_query().map_or("/", |target| target.as_str()).parse()?;
        head.headers.remove(HOST);
        let response = self.upstream.send(&None, Request::from_parts(head, Full::new(body.to_bytes()))).await?;
        drop(buffer);

        let upstream = self.upstream.clone();
        let offline = async move { upstream.until_offline().await };
        Ok(response.map(|body| StreamBody::new(BodyStream::new(body).take_until(offline)).boxed_unsync()))
    }

    fn refusal(&self, caller: Option<&Caller>, cause: &anyhow::Error) -> Response<Body> {
        if caller.is_none() && self.upstream.outage().is_some() {
            let message =
                "the node is offline, and this is not the token of a pod that reads the API through its cache";
            return response::error(StatusCode::UNAUTHORIZED, message);
        }
        response::unavailable(cause)
    }
}

/// A GET with a pod's token. `target` is a path and a query.
pub fn get_as(token: &str, target: &str, accept: &str) -> http::Result<Request<Full<Bytes>>> {
    let request = Request::get(target).header(AUTHORIZATION, format!("Bearer {token}")).header(ACCEPT, accept);
    request.header(USER_AGENT, concat!("holdfast-cache/", env!("CARGO_PKG_VERSION"))).body(Full::default())
}

/// Whether a response says nothing about what was asked for, so that a stored answer is better. A token is rejected
/// after a long outage, until the kubelet has renewed it.
pub fn is_temporary_failure(status: StatusCode) -> bool {
    status.is_server_error() || matches!(status, StatusCode::UNAUTHORIZED | StatusCode::TOO_MANY_REQUESTS)
}
