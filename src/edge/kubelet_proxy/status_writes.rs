//! Learns each pod's address and readiness from the kubelet's status writes, even while those cannot succeed.
//!
//! A kubelet gets a pod, and then patches its status with the difference to what it got. Offline, the proxy answers the
//! get with an empty status, so that the patch has the whole status. It then fails the patch. The kubelet tries again
//! every 10 s, and at once when the status changes.

use anyhow::{bail, ensure};
use bytes::Bytes;
use http::header::{ACCEPT, ACCEPT_ENCODING};
use http::{Method, Request, Response, StatusCode};
use http_body_util::Full;
use memchr::memmem;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::handler::{MAX_OBJECT_SIZE, Proxy};
use super::request_info::ApiPath;
use super::response::{self, Body, JSON};
use super::site::local_pods::{ReadFrom, Verdict};
use super::upstream::{Identity, sanitized};
use crate::edge::pod_state::PodState;

/// One of the two requests of a status write.
pub enum StatusWrite {
    Get { namespace: String, name: String },
    Patch(Value),
}

impl StatusWrite {
    pub fn parse(method: &Method, path: &str, body: &[u8]) -> Option<Self> {
        let path = ApiPath::parse(path).filter(|path| path.api_version == "v1")?;
        match (method.as_str(), &path.rest[..]) {
            ("GET", ["pods", name]) => Some(Self::Get { namespace: path.namespace.into(), name: (*name).into() }),
            ("PATCH", ["pods", _, "status"]) => serde_json::from_slice(body).ok().map(Self::Patch),
            _ => None,
        }
    }
}

/// Whether this is the write of its Node's status with which a kubelet begins a graceful shutdown.
pub fn announces_shutdown(path: &str, body: &[u8]) -> bool {
    let is_node_status = ApiPath::parse(path).is_some_and(|path| matches!(path.rest[..], ["nodes", _, "status"]));
    is_node_status && memmem::find(body, b"node is shutting down").is_some()
}

impl Proxy {
    pub(super) async fn forward_status_write(
        &self,
        write: &StatusWrite,
        identity: &Identity,
        request: Request<Full<Bytes>>,
    ) -> anyhow::Result<Response<Body>> {
        let StatusWrite::Patch(patch) = write else { return self.forward_pod_get(identity, request).await };

        let uid = patch["metadata"]["uid"].as_str().unwrap_or_default().into();
        match self.site.update_pods(|pods| pods.note_patch(&uid, &patch["status"], Instant::now())) {
            Verdict::Forward => {
                self.view.heartbeats.lock().note_pod_status_write(Instant::now());
                self.upstream.send(identity, request).await
            }
            Verdict::Refuse => bail!("the pod was not read from kube-apiserver"),
            Verdict::HoldBack(reason) => Ok(response::held_back(reason)),
        }
    }

    async fn forward_pod_get(
        &self,
        identity: &Identity,
        mut request: Request<Full<Bytes>>,
    ) -> anyhow::Result<Response<Body>> {
        request.headers_mut().insert(ACCEPT, JSON);
        request.headers_mut().remove(ACCEPT_ENCODING);
        let (head, body) = sanitized(self.upstream.send_promptly(identity, request).await?).into_parts();
        ensure!(!head.status.is_server_error(), "kube-apiserver answered {}", head.status);
        let body = self.upstream.read_body(body, MAX_OBJECT_SIZE).await?;

        if head.status.is_success() {
            let pod: Value = serde_json::from_slice(&body)?;
            let uid = pod["metadata"]["uid"].as_str().unwrap_or_default().into();
            self.site.update_pods(|pods| pods.note_read(uid, PodState::of(&pod["status"]), ReadFrom::ApiServer));
        }
        Ok(Response::from_parts(head, response::full_body(body)))
    }

    /// Answers the get of a status write while kube-apiserver cannot.
    pub(super) fn pod_without_status(&self, write: &StatusWrite) -> Option<Response<Body>> {
        let StatusWrite::Get { namespace, name } = write else { return None };
        let uid = self.site.pods().iter().find(|pod| pod.namespace == *namespace && pod.name == *name)?.uid.clone();
        self.site.update_pods(|pods| pods.note_read(uid.clone(), PodState::default(), ReadFrom::Proxy));

        let metadata = json!({"namespace": namespace, "name": name, "uid": uid});
        let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata});
        Some(response::json(StatusCode::OK, response::full_body(pod.to_string())))
    }
}
