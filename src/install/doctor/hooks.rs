//! Whether kube-apiserver gets through to the servers.

use k8s_openapi::ByteString;
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::Service;
use k8s_openapi::kube_aggregator::pkg::apis::apiregistration::v1::APIService;
use kube::Api;
use kube::api::PostParams;
use serde_json::json;

use super::{Facts, Problems, REINSTALL, failed};
use crate::cluster::PodFacts;
use crate::install::render;
use crate::keys::{self, entry, object};

const WAY: &str = "let kube-apiserver reach the servers' port 8443, through the Service holdfast";

pub async fn api(facts: &Facts) -> Problems {
    let Some(service) = Api::<APIService>::all(facts.client.clone()).get_opt(object::API_SERVICE).await? else {
        return Ok(vec![failed(format!("the APIService {} is missing", object::API_SERVICE), REINSTALL)]);
    };
    let mut conditions = service.status.into_iter().flat_map(|status| status.conditions).flatten();
    let down = conditions.find(|condition| condition.type_ == "Available" && condition.status != "True");
    let Some(cause) = down.and_then(|condition| condition.message).or(facts.sessions.clone().err()) else {
        return Ok(Vec::new());
    };
    let cure = match facts.pods_of("server").find_map(PodFacts::stall_of) {
        Some(stall) => format!("get the servers running: {stall}"),
        None if facts.servers.is_some() && !facts.pods_of("server").any(|pod| PodFacts::from(pod).ready) => {
            format!(
                "get the servers running; see kubectl -n {} describe deployment {}",
                keys::NAMESPACE,
                object::SERVER
            )
        }
        None => WAY.into(),
    };
    Ok(vec![failed(format!("the aggregated API does not answer: {cause:.300}"), cure)])
}

pub async fn webhooks(facts: &Facts) -> Problems {
    let (bundle, mut problems) =
        (facts.connection.get(entry::CA).map(|pem| ByteString(pem.clone().into())), Vec::new());
    for wanted in render::everything()?.iter().filter(|object| object.kind().ends_with("WebhookConfiguration")) {
        let Some(found) = wanted.api(&facts.client).get_opt(wanted.name()).await? else {
            problems.push(failed(format!("the {} is missing", wanted.title()), REINSTALL));
            continue;
        };
        let mut webhooks = found.data["webhooks"].as_array().into_iter().flatten();
        if webhooks.any(|webhook| bundle.is_none() || webhook["clientConfig"]["caBundle"] != json!(bundle)) {
            let cure =
                "the leading server writes it: see that one runs, and that no GitOps tool or CA injector overwrites it";
            problems.push(failed(format!("the {} has a wrong caBundle", wanted.title()), cure));
        }
    }
    if problems.is_empty() {
        for (what, answers) in [("DaemonSets", validates(facts).await?), ("Services", mutates(facts).await?)] {
            problems.extend((!answers).then(|| failed(format!("the webhook for {what} is not reached"), WAY)));
        }
    }
    Ok(problems)
}

fn dry_run() -> PostParams {
    PostParams { dry_run: true, ..Default::default() }
}

/// In Holdfast's own namespace the webhooks fail open, so only one that is reached refuses this.
async fn validates(facts: &Facts) -> anyhow::Result<bool> {
    let labels = json!({"app": "holdfast-doctor"});
    let template = json!({"metadata": {"labels": labels}, "spec": {"containers": [{"name": "none", "image": "none"}]}});
    let wrong = json!({
        "metadata": {"name": "holdfast-doctor", "annotations": {keys::daemon_set::UPGRADE_STRATEGY: "doctor"}},
        "spec": {"selector": {"matchLabels": labels}, "template": template},
    });
    let api = Api::<DaemonSet>::namespaced(facts.client.clone(), keys::NAMESPACE);
    match api.create(&dry_run(), &serde_json::from_value(wrong)?).await {
        Err(kube::Error::Api(status)) if status.message.contains(keys::daemon_set::UPGRADE_STRATEGY) => Ok(true),
        created => Ok(created.map(|_| false)?),
    }
}

/// Kubernetes alone would give a renamed port another number. Without a NodePort of Holdfast's there is nothing to try.
async fn mutates(facts: &Facts) -> anyhow::Result<bool> {
    let api = Api::<Service>::namespaced(facts.client.clone(), keys::NAMESPACE);
    let mut service = json!(api.get_opt(object::TUNNEL_SERVICE).await?);
    let Some(number) = service.pointer_mut("/spec/ports/0/nodePort").map(serde_json::Value::take) else {
        return Ok(true);
    };
    service["spec"]["ports"][0]["name"] = "doctor".into();
    let updated = api.replace(object::TUNNEL_SERVICE, &dry_run(), &serde_json::from_value(service)?).await?;
    Ok(json!(updated)["spec"]["ports"][0]["nodePort"] == number)
}
