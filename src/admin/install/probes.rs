//! Finds out whether kube-apiserver really calls the admission webhooks.
//!
//! Each probe is a dry-run write whose result differs if the webhook was called. The probes use Holdfast's own namespace,
//! where the webhooks fail open.

use k8s_openapi::ByteString;
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::Service;
use kube::api::PostParams;
use kube::{Api, Client};
use serde_json::{Value, json};

use super::objects::Object;
use crate::k8s::status_code;
use crate::keys::{self, object};

/// Whether every webhook of this configuration, as it is in the cluster, has the CA bundle `pem`.
pub fn has_ca_bundle(configuration: &Object, pem: &str) -> bool {
    let expected = json!(ByteString(pem.into()));
    configuration.webhooks().all(|webhook| webhook["clientConfig"]["caBundle"] == expected)
}

/// The resources whose webhook kube-apiserver does not call.
pub async fn unreached_webhooks(client: &Client) -> kube::Result<Vec<&'static str>> {
    let probes = [
        ("DaemonSets", daemon_set_webhook_is_called(client).await?),
        ("Services", service_webhook_is_called(client).await?),
    ];
    Ok(probes.into_iter().filter(|(_, is_called)| !is_called).map(|(resource, _)| resource).collect())
}

fn dry_run() -> PostParams {
    PostParams { dry_run: true, ..Default::default() }
}

/// Creates a DaemonSet with an invalid upgrade strategy, which only Holdfast's webhook would object to.
async fn daemon_set_webhook_is_called(client: &Client) -> kube::Result<bool> {
    let daemon_sets = Api::<DaemonSet>::namespaced(client.clone(), keys::NAMESPACE);

    let invalid = probe_daemon_set(json!({keys::daemon_set::UPGRADE_STRATEGY: "doctor"}))?;
    let Err(error) = daemon_sets.create(&dry_run(), &invalid).await else { return Ok(false) };

    // These are the codes with which admission denies a request.
    if !matches!(status_code(&error), Some(400 | 403 | 422)) {
        return Err(error);
    }

    // RBAC or another admission controller could also have denied it, but would deny it without the annotation too.
    daemon_sets.create(&dry_run(), &probe_daemon_set(json!({}))?).await?;
    Ok(true)
}

fn probe_daemon_set(annotations: Value) -> kube::Result<DaemonSet> {
    let labels = json!({"app": "holdfast-doctor"});
    let template = json!({"metadata": {"labels": labels}, "spec": {"containers": [{"name": "none", "image": "none"}]}});

    serde_json::from_value(json!({
        "metadata": {"name": "holdfast-doctor", "annotations": annotations},
        "spec": {"selector": {"matchLabels": labels}, "template": template},
    }))
    .map_err(kube::Error::SerdeError)
}

/// Renames the port of the tunnel's Service and clears its `nodePort`. Kubernetes alone would allocate a new number,
/// while the webhook keeps the old one.
async fn service_webhook_is_called(client: &Client) -> kube::Result<bool> {
    let services = Api::<Service>::namespaced(client.clone(), keys::NAMESPACE);
    let mut service = json!(services.get_opt(object::TUNNEL_SERVICE).await?);

    // If Holdfast has no NodePort of its own, there is nothing to probe with.
    let Some(node_port) = service.pointer_mut("/spec/ports/0/nodePort").map(Value::take) else { return Ok(true) };
    service["spec"]["ports"][0]["name"] = "doctor".into();

    let service = serde_json::from_value(service).map_err(kube::Error::SerdeError)?;
    let updated = services.replace(object::TUNNEL_SERVICE, &dry_run(), &service).await?;
    Ok(json!(updated)["spec"]["ports"][0]["nodePort"] == node_port)
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use kube::client::Body;

    use super::*;

    /// Probes an API server that answers with one code if the DaemonSet has annotations, and with another if not.
    async fn probe(code_if_annotated: u16, code_if_plain: u16) -> Option<bool> {
        let respond = move |request: http::Request<Body>| async move {
            let sent: Value = serde_json::from_slice(&request.into_body().collect_bytes().await.unwrap()).unwrap();
            let is_annotated = sent["metadata"]["annotations"] != json!({});
            let code = if is_annotated { code_if_annotated } else { code_if_plain };

            let body = if code == 201 { sent } else { json!({"status": "Failure", "code": code, "message": "no"}) };
            let response = http::Response::builder().status(code).body(Body::from(body.to_string().into_bytes()));
            Ok::<_, Infallible>(response.unwrap())
        };
        daemon_set_webhook_is_called(&Client::new(tower::service_fn(respond), "default")).await.ok()
    }

    #[tokio::test]
    async fn webhook_counts_as_called_only_if_the_annotation_causes_the_denial() {
        assert_eq!(probe(400, 201).await, Some(true));
        assert_eq!(probe(201, 201).await, Some(false));
        assert_eq!(probe(403, 403).await, None, "every DaemonSet is denied");
        assert_eq!(probe(500, 201).await, None, "the API server failed");
    }
}
