//! The objects to install: those in `manifests/`, fitted to the settings and to the cluster's version. Pure.

use anyhow::Context;
use serde_json::{Value, json};

use super::objects::Object;
use super::settings::Settings;
use crate::keys::{self, object};
use crate::tunnel::Address;

const MANIFESTS: [&str; 8] = [
    include_str!("../../manifests/namespace.yaml"),
    include_str!("../../manifests/rbac.yaml"),
    include_str!("../../manifests/gateway-rbac.yaml"),
    include_str!("../../manifests/user-roles.yaml"),
    include_str!("../../manifests/policies.yaml"),
    include_str!("../../manifests/server.yaml"),
    include_str!("../../manifests/agent.yaml"),
    include_str!("../../manifests/hooks.yaml"),
];
const PORT_RECORD: &str = include_str!("../../manifests/port-record/webhook.yaml");
const MACHINES: &str = include_str!("../../manifests/machines/rights.yaml");
const OWN_CA: &str = include_str!("../../certs/own-ca/server.yaml");
/// The minor versions of Kubernetes from which these are on by default.
const MATCH_CONDITIONS: u32 = 28;
const ADMISSION_POLICIES: u32 = 30;

fn parse(yaml: &str) -> anyhow::Result<Vec<Value>> {
    serde_saphyr::from_multiple(yaml).context("cannot read the embedded manifests")
}

/// Every object that any settings can bring, in the order in which to apply them.
pub fn everything() -> anyhow::Result<Vec<Object>> {
    Ok(MANIFESTS
        .into_iter()
        .chain([MACHINES])
        .map(parse)
        .collect::<Result<Vec<_>, _>>()?
        .into_iter()
        .flatten()
        .map(Object)
        .collect())
}

pub fn objects(settings: &Settings) -> anyhow::Result<Vec<Object>> {
    let mut objects = everything()?;
    objects.retain(|object| match object.kind() {
        "ValidatingAdmissionPolicy" | "ValidatingAdmissionPolicyBinding" => settings.minor >= ADMISSION_POLICIES,
        "Deployment" | "PodDisruptionBudget" => settings.external.is_none(),
        "Service" if object.name() == object::TUNNEL_SERVICE => settings.external.is_none(),
        "DaemonSet" => settings.image.is_some(),
        _ if object.name() == "holdfast-machines" => !settings.machines.is_empty(),
        _ => true,
    });
    for object in &mut objects {
        let kind = object.kind().to_owned();
        let value = &mut object.0;
        if let Some(image) = value.pointer_mut("/spec/template/spec/containers/0/image") {
            *image = json!(settings.image);
        }
        if kind == "MutatingWebhookConfiguration" && settings.port_record {
            append(&mut value["webhooks"], parse(PORT_RECORD)?[0]["webhooks"][0].take())?;
        }
        match kind.as_str() {
            "DaemonSet" if settings.allow_ports.is_some() => {
                let variable = json!({"name": "HOLDFAST_ALLOW_PORTS", "value": settings.allow_ports});
                append(&mut value["spec"]["template"]["spec"]["containers"][0]["env"], variable)?;
            }
            "ConfigMap" => value["data"] = json!(settings.entries),
            "Deployment" => fit_servers(value, settings)?,
            _ if settings.minor < MATCH_CONDITIONS => fail_open(value),
            _ => {}
        }
    }
    if let Some(address) = &settings.external {
        point_outside(&mut objects, address);
    }
    Ok(objects)
}

fn append(list: &mut Value, item: Value) -> anyhow::Result<()> {
    list.as_array_mut().context("an embedded manifest lacks a list")?.push(item);
    Ok(())
}

fn fit_servers(deployment: &mut Value, settings: &Settings) -> anyhow::Result<()> {
    if let Some(replicas) = settings.replicas {
        deployment["spec"]["replicas"] = replicas.into();
    }
    let pod = &mut deployment["spec"]["template"]["spec"];
    if settings.pinned {
        pod["nodeSelector"][keys::node::CLOUD] = "true".into();
    }
    if !settings.server_nodes.is_empty() {
        let terms =
            &mut pod["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"];
        // A term can name one node only.
        let on = |name| json!({"matchExpressions": terms[0]["matchExpressions"], "matchFields": [{"key": "metadata.name", "operator": "In", "values": [name]}]});
        *terms = settings.server_nodes.iter().map(on).collect();
    }
    let memory = settings.node_port_memory.clone().map(|span| ("HOLDFAST_NODE_PORT_MEMORY".into(), span));
    for (name, value) in memory.iter().chain(&settings.machines) {
        append(&mut pod["containers"][0]["env"], json!({"name": name, "value": value}))?;
    }
    if let Some(secret) = &settings.tls_secret {
        let (pod, addition) =
            (&mut deployment["spec"]["template"]["spec"], parse(OWN_CA)?[0]["spec"]["template"]["spec"].take());
        pod["volumes"] = addition["volumes"].clone();
        pod["volumes"][0]["secret"]["secretName"] = json!(secret);
        let (container, addition) = (&mut pod["containers"][0], &addition["containers"][0]);
        container["volumeMounts"] = addition["volumeMounts"].clone();
        append(&mut container["env"], addition["env"][0].clone())?;
    }
    Ok(())
}

/// Without `matchConditions` a webhook sees every write, so it must not be able to block one.
fn fail_open(configuration: &mut Value) {
    let Some(webhooks) = configuration.get_mut("webhooks").and_then(Value::as_array_mut) else { return };
    webhooks.retain(|webhook| webhook["failurePolicy"] == "Ignore");
    for webhook in webhooks.iter_mut().filter_map(Value::as_object_mut) {
        webhook.remove("matchConditions");
        webhook.remove("namespaceSelector");
    }
}

fn point_outside(objects: &mut Vec<Object>, address: &Address) {
    // kube-apiserver with --enable-aggregator-routing follows only Endpoints, which hold neither names nor loopback.
    let routable = address.host.parse::<std::net::IpAddr>().is_ok_and(|ip| !ip.is_loopback());
    let ports = json!([{"name": "https", "port": address.port, "protocol": "TCP"}]);
    for object in objects.iter_mut() {
        match object.kind() {
            "Service" if routable => object.0["spec"] = json!({"ports": ports}),
            "Service" => {
                object.0["spec"] = json!({"type": "ExternalName", "externalName": address.host, "ports": ports})
            }
            "APIService" => object.0["spec"]["service"]["port"] = address.port.into(),
            _ => {
                for webhook in object.0.get_mut("webhooks").and_then(Value::as_array_mut).into_iter().flatten() {
                    webhook["clientConfig"]["service"]["port"] = address.port.into();
                }
            }
        }
    }
    if routable {
        objects.push(Object(json!({
            "apiVersion": "v1",
            "kind": "Endpoints",
            "metadata": {"name": object::SERVICE, "namespace": keys::NAMESPACE},
            "subsets": [{"addresses": [{"ip": address.host}], "ports": ports}],
        })));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::install::Choices;

    fn rendered(minor: u32, choices: Choices) -> String {
        let objects = objects(&Settings::choose(Default::default(), None, minor, &choices).unwrap()).unwrap();
        json!(objects.into_iter().map(|object| object.0).collect::<Vec<_>>()).to_string()
    }

    #[test]
    fn embedded_files_are_the_kustomization() {
        let listed = parse(include_str!("../../manifests/kustomization.yaml")).unwrap().remove(0);
        let read = |file: &Value| std::fs::read_to_string(format!("manifests/{}", file.as_str().unwrap())).unwrap();
        assert_eq!(listed["resources"].as_array().unwrap().iter().map(read).collect::<Vec<_>>(), MANIFESTS);
    }

    #[test]
    fn webhook_that_fails_closed_watches_every_key() {
        let hooks =
            everything().unwrap().into_iter().find(|object| object.kind() == "ValidatingWebhookConfiguration").unwrap();
        let condition = hooks.0["webhooks"][0]["matchConditions"].to_string();
        assert!(keys::daemon_set::ALL.iter().all(|key| condition.contains(&format!("'{key}'"))), "{condition}");
    }

    #[test]
    fn old_cluster_gets_nothing_that_could_block_it() {
        let choices = Choices { image: Some("example/holdfast:1".into()), ..Default::default() };
        let (old, new) = (rendered(21, choices.clone()), rendered(34, choices));
        for risky in ["\"Fail\"", "matchConditions", "ValidatingAdmissionPolicy"] {
            assert!(new.contains(risky) && !old.contains(risky), "{risky}");
        }
        assert_eq!(
            old.matches("\"image\":\"example/holdfast:1\"").count(),
            3,
            "the settings, the servers and the agents"
        );
    }

    #[test]
    fn external_server_needs_no_image_and_runs_no_pods() {
        let text = rendered(34, Choices { external: Some("dev.example:9443".into()), ..Default::default() });
        assert!(
            text.contains("\"externalName\":\"dev.example\"")
                && !text.contains("containers\":[")
                && !text.contains("8443")
        );
    }
}
