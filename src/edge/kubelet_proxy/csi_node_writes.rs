//! Keeps the stored CSINode such that the node's CSI drivers can register after a boot with no link.
//!
//! A kubelet accepts a driver only if its CSINode lists the driver already, or if it can add it. It does not watch that
//! object, and does not read it again after a write. So the response to the write is what must be stored.

use bytes::Bytes;
use http::header::{ACCEPT, ACCEPT_ENCODING};
use http::{Method, Request, Response};
use http_body_util::Full;
use serde_json::Value;
use tokio::time::Instant;

use super::handler::{MAX_OBJECT_SIZE, Proxy};
use super::request_info::ApiPath;
use super::response::{self, Body, JSON};
use super::upstream::Identity;
use crate::edge::store::Origin;
use crate::edge::store::key::{CSI_NODES, CacheKey};

pub fn is_csi_node_write(method: &Method, path: &str) -> bool {
    let is_csi_node = |path: ApiPath| path.rest.first() == Some(&CSI_NODES.plural);
    matches!(*method, Method::POST | Method::PUT) && ApiPath::parse(path).is_some_and(is_csi_node)
}

impl Proxy {
    pub(super) async fn forward_csi_node_write(
        &self,
        identity: &Identity,
        mut request: Request<Full<Bytes>>,
    ) -> anyhow::Result<Response<Body>> {
        // The kubelet removes each driver whose pod it stops.
        if self.site.pods().is_shutting_down(Instant::now()) {
            return Ok(response::held_back("the node is shutting down, and needs its CSI drivers when it boots"));
        }

        request.headers_mut().insert(ACCEPT, JSON);
        request.headers_mut().remove(ACCEPT_ENCODING);
        let (head, body) = self.upstream.send(identity, request).await?.into_parts();
        let body = self.upstream.read_body(body, MAX_OBJECT_SIZE).await?;

        if head.status.is_success() {
            let csi_node: Value = serde_json::from_slice(&body)?;
            let key = CacheKey::for_object(&CSI_NODES, "", csi_node["metadata"]["name"].as_str().unwrap_or_default());
            self.store.replace(&key, [csi_node], Origin::SingleObject);
        }
        Ok(Response::from_parts(head, response::full_body(body)))
    }
}
