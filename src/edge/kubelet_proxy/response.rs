//! Builds the responses that the proxy makes itself, in the form that kube-apiserver would give them.

use bytes::Bytes;
use futures::{Stream, StreamExt};
use http::header::{CONTENT_TYPE, HeaderValue};
use http::{Response, StatusCode};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::Frame;
use serde_json::{Map, Value};

use super::request_info::{DISK_RESOURCE_VERSION, RequestInfo, Verb};
use crate::edge::store::key::Resource;
use crate::k8s::StatusError;

/// The only media type that the proxy caches or produces.
pub const JSON: HeaderValue = HeaderValue::from_static("application/json");

/// The body of a response, whether it comes from kube-apiserver or from the proxy.
pub type Body = UnsyncBoxBody<Bytes, hyper::Error>;

/// A body that is already in memory.
pub fn full_body(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into()).map_err(|never| match never {}).boxed_unsync()
}

/// A body that sends each chunk as it arrives.
pub fn streaming_body(chunks: impl Stream<Item = Bytes> + Send + 'static) -> Body {
    StreamBody::new(chunks.map(|chunk| Ok(Frame::data(chunk)))).boxed_unsync()
}

/// Joins small chunks that are ready together, each of which would otherwise become a frame of its own.
pub fn coalesce(chunks: impl Stream<Item = Bytes>) -> impl Stream<Item = Bytes> {
    const CHUNKS_PER_FRAME: usize = 48;
    chunks.ready_chunks(CHUNKS_PER_FRAME).map(|chunks| chunks.concat().into())
}

/// Makes the response's body own `guard`, such as a permit, so that both are dropped together.
pub fn holding<B>(response: Response<B>, guard: impl Send + 'static) -> Response<Body>
where
    B: hyper::body::Body<Data = Bytes, Error = hyper::Error> + Send + 'static,
{
    let pass_frame = move |frame| {
        let _ = &guard;
        frame
    };
    response.map(|body| body.map_frame(pass_frame).boxed_unsync())
}

/// A response whose body is JSON.
pub fn json(status: StatusCode, body: Body) -> Response<Body> {
    let mut response = Response::new(body);
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, JSON);
    response
}

/// A failure, as a Kubernetes `Status`.
pub fn error(status: StatusCode, message: impl Into<String>) -> Response<Body> {
    let body = StatusError::new(status.as_u16(), message).to_status();
    json(status, full_body(body.to_string()))
}

/// The response when nothing can answer. It is never a 404 or an empty list, because a client would act on those.
pub fn unavailable(cause: &anyhow::Error) -> Response<Body> {
    let message = format!("the node is offline, and its cache has no answer: {cause:#}");
    error(StatusCode::SERVICE_UNAVAILABLE, message)
}

/// The response to a write that must not reach the cluster now.
pub fn held_back(reason: &str) -> Response<Body> {
    error(StatusCode::SERVICE_UNAVAILABLE, format!("the kubelet proxy holds this write back, because {reason}"))
}

/// Answers a request with the JSON of cached objects. Returns `None` if a single object cannot be parsed.
pub fn from_cache(request: &RequestInfo, objects: &[Vec<u8>]) -> Option<(StatusCode, Bytes)> {
    let Resource { api_version, kind, .. } = *request.resource;
    if request.verb == Verb::List {
        // The items are copied as bytes, because parsing a long list would take many times its size in memory.
        let metadata = format!(r#"{{"resourceVersion":"{DISK_RESOURCE_VERSION}"}}"#);
        let start = format!(r#"{{"apiVersion":"{api_version}","kind":"{kind}List","metadata":{metadata},"items":["#);
        let list = [start.as_bytes(), &objects.join(&b','), b"]}"].concat();
        return Some((StatusCode::OK, list.into()));
    }

    let Some(stored) = objects.first() else {
        let not_found = StatusError::new(404, format!("the {kind} did not exist when the node was last online"));
        return Some((StatusCode::NOT_FOUND, not_found.to_status().to_string().into()));
    };
    let mut object: Map<_, _> = serde_json::from_slice(stored).ok()?;
    object.insert("apiVersion".into(), api_version.into());
    object.insert("kind".into(), kind.into());

    let status = if request.verb == Verb::CreateToken { StatusCode::CREATED } else { StatusCode::OK };
    Some((status, Value::from(object).to_string().into()))
}
