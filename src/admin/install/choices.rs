//! The flags of `holdfast install`, and how they change the stored settings.
//!
//! A flag that is absent keeps the stored value, and a flag with an empty value removes it.

use std::collections::BTreeMap;

/// Keys of the settings, as in `manifests/settings-map.yaml` and in the settings ConfigMap.
pub mod key {
    pub use crate::keys::entry::{EXTERNAL, KUBELET_PORT_OVERRIDE, SERVER_NODES, TUNNEL_ADDRESS};

    pub const IMAGE: &str = "image";
    pub const IMAGE_PULL_SECRET: &str = "image-pull-secret";
    pub const GATEWAY: &str = "gateway";
    pub const TUNNEL_SERVICE_TYPE: &str = "tunnel-service-type";
    pub const TUNNEL_SERVICE_ANNOTATIONS: &str = "tunnel-service-annotations";
    pub const REPLICAS: &str = "replicas";
    pub const TLS_SECRET: &str = "tls-secret";
    pub const ALLOW_PORTS: &str = "allow-ports";
    pub const NODE_PORT_MEMORY: &str = "node-port-memory";
    pub const SERVER_MEMORY_LIMIT: &str = "server-memory-limit";
    pub const PINNED: &str = "pinned";
    pub const MACHINE_PROVIDER: &str = "machine-provider";
    pub const MACHINE_ID_PREFIX: &str = "machine-id-prefix";
    pub const MACHINE_DRY_RUN: &str = "machine-dry-run";
}

// What the operator asked for in this run. clap would show a doc comment here as the command's description.
#[derive(Clone, Default, clap::Args)]
pub struct Choices {
    /// Holdfast's container image [default: the installed one]
    #[arg(long, value_name = "REF")]
    pub image: Option<String>,
    /// A Secret in holdfast-system with the credentials for that image's registry
    #[arg(long, value_name = "NAME")]
    pub image_pull_secret: Option<String>,
    /// Run a gateway on each cloud node, through which kubectl logs and Prometheus reach edge nodes [default: true]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub gateway: Option<String>,
    /// The address that agents connect to; separate several with commas [default: that of the Service holdfast-tunnel]
    #[arg(long, value_name = "HOST:PORT")]
    pub tunnel_address: Option<String>,
    /// The type of the Service holdfast-tunnel: NodePort, LoadBalancer or ClusterIP [default: NodePort]
    #[arg(long, value_name = "TYPE")]
    pub tunnel_service_type: Option<String>,
    /// An annotation for that Service; repeat the flag for several, which replace those of an earlier run
    #[arg(long, value_name = "KEY=VALUE")]
    pub tunnel_service_annotations: Option<Vec<String>>,
    /// The number of servers [default: the installed number, or 2]
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(i32).range(1..=100))]
    pub replicas: Option<i32>,
    /// A Secret in holdfast-system with tls.crt, tls.key and ca.crt, to use instead of Holdfast's own CA
    #[arg(long, value_name = "NAME")]
    pub tls_secret: Option<String>,
    /// Use a `holdfast server` at this address instead of running servers in the cluster (the default port is 8443)
    #[arg(long, value_name = "ADDRESS")]
    pub external: Option<String>,
    /// Ports on edge nodes, besides the kubelet's, that cloud nodes may reach, such as 9100
    #[arg(long, value_name = "PORTS")]
    pub allow_ports: Option<String>,
    /// Override each edge node's kubelet port with a tunnel port, for a kube-apiserver whose flags cannot be changed
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub port_record: Option<String>,
    /// How long a deleted Service can get its NodePorts back; 0 turns this off [default: 10m]
    #[arg(long, value_name = "DURATION")]
    pub node_port_memory: Option<String>,
    /// The memory limit of each server, such as 1Gi [default: 512Mi]
    #[arg(long, value_name = "SIZE")]
    pub server_memory_limit: Option<String>,
    /// The only nodes that the servers may run on [default: the cloud nodes]
    #[arg(long, value_name = "NAMES")]
    pub server_nodes: Option<String>,
    /// Delete Nodes whose machine no longer exists, according to AWS or to the inventory service at this URL
    #[arg(long, value_name = "aws|URL")]
    pub machine_provider: Option<String>,
    /// The prefix of the providerIDs that the inventory service is responsible for, such as metal://
    #[arg(long, value_name = "PREFIX")]
    pub machine_id_prefix: Option<String>,
    /// Only report which Nodes would be deleted
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub machine_dry_run: Option<String>,
    /// Runs the servers only on nodes with the cloud label. Only `convert` sets this.
    #[arg(skip)]
    pub pin: bool,
}

impl Choices {
    /// The settings that this run names, by their keys. An empty value removes a setting.
    pub(super) fn given(&self) -> Result<BTreeMap<&'static str, String>, String> {
        let annotations = self.tunnel_service_annotations.as_deref().map(annotations_as_json).transpose()?;

        // The servers are placed either by label or by name, so choosing one way clears the other.
        let (pinned, server_nodes) = match self.server_nodes.as_deref() {
            _ if self.pin => (Some("true"), Some("")),
            Some(names) => (Some(""), Some(names)),
            None => (None, None),
        };

        let choices = [
            (key::IMAGE, self.image.as_deref()),
            (key::TUNNEL_ADDRESS, self.tunnel_address.as_deref()),
            (key::IMAGE_PULL_SECRET, self.image_pull_secret.as_deref()),
            (key::GATEWAY, self.gateway.as_deref()),
            (key::TUNNEL_SERVICE_TYPE, self.tunnel_service_type.as_deref()),
            (key::TUNNEL_SERVICE_ANNOTATIONS, annotations.as_deref()),
            (key::TLS_SECRET, self.tls_secret.as_deref()),
            (key::EXTERNAL, self.external.as_deref()),
            (key::ALLOW_PORTS, self.allow_ports.as_deref()),
            (key::NODE_PORT_MEMORY, self.node_port_memory.as_deref()),
            (key::SERVER_MEMORY_LIMIT, self.server_memory_limit.as_deref()),
            (key::KUBELET_PORT_OVERRIDE, self.port_record.as_deref()),
            (key::SERVER_NODES, server_nodes),
            (key::PINNED, pinned),
            (key::MACHINE_PROVIDER, self.machine_provider.as_deref()),
            (key::MACHINE_ID_PREFIX, self.machine_id_prefix.as_deref()),
            (key::MACHINE_DRY_RUN, self.machine_dry_run.as_deref()),
        ];

        Ok(choices.into_iter().filter_map(|(key, choice)| Some((key, choice?.trim().to_owned()))).collect())
    }
}

/// An annotation's value can hold commas, so the setting is a JSON object. It is empty if there are no annotations.
fn annotations_as_json(pairs: &[String]) -> Result<String, String> {
    let mut annotations = BTreeMap::new();
    for pair in pairs.iter().filter(|pair| !pair.trim().is_empty()) {
        let Some((key, value)) = pair.split_once('=').filter(|(key, _)| !key.trim().is_empty()) else {
            return Err(format!("--tunnel-service-annotations {pair:?} is not KEY=VALUE"));
        };
        annotations.insert(key.trim(), value.trim());
    }
    Ok(if annotations.is_empty() { String::new() } else { serde_json::json!(annotations).to_string() })
}
