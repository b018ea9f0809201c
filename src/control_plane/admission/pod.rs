//! The webhook that gives a pinned DaemonSet's new pod the revision of its node.

use kube::Client;
use serde_json::Value;

use super::{PatchOperation, Request, Verdict};
use crate::control_plane::upgrade::pinning::{self, Restored};

pub(super) async fn review(request: Request<Value>, client: &Client) -> Verdict {
    let Some(pod) = &request.object else { return Verdict::default() };

    match pinning::pin_pod(client, &request.namespace, pod, request.dry_run).await {
        Ok(None) => Verdict::default(),
        Ok(Some(Restored { labels, annotations, spec })) => {
            let parts = [("/metadata/labels", labels), ("/metadata/annotations", annotations), ("/spec", spec)];
            let patch = parts.map(|(path, value)| PatchOperation::add(path.into(), value)).into();
            Verdict { patch, ..Default::default() }
        }
        Err(error) => {
            let denial = format!("the pod's revision is pinned, but {error}; Kubernetes will try again");
            Verdict { denial: Some(denial), ..Default::default() }
        }
    }
}
