//! Answers one of the kubelet's requests: from the cloud, keeping a copy, or else from disk.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use bytes::{Bytes, BytesMut};
use futures::{StreamExt, stream};
use http::header::{ACCEPT, ACCEPT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE, HOST, HeaderValue};
use http::{Method, Request, Response, StatusCode};
use http_body_util::{BodyExt, Full, Limited, StreamBody};
use hyper::body::{Frame, Incoming};
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use tokio::time::timeout;
use tracing::debug;

use super::ask::{Ask, FROM_DISK, Verb, View};
use super::metrics::{HEARTBEATS, REQUESTS};
use super::store::Store;
use super::upstream::{Body, Identity, Upstream};
use crate::cluster::Refusal;
use crate::disk;

/// More than kube-apiserver takes, or keeps of one object.
const MAX_OBJECT: usize = 8 << 20;
/// A kubelet with a list this large has other troubles.
const MAX_LIST: usize = 256 << 20;
/// For a kube-apiserver that takes connections and answers nothing.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(20);
/// How long a watch that follows a list from disk is held open.
const HOLD: Duration = Duration::from_secs(300);
const JSON: HeaderValue = HeaderValue::from_static("application/json");
const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases";

pub struct Proxy {
    pub store: Arc<Store>,
    pub upstream: Arc<Upstream>,
}

fn whole(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into()).map_err(|never| match never {}).boxed_unsync()
}

fn answer(code: u16, body: Body) -> Response<Body> {
    let mut response = Response::new(body);
    *response.status_mut() = StatusCode::from_u16(code).unwrap_or(StatusCode::BAD_GATEWAY);
    response.headers_mut().insert(CONTENT_TYPE, JSON);
    response
}

fn refuse(code: u16, message: impl Into<String>) -> Response<Body> {
    answer(code, whole(Refusal::new(code, message).status().to_string()))
}

fn streamed(chunks: impl futures::Stream<Item = Bytes> + Send + 'static) -> Body {
    StreamBody::new(chunks.map(|chunk| Ok(Frame::data(chunk)))).boxed_unsync()
}

/// The event that makes a kubelet list again.
fn expired() -> Bytes {
    format!("{}\n", json!({"type": "ERROR", "object": Refusal::new(410, "the cache needs a new list").status()})).into()
}

impl Proxy {
    pub async fn serve(&self, identity: &Identity, request: Request<Incoming>) -> Response<Body> {
        let (mut head, body) = request.into_parts();
        let Ok(body) = Limited::new(body, MAX_OBJECT).collect().await.map(|body| body.to_bytes()) else {
            return refuse(413, "the request's body is too large, or was cut short");
        };
        let ask = Ask::of(&head.method, &head.uri, &body);
        let is_heartbeat = head.method != Method::GET && head.uri.path().starts_with(LEASES);
        let target =
            ask.as_ref().map_or(head.uri.path_and_query().map_or("/", |target| target.as_str()), |ask| &ask.target);
        let Ok(uri) = target.parse() else { return refuse(400, "the path is not valid") };
        head.uri = uri;
        head.headers.remove(HOST);
        if ask.is_some() {
            // A kubelet reads JSON too, and it can be kept without knowing its fields.
            head.headers.insert(ACCEPT, JSON);
            head.headers.remove(ACCEPT_ENCODING);
        }
        let (path, request) = (head.uri.path().to_owned(), Request::from_parts(head, Full::new(body)));
        let sending = self.upstream.send(identity, request);
        let answered = match &ask {
            None => sending.await,
            Some(ask) if ask.verb == Verb::Watch => self.watch(ask, sending).await,
            Some(ask) => self.read(ask, sending).await,
        };
        let (source, response) = match answered {
            Ok(response) => ("cloud", response),
            Err(error) => match self.recall(ask).await {
                Some(response) => ("disk", response),
                // Never a 404 or an empty list: the kubelet would act on those.
                None => ("nobody", refuse(503, format!("the node is offline, and its cache has no answer: {error:#}"))),
            },
        };
        debug!(path, source, status = response.status().as_u16(), "answered");
        REQUESTS.with_label_values(&[source]).inc();
        HEARTBEATS.inc_by((is_heartbeat && response.status().is_success()).into());
        response
    }

    async fn read(
        &self,
        ask: &Ask,
        sending: impl Future<Output = anyhow::Result<Response<Body>>>,
    ) -> anyhow::Result<Response<Body>> {
        let (mut head, body) =
            timeout(ANSWER_TIMEOUT, sending).await.context("kube-apiserver does not answer")??.into_parts();
        // Such as a load balancer's, with nothing behind it. The kubelet must see a complaint about its own version.
        if head.status.is_server_error() && matches!(&*ask.version, "" | "0" | FROM_DISK) && self.store.knows(&ask.view)
        {
            bail!("kube-apiserver answered {}", head.status);
        }
        let body = tokio::select! {
            body = Limited::new(body, MAX_LIST).collect() => body.map_err(|error| anyhow!(error))?.to_bytes(),
            cause = self.upstream.until_offline() => bail!(cause),
        };
        if let Err(error) = self.remember(ask, head.status, &body) {
            debug!(%error, "an answer is not kept");
        }
        head.headers.remove(CONTENT_LENGTH);
        Ok(Response::from_parts(head, whole(body)))
    }

    fn remember(&self, ask: &Ask, status: StatusCode, body: &[u8]) -> serde_json::Result<()> {
        #[derive(Deserialize)]
        struct List<'a> {
            #[serde(borrow)]
            items: Vec<&'a RawValue>,
        }
        match ask.verb {
            Verb::List if status.is_success() => {
                let items = serde_json::from_slice::<List>(body)?.items;
                self.store.replace(
                    &ask.view,
                    items.iter().filter_map(|item| serde_json::from_str(item.get()).ok()),
                    true,
                );
            }
            Verb::Get | Verb::Token if status.is_success() => {
                self.store.replace(&ask.view, [serde_json::from_slice(body)?].into_iter(), false)
            }
            // Only kube-apiserver's own 404 names the resource.
            Verb::Get
                if status == 404
                    && serde_json::from_slice::<Value>(body)?["details"]["kind"] == ask.resource.plural =>
            {
                self.store.replace(&ask.view, std::iter::empty(), false);
            }
            _ => {}
        }
        Ok(())
    }

    async fn recall(&self, ask: Option<Ask>) -> Option<Response<Body>> {
        let Ask { verb, resource, view, .. } = ask.filter(|ask| ask.verb != Verb::Watch && ask.may_come_from_disk())?;
        let store = self.store.clone();
        let (objects, _) = disk::off_thread(move || Ok(store.read(&view))).await.ok()??;
        let (api_version, kind) = (resource.api_version, resource.kind);
        if verb == Verb::List {
            let start = format!(
                r#"{{"apiVersion":"{api_version}","kind":"{kind}List","metadata":{{"resourceVersion":"{FROM_DISK}"}},"items":["#
            );
            return Some(answer(200, whole([start.as_bytes(), &objects.join(&b','), b"]}"].concat())));
        }
        let Some(json) = objects.first() else {
            return Some(refuse(404, format!("the {kind} did not exist when the node was last online")));
        };
        let mut object: serde_json::Map<_, _> = serde_json::from_slice(json).ok()?;
        object.extend([("apiVersion".into(), api_version.into()), ("kind".into(), kind.into())]);
        Some(answer(if verb == Verb::Token { 201 } else { 200 }, whole(Value::from(object).to_string())))
    }

    async fn watch(
        &self,
        ask: &Ask,
        sending: impl Future<Output = anyhow::Result<Response<Body>>>,
    ) -> anyhow::Result<Response<Body>> {
        if ask.wants_initial_events {
            return Ok(refuse(422, "the cache needs a list before a watch"));
        }
        let upstream = self.upstream.clone();
        // Without a version a watch starts with every object, and no list follows a refusal.
        let is_continued = !matches!(&*ask.version, "" | "0");
        let following = self.store.follow(&ask.view);
        if ask.version == FROM_DISK || (is_continued && following.is_none()) {
            let back = async move { timeout(HOLD, upstream.until_online()).await.ok().map(|()| expired()) };
            return Ok(answer(200, streamed(stream::once(back).filter_map(std::future::ready))));
        }
        let (head, body) = sending.await?.into_parts();
        if !head.status.is_success() {
            return Ok(Response::from_parts(head, body));
        }
        let tap = Tap {
            store: self.store.clone(),
            view: ask.view.clone(),
            body,
            partial: BytesMut::new(),
            _following: following,
        };
        let events = stream::unfold(tap, async |mut tap| Some((tap.next_lines().await?, tap)));
        Ok(Response::from_parts(head, streamed(events.take_until(async move { upstream.until_offline().await }))))
    }
}

/// Passes a watch on in whole events, each of which the store has seen first.
struct Tap {
    store: Arc<Store>,
    view: View,
    body: Body,
    partial: BytesMut,
    _following: Option<Arc<()>>,
}

impl Tap {
    async fn next_lines(&mut self) -> Option<Bytes> {
        let lines = loop {
            let data = self.body.frame().await?.ok()?.into_data().ok()?;
            self.partial.extend_from_slice(&data);
            if data.contains(&b'\n') || self.partial.len() > MAX_OBJECT {
                break self.take_whole_lines()?;
            }
        };
        for mut event in lines
            .split(|byte| *byte == b'\n')
            .filter_map(|line| serde_json::from_slice::<serde_json::Map<_, _>>(line).ok())
        {
            let object = event.remove("object").unwrap_or_default();
            match event.get("type").and_then(Value::as_str) {
                Some("ADDED" | "MODIFIED") => self.store.put(&self.view, object),
                Some("DELETED") => self.store.remove(&self.view, &object),
                _ => {}
            }
        }
        Some(lines)
    }

    /// The buffer goes with them, so that a quiet watch holds no memory.
    fn take_whole_lines(&mut self) -> Option<Bytes> {
        let rest = self.partial.split_off(self.partial.iter().rposition(|byte| *byte == b'\n')? + 1);
        Some(std::mem::replace(&mut self.partial, rest[..].into()).freeze())
    }
}
