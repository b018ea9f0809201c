//! Decides which pods read the Kubernetes API through the kubelet proxy, and points those pods at it.
//!
//! Only the copy of a pod that its own kubelet reads is changed. Nothing changes in the cluster.

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};

use serde_json::{Value, json};

use crate::keys::{self, label};
use crate::parse;

/// Where pods reach the kubelet proxy. No router forwards a link-local address, and every node can have the same one.
pub const ADDRESS: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::new(169, 254, 72, 70), 10273);
/// The variables in which client libraries look for kube-apiserver.
pub const HOST_VARIABLE: &str = "KUBERNETES_SERVICE_HOST";
const PORT_VARIABLE: &str = "KUBERNETES_SERVICE_PORT";
/// The ConfigMap from which a pod gets the CAs that it trusts for the API.
pub const ROOT_CA_CONFIG_MAP: &str = "kube-root-ca.crt";

pub const KUBE_PROXY: &str = "kube-system/kube-proxy";
pub const COREDNS: &str = "kube-system/coredns";
/// The service accounts of the components without which a node has no network, under their usual names.
const DEFAULT_ACCOUNTS: [&str; 10] = [
    KUBE_PROXY,
    COREDNS,
    "kube-flannel/flannel",
    "kube-system/flannel",
    "kube-system/canal",
    "kube-system/calico-node",
    "calico-system/calico-node",
    "kube-system/cilium",
    "kube-system/kube-router",
    "kube-system/kindnet",
];

/// Why a pod reads the API through the proxy. That decides how much of the node's disk and memory its reads may use.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Tier {
    /// Its service account is one of the defaults, or the administrator has named it.
    System,
    /// It has the label, which anyone can set who may create pods.
    Tenant,
}

/// The service accounts that were named with `--offline-api`, each as `NAMESPACE/NAME`.
#[derive(Clone, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Accounts(BTreeSet<String>);

impl Accounts {
    /// Reads a list that commas or white space separate.
    pub fn parse(text: &str) -> Result<Self, String> {
        let parse_one = |item: &str| {
            let account = item.to_lowercase();
            match account.split_once('/') {
                Some((namespace, name)) if parse::is_object_name(namespace) && parse::is_object_name(name) => {
                    Ok(account)
                }
                _ => Err(format!("{item:.100?} is not NAMESPACE/SERVICEACCOUNT")),
            }
        };
        parse::split_list(text).map(parse_one).collect::<Result<_, _>>().map(Self)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns `None` for a pod that goes on calling kube-apiserver itself.
    pub fn select(&self, pod: &Value) -> Option<Tier> {
        let label = label_of(pod);
        // A pod that does not mount that ConfigMap would not trust the proxy.
        if label == Some(false) || !mounts_root_ca(pod) {
            return None;
        }

        let account = account_of(pod);
        if DEFAULT_ACCOUNTS.contains(&account.as_str()) || is_node_dns(pod) || self.0.contains(&account) {
            return Some(Tier::System);
        }
        label.map(|_| Tier::Tenant)
    }

    /// Whether the pod is selected, and [`redirect`] has an effect on it.
    pub fn reads_through_proxy(&self, pod: &Value) -> bool {
        self.select(pod).is_some() && (account_of(pod) != KUBE_PROXY || is_kube_proxy(pod))
    }
}

impl std::fmt::Display for Accounts {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str(&Vec::from_iter(self.0.iter().map(String::as_str)).join(","))
    }
}

/// The pod's service account, as `NAMESPACE/NAME`.
pub fn account_of(pod: &Value) -> String {
    let namespace = pod["metadata"]["namespace"].as_str().unwrap_or_default();
    format!("{namespace}/{}", pod["spec"]["serviceAccountName"].as_str().unwrap_or("default"))
}

/// Whether the pod belongs to the DaemonSet that runs CoreDNS on each node.
pub fn is_node_dns(pod: &Value) -> bool {
    is_component(pod, keys::KUBE_SYSTEM, "dns")
}

/// Whether the pod is one of this component of Holdfast.
pub fn is_component(pod: &Value, namespace: &str, component: &str) -> bool {
    let labels = &pod["metadata"]["labels"];
    pod["metadata"]["namespace"] == namespace
        && labels[label::NAME] == "holdfast"
        && labels[label::COMPONENT] == component
}

fn volumes(pod: &Value) -> impl Iterator<Item = &Value> {
    pod["spec"]["volumes"].as_array().into_iter().flatten()
}

fn projected_sources(pod: &Value) -> impl Iterator<Item = &Value> {
    volumes(pod).filter_map(|volume| volume["projected"]["sources"].as_array()).flatten()
}

fn mounts_root_ca(pod: &Value) -> bool {
    projected_sources(pod).any(|source| source["configMap"]["name"] == ROOT_CA_CONFIG_MAP)
}

/// Whether the pod mounts a service account token for the Kubernetes API.
pub fn has_token(pod: &Value) -> bool {
    projected_sources(pod)
        .filter_map(|source| source.get("serviceAccountToken"))
        .any(|token| token["audience"].is_null())
}

/// The value of the label with which a pod opts in or out.
pub fn label_of(pod: &Value) -> Option<bool> {
    pod["metadata"]["labels"][keys::pod::OFFLINE_API].as_str().and_then(parse::parse_boolean)
}

/// Whether this is kube-proxy as kubeadm installs it. That takes kube-apiserver's address from a kubeconfig in its
/// ConfigMap, but its token and its CA from its service account.
pub fn is_kube_proxy(pod: &Value) -> bool {
    let mut containers = pod["spec"]["containers"].as_array().into_iter().flatten();
    account_of(pod) == KUBE_PROXY
        && volumes(pod).any(|volume| volume["configMap"]["name"] == "kube-proxy")
        && containers.any(runs_kube_proxy)
}

fn runs_kube_proxy(container: &Value) -> bool {
    container["command"][0].as_str().is_some_and(|program| program.rsplit('/').next() == Some("kube-proxy"))
}

/// Makes the pod's containers call `address` in place of kube-apiserver.
pub fn redirect(pod: &mut Value, address: SocketAddr) {
    let is_kube_proxy = is_kube_proxy(pod);
    for list in ["initContainers", "containers"] {
        let containers = pod["spec"].get_mut(list).and_then(Value::as_array_mut);
        for container in containers.into_iter().flatten() {
            // They come first, because a variable can refer only to earlier ones.
            let mut variables = vec![
                json!({"name": HOST_VARIABLE, "value": address.ip()}),
                json!({"name": PORT_VARIABLE, "value": address.port().to_string()}),
            ];
            let own = container["env"].as_array().into_iter().flatten();
            variables.extend(own.filter(|own| own["name"] != HOST_VARIABLE && own["name"] != PORT_VARIABLE).cloned());
            container["env"] = variables.into();

            if is_kube_proxy && runs_kube_proxy(container) {
                // This flag overrides the kubeconfig's server, also beside --config.
                let mut arguments = container["args"].as_array().cloned().unwrap_or_default();
                arguments.push(format!("--master=https://{address}").into());
                container["args"] = arguments.into();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pod(account: &str, label: Option<&str>) -> Value {
        let (namespace, name) = account.split_once('/').unwrap();
        let volumes = json!([
            {"configMap": {"name": "kube-proxy"}},
            {"projected": {"sources": [{"configMap": {"name": ROOT_CA_CONFIG_MAP}}]}},
        ]);
        let env = json!([{"name": HOST_VARIABLE, "value": "10.0.0.1"}, {"name": "A", "value": "1"}]);
        let containers = json!([{"command": ["/usr/local/bin/kube-proxy", "--config=c"], "env": env}]);
        json!({
            "metadata": {"namespace": namespace, "labels": {keys::pod::OFFLINE_API: label}},
            "spec": {"serviceAccountName": name, "volumes": volumes, "containers": containers},
        })
    }

    #[test]
    fn pod_is_selected_by_its_account_or_its_label() {
        let accounts = Accounts::parse(" Shop/Ingress,\r\nshop/csi ").unwrap();
        for (account, label, tier) in [
            (KUBE_PROXY, None, Some(Tier::System)),
            (KUBE_PROXY, Some("false"), None),
            ("shop/kube-proxy", None, None),
            ("shop/ingress", None, Some(Tier::System)),
            ("shop/till", Some("True"), Some(Tier::Tenant)),
            ("shop/till", Some("perhaps"), None),
        ] {
            assert_eq!(accounts.select(&pod(account, label)), tier, "{account} {label:?}");
        }

        let mut without_ca = pod(KUBE_PROXY, None);
        without_ca["spec"]["volumes"].take();
        assert_eq!(accounts.select(&without_ca), None);
        assert_eq!(accounts.to_string(), "shop/csi,shop/ingress");
        assert!(Accounts::parse("shop:till").unwrap_err().contains("\"shop:till\" is not NAMESPACE/"));
    }

    #[test]
    fn redirect_replaces_the_address_and_only_kube_proxy_gets_a_flag() {
        let [mut kube_proxy, mut other] = [KUBE_PROXY, "shop/till"].map(|account| pod(account, None));
        redirect(&mut kube_proxy, ADDRESS.into());
        redirect(&mut other, ADDRESS.into());

        let [kube_proxy, other] = [&kube_proxy, &other].map(|pod| &pod["spec"]["containers"][0]);
        let values: Vec<_> = other["env"].as_array().unwrap().iter().map(|variable| &variable["value"]).collect();
        assert_eq!(values, ["169.254.72.70", "10273", "1"]);
        assert_eq!(kube_proxy["args"], json!(["--master=https://169.254.72.70:10273"]));
        assert_eq!(other["args"], Value::Null);
    }
}
