//! Answers one request of the kubelet.
//!
//! A request goes to kube-apiserver first, and the response is copied into the store if the request is one that is
//! cached. If kube-apiserver cannot answer, the store does. If the store cannot either, the kubelet gets a 503 and
//! retries.

use std::sync::Arc;

use anyhow::bail;
use bytes::Bytes;
use http::header::{ACCEPT, ACCEPT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE, HOST};
use http::request::Parts;
use http::uri::InvalidUri;
use http::{HeaderMap, Request, Response, StatusCode};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use serde_json::Value;
use tokio::time::Instant;
use tracing::debug;

use super::csi_node_writes::is_csi_node_write;
use super::heartbeats::Heartbeat;
use super::kubelet_view::{KubeletView, RawList};
use super::metrics::{HEARTBEATS, REQUESTS};
use super::protobuf::lease;
use super::request_info::{RequestInfo, RequestedVersion, Verb};
use super::response::{self, Body, JSON};
use super::site::SiteState;
use super::status_writes::{StatusWrite, announces_shutdown};
use super::upstream::{GZIP, Identity, Upstream};
use crate::disk;
use crate::edge::store::{Origin, Store};

/// More than kube-apiserver accepts in a request, or stores for one object.
pub const MAX_OBJECT_SIZE: usize = 8 << 20;
/// Far more than any list that a working kubelet reads.
const MAX_LIST_SIZE: usize = 256 << 20;

pub struct Proxy {
    pub store: Arc<Store>,
    pub upstream: Arc<Upstream>,
    pub site: Arc<SiteState>,
    pub view: Arc<KubeletView>,
}

impl Proxy {
    /// Answers a request of the kubelet that authenticated as `identity`.
    pub async fn handle(&self, identity: &Identity, request: Request<Incoming>) -> Response<Body> {
        let (head, body) = request.into_parts();
        let Ok(body) = Limited::new(body, MAX_OBJECT_SIZE).collect().await.map(|body| body.to_bytes()) else {
            return response::error(StatusCode::PAYLOAD_TOO_LARGE, "the request's body is too large or incomplete");
        };

        if announces_shutdown(head.uri.path(), &body) {
            self.site.update_pods(|pods| pods.note_shutdown(Instant::now()));
        }

        let info = RequestInfo::parse(&head.method, &head.uri, &body);
        let status_write = StatusWrite::parse(&head.method, head.uri.path(), &body);
        let heartbeat = Heartbeat::parse(&head.method, head.uri.path(), &body);
        if let Some(response) = heartbeat.and_then(|heartbeat| self.skip_heartbeat(heartbeat, &head.headers, &body)) {
            REQUESTS.with_label_values(&["proxy"]).inc();
            return response;
        }

        let shortened = heartbeat.and_then(|_| lease::without_managed_fields(&body));
        let body = shortened.map_or(body, Bytes::from);

        let started = Instant::now();
        let Ok(request) = upstream_request(head, body, info.as_ref()) else {
            return response::error(StatusCode::BAD_REQUEST, "the path is not valid");
        };

        let forwarded = match (&info, &status_write) {
            (Some(info), _) if info.verb == Verb::Watch => self.forward_watch(info, identity, request).await,
            (Some(info), _) => self.forward_read(info, identity, request).await,
            (None, Some(write)) => self.forward_status_write(write, identity, request).await,
            (None, None) if is_csi_node_write(request.method(), request.uri().path()) => {
                self.forward_csi_node_write(identity, request).await
            }
            (None, None) => self.upstream.send(identity, request).await,
        };

        let (source, response) = match forwarded {
            Ok(response) => ("cloud", response),
            Err(error) => {
                let stored = match &status_write {
                    Some(write) => self.pod_without_status(write),
                    None => self.serve_from_disk(info).await,
                };
                stored.map_or_else(|| ("nobody", response::unavailable(&error)), |response| ("disk", response))
            }
        };

        debug!(source, status = response.status().as_u16(), "answered");
        REQUESTS.with_label_values(&[source]).inc();
        if let Some(heartbeat) = heartbeat {
            let has_succeeded = response.status().is_success();
            HEARTBEATS.inc_by(u64::from(has_succeeded && heartbeat != Heartbeat::Status));
            self.view.heartbeats.lock().note_forwarded(heartbeat, has_succeeded, started);
        }
        response
    }

    /// Answers a heartbeat, unless it must be forwarded.
    fn skip_heartbeat(&self, heartbeat: Heartbeat, headers: &HeaderMap, body: &Bytes) -> Option<Response<Body>> {
        let mut heartbeats = self.view.heartbeats.lock();
        if !self.upstream.is_online() {
            heartbeats.note_failure();
        }

        let content_type = if heartbeat == Heartbeat::Renewal { headers.get(CONTENT_TYPE)?.clone() } else { JSON };
        let mut response = Response::new(response::full_body(heartbeats.skip(heartbeat, body, Instant::now())?));
        response.headers_mut().insert(CONTENT_TYPE, content_type);
        Some(response)
    }

    /// Forwards a get, a list or a TokenRequest, and caches the response. An error means that the store should answer.
    async fn forward_read(
        &self,
        info: &RequestInfo,
        identity: &Identity,
        request: Request<Full<Bytes>>,
    ) -> anyhow::Result<Response<Body>> {
        let response = self.upstream.send_promptly(identity, request).await?;

        // A 5xx can come from a load balancer with no backend, which is an outage. But if the kubelet named a version
        // of kube-apiserver's, the error may be about that version, and the kubelet must see it.
        let may_be_outage = response.status().is_server_error() && info.version != RequestedVersion::FromApiServer;
        if may_be_outage && self.store.contains(&info.key) {
            bail!("kube-apiserver answered {}", response.status());
        }

        let (head, body) = self.upstream.read_objects(response, MAX_LIST_SIZE).await?.into_parts();
        if let Err(error) = self.cache_response(info, head.status, &body) {
            debug!(%error, "cannot cache a response");
        }

        let body = if head.status.is_success() { self.view.pass_body(info, body)? } else { body };
        Ok(Response::from_parts(head, response::full_body(body)))
    }

    fn cache_response(&self, info: &RequestInfo, status: StatusCode, body: &[u8]) -> serde_json::Result<()> {
        match info.verb {
            Verb::List if status.is_success() => {
                let list: RawList = serde_json::from_slice(body)?;
                self.store.replace(&info.key, list.items.objects(), Origin::List);
            }
            Verb::Get | Verb::CreateToken if status.is_success() => {
                let object = serde_json::from_slice(body)?;
                self.store.replace(&info.key, [object], Origin::SingleObject);
            }
            Verb::Get if status == StatusCode::NOT_FOUND => {
                // Only kube-apiserver's own 404 names the resource. Any other says nothing about the object.
                let failure: Value = serde_json::from_slice(body)?;
                if failure["details"]["kind"] == info.resource.plural {
                    self.store.replace(&info.key, [], Origin::SingleObject);
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// Returns `None` if the store may not answer this request, or does not have its objects.
    async fn serve_from_disk(&self, info: Option<RequestInfo>) -> Option<Response<Body>> {
        let info = info.filter(RequestInfo::may_be_served_from_disk)?;

        let store = self.store.clone();
        let key = info.key.clone();
        let cached = disk::run_blocking(move || Ok(store.read(&key))).await.ok()??;
        let (status, body) = response::from_cache(&info, &cached.objects)?;

        let body = if status.is_success() { self.view.pass_body(&info, body).ok()? } else { body };
        Some(response::json(status, response::full_body(body)))
    }
}

/// Rewrites the kubelet's request for kube-apiserver. The result's URI has only a path and a query.
fn upstream_request(
    mut head: Parts,
    body: Bytes,
    info: Option<&RequestInfo>,
) -> Result<Request<Full<Bytes>>, InvalidUri> {
    let target = match info {
        Some(info) => &info.upstream_target,
        None => head.uri.path_and_query().map_or("/", |target| target.as_str()),
    };
    head.uri = target.parse()?;
    head.headers.remove(HOST);
    // The body may have been shortened.
    head.headers.remove(CONTENT_LENGTH);

    if let Some(info) = info {
        // A kubelet prefers protobuf but also reads JSON, which can be cached without knowing its fields.
        head.headers.insert(ACCEPT, JSON);
        head.headers.remove(ACCEPT_ENCODING);
        if info.verb != Verb::Watch {
            head.headers.insert(ACCEPT_ENCODING, GZIP);
        }
    }
    Ok(Request::from_parts(head, Full::new(body)))
}
