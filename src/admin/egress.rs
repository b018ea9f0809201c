//! Writes the configuration with which a kubeadm cluster uses the gateway as kube-apiserver's egress proxy.
//!
//! It has two parts, and neither is lost in a `kubeadm upgrade`. kubeadm writes kube-apiserver's manifest anew from its
//! ClusterConfiguration, so the flags and volumes go there. The files that those refer to, and the gateway's static pod,
//! come from a script that runs once on each control-plane host.

use std::time::Duration;

use anyhow::{Context, bail};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::config::Kubeconfig;
use kube::{Api, Client};
use serde_json::{Value, json};

use super::install::settings::Settings;
use super::install::{Choices, manifests};
use crate::gateway;
use crate::k8s::to_yaml;

const DIRECTORY: &str = "/etc/kubernetes/holdfast-gateway";
const EGRESS_FILE: &str = "/etc/kubernetes/holdfast-egress.yaml";
const SOCKET_DIRECTORY: &str = "/run/holdfast";
const EGRESS_FLAG: &str = "egress-selector-config-file";
/// How long the script can be used. The gateway replaces this token as soon as it starts.
const FIRST_TOKEN_LIFETIME: Duration = Duration::from_hours(24);

/// The cluster's ClusterConfiguration as YAML, with the additions for kube-apiserver.
pub async fn cluster_configuration(client: &Client) -> anyhow::Result<String> {
    let stored = kubeadm_entry(client, "kube-system", "kubeadm-config", "ClusterConfiguration").await?;
    let mut configuration: Value = serde_saphyr::from_str(&stored).context("cannot read the ClusterConfiguration")?;
    add_egress(&mut configuration)?;
    to_yaml(&configuration)
}

fn add_egress(configuration: &mut Value) -> anyhow::Result<()> {
    // Earlier versions of the format have a map of flags, and not a list.
    let has_list_of_flags =
        !matches!(configuration["apiVersion"].as_str(), Some("kubeadm.k8s.io/v1beta2" | "kubeadm.k8s.io/v1beta3"));
    let api_server = &mut configuration["apiServer"];

    for (name, value) in [(EGRESS_FLAG, EGRESS_FILE), ("kubelet-preferred-address-types", "Hostname")] {
        let flags = &mut api_server["extraArgs"];
        let earlier = if has_list_of_flags {
            replace_named(flags, json!({"name": name, "value": value}))["value"].take()
        } else {
            std::mem::replace(&mut flags[name], value.into())
        };
        if name == EGRESS_FLAG && !earlier.is_null() && earlier != value {
            bail!("kube-apiserver already has the egress configuration {earlier}; see docs/egress.md on Konnectivity");
        }
    }

    for (name, path, path_type, is_read_only) in [
        ("holdfast-egress", EGRESS_FILE, "File", true),
        ("holdfast-socket", SOCKET_DIRECTORY, "DirectoryOrCreate", false),
    ] {
        let volume =
            json!({"name": name, "hostPath": path, "mountPath": path, "pathType": path_type, "readOnly": is_read_only});
        replace_named(&mut api_server["extraVolumes"], volume);
    }
    Ok(())
}

/// Puts `element` into `list`, which may be missing, in place of the one of the same name. Returns that one, or null.
fn replace_named(list: &mut Value, element: Value) -> Value {
    let elements = list.as_array().cloned().unwrap_or_default();
    let (replaced, mut kept): (Vec<_>, Vec<_>) =
        elements.into_iter().partition(|other| other["name"] == element["name"]);
    kept.push(element);
    *list = kept.into();
    replaced.into_iter().next().unwrap_or_default()
}

/// A shell script that writes the gateway's files on a control-plane host. It contains a token.
pub async fn host_script(client: &Client) -> anyhow::Result<String> {
    let cluster_info =
        Kubeconfig::from_yaml(&kubeadm_entry(client, "kube-public", "cluster-info", "kubeconfig").await?)?;
    let cluster = cluster_info.clusters.into_iter().find_map(|named| named.cluster);
    let server = cluster.and_then(|cluster| cluster.server).context("cluster-info names no server")?;
    let image = Settings::resolve(Some(client), &Choices::default()).await?.image.context("no image is installed")?;
    let token = gateway::request_token(client, &[], FIRST_TOKEN_LIFETIME).await?;

    let kubeconfig = json!({
        "current-context": "gateway",
        "contexts": [{"name": "gateway", "context": {"cluster": "cluster", "user": "gateway"}}],
        "clusters": [{"name": "cluster", "cluster": {"server": server, "certificate-authority": "/etc/kubernetes/pki/ca.crt"}}],
        "users": [{"name": "gateway", "user": {"tokenFile": format!("{DIRECTORY}/token")}}],
    });
    let files = [
        (format!("{DIRECTORY}/kubeconfig"), to_yaml(&kubeconfig)?),
        (EGRESS_FILE.into(), to_yaml(&manifests::parse::<Value>("gateway/egress-selector.yaml")?)?),
        ("/etc/kubernetes/manifests/holdfast-gateway.yaml".into(), to_yaml(&static_pod(&image)?)?),
    ];

    let mut script = format!(
        "#!/bin/sh\n# Sets up Holdfast's gateway as an egress proxy. Run it as root on each control-plane host, within a day.\n\
         set -e\numask 077\nmkdir -p {DIRECTORY} /etc/kubernetes/manifests\n"
    );
    // The Kubernetes client would take a line end for a part of the token.
    script += &format!("\ntr -d '\\n' >{DIRECTORY}/token <<'@END'\n{token}\n@END\n");
    for (path, content) in files {
        // The shell expands nothing between these quotes. The end marker is not YAML, so no file has it as a line.
        script += &format!("\ncat >{path} <<'@END'\n{content}@END\n");
    }
    Ok(script)
}

/// The shipped static pod, with a directory for its token in place of a kubeconfig with a certificate.
fn static_pod(image: &str) -> anyhow::Result<Value> {
    let mut pod: Value = manifests::parse("gateway/pod.yaml")?;
    let ca = "/etc/kubernetes/pki/ca.crt";

    let volumes = &mut pod["spec"]["volumes"];
    replace_named(volumes, json!({"name": "kubeconfig", "hostPath": {"path": DIRECTORY, "type": "Directory"}}));
    replace_named(volumes, json!({"name": "ca", "hostPath": {"path": ca, "type": "File"}}));

    let container = &mut pod["spec"]["containers"][0];
    container["image"] = image.into();
    replace_named(&mut container["volumeMounts"], json!({"name": "kubeconfig", "mountPath": DIRECTORY}));
    replace_named(&mut container["volumeMounts"], json!({"name": "ca", "mountPath": ca, "readOnly": true}));

    let arguments = container["args"].as_array_mut().context("the static pod has no arguments")?;
    arguments.retain(|argument| !argument.as_str().is_some_and(|text| text.starts_with("--kubeconfig")));
    arguments.extend(
        [format!("--kubeconfig={DIRECTORY}/kubeconfig"), format!("--renew-token={DIRECTORY}/token")].map(Value::from),
    );
    Ok(pod)
}

async fn kubeadm_entry(client: &Client, namespace: &str, name: &str, key: &str) -> anyhow::Result<String> {
    let config_map = Api::<ConfigMap>::namespaced(client.clone(), namespace).get_opt(name).await?;
    config_map.and_then(|config_map| config_map.data?.remove(key)).with_context(|| {
        format!("there is no ConfigMap {namespace}/{name}, so kubeadm did not make this cluster; see docs/egress.md")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn additions_keep_the_clusters_own_flags_in_either_format_and_are_made_once() {
        let list = json!([{"name": "v", "value": "2"}]);
        for (version, flags, pointer, expected) in [
            ("v1beta4", list, "/2/value", "/0/value"),
            ("v1beta3", json!({"v": "2"}), "/kubelet-preferred-address-types", "/v"),
        ] {
            let mut configuration =
                json!({"apiVersion": format!("kubeadm.k8s.io/{version}"), "apiServer": {"extraArgs": flags}});
            add_egress(&mut configuration).unwrap();
            let once = configuration.clone();
            add_egress(&mut configuration).unwrap();

            let flags = &configuration["apiServer"]["extraArgs"];
            assert_eq!([flags.pointer(pointer).unwrap(), flags.pointer(expected).unwrap()], ["Hostname", "2"]);
            assert_eq!(configuration, once);
        }
    }

    #[test]
    fn another_egress_configuration_is_not_replaced() {
        let mut configuration =
            json!({"apiServer": {"extraArgs": [{"name": EGRESS_FLAG, "value": "/konnectivity.yaml"}]}});
        assert!(add_egress(&mut configuration).unwrap_err().to_string().contains("/konnectivity.yaml"));
    }
}
