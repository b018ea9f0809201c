//! What the operator chose. A choice is stored in the cluster, and holds until a later `install` names another.

use std::collections::BTreeMap;

use anyhow::{Context, anyhow, ensure};
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{Api, Client};

use crate::cluster::describe;
use crate::keys::{self, entry, object};
use crate::tunnel::Address;

const TLS_SECRET: &str = "tls-secret";
const ALLOW_PORTS: &str = "allow-ports";
const NODE_PORT_MEMORY: &str = "node-port-memory";
const PINNED: &str = "pinned";
const MACHINE_SETTINGS: [&str; 3] = ["machine-provider", "machine-id-prefix", "machine-dry-run"];
const IMAGE: &str = "image";
/// The minor version assumed when there is no cluster to ask.
const CURRENT: u32 = 34;
const OLDEST: u32 = 21;

/// An empty value takes an earlier choice back.
#[derive(Clone, Default, clap::Args)]
pub struct Choices {
    /// Holdfast's container image [default: the installed one]
    #[arg(long, value_name = "REF")]
    pub image: Option<String>,
    /// Where agents dial, or several addresses with commas [default: a NodePort on the oldest cloud nodes]
    #[arg(long, value_name = "HOST:PORT")]
    pub tunnel_address: Option<String>,
    /// Number of servers [default: the installed number, or 2]
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(i32).range(1..=100))]
    pub replicas: Option<i32>,
    /// Secret in holdfast-system with tls.crt, tls.key and ca.crt, in place of Holdfast's own CA
    #[arg(long, value_name = "NAME")]
    pub tls_secret: Option<String>,
    /// Run no servers in the cluster, but call a `holdfast server` at this address (port 8443 unless given)
    #[arg(long, value_name = "ADDRESS")]
    pub external: Option<String>,
    /// Ports of edge nodes, beside the kubelet's, that kube-apiserver may reach, such as 9100
    #[arg(long, value_name = "PORTS")]
    pub allow_ports: Option<String>,
    /// Record a tunnel port as each edge kubelet's, for a kube-apiserver whose flags cannot be changed
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub port_record: Option<String>,
    /// How long a deleted Service can have its NodePorts back; 0 for not at all [default: 10m]
    #[arg(long, value_name = "DURATION")]
    pub node_port_memory: Option<String>,
    /// The nodes that the servers must run on [default: the cloud nodes]
    #[arg(long, value_name = "NAMES")]
    pub server_nodes: Option<String>,
    /// Delete Nodes whose machine is gone, as told by aws or by the inventory at this URL
    #[arg(long, value_name = "aws|URL")]
    pub machine_provider: Option<String>,
    /// How the providerIDs that the inventory answers for start, such as metal://
    #[arg(long, value_name = "PREFIX")]
    pub machine_id_prefix: Option<String>,
    /// Only say which Nodes would be deleted
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub machine_dry_run: Option<String>,
    /// Run the servers only on nodes with the cloud label, as `convert` does.
    #[arg(skip)]
    pub pin: bool,
}

pub struct Settings {
    /// Without one, which only an external server allows, there are no agents.
    pub image: Option<String>,
    pub replicas: Option<i32>,
    pub tls_secret: Option<String>,
    pub external: Option<Address>,
    pub allow_ports: Option<String>,
    pub node_port_memory: Option<String>,
    pub port_record: bool,
    pub tunnel: Vec<Address>,
    pub pinned: bool,
    pub server_nodes: Vec<String>,
    /// The servers' environment for a machine provider; empty without one.
    pub machines: Vec<(String, String)>,
    /// Kubernetes' minor version.
    pub minor: u32,
    /// The settings ConfigMap's data.
    pub entries: BTreeMap<String, String>,
}

impl Settings {
    pub async fn resolve(client: Option<&Client>, choices: &Choices) -> anyhow::Result<Self> {
        let (mut entries, mut replicas, mut minor) = (BTreeMap::new(), None, CURRENT);
        if let Some(client) = client {
            let read = async {
                let stored =
                    Api::<ConfigMap>::namespaced(client.clone(), keys::NAMESPACE).get_opt(object::SETTINGS).await?;
                let servers =
                    Api::<Deployment>::namespaced(client.clone(), keys::NAMESPACE).get_opt(object::SERVER).await?;
                Ok((client.apiserver_version().await?, stored, servers.and_then(|servers| servers.spec)))
            };
            let (version, stored, servers) =
                read.await.map_err(|error| anyhow!("cannot read the cluster: {}", describe(error)))?;
            minor = version.minor.trim_end_matches('+').parse().context("cannot read the cluster's version")?;
            entries = stored.and_then(|stored| stored.data).unwrap_or_default();
            // The Deployment is the truth: it may have been scaled, or come from kustomize.
            if let Some(servers) = servers {
                replicas = servers.replicas.filter(|replicas| *replicas > 0);
                let image = servers.template.spec.and_then(|spec| spec.containers.into_iter().next()?.image);
                entries.extend(image.map(|image| (IMAGE.to_owned(), image)));
            }
        }
        ensure!(minor >= OLDEST, "this cluster runs Kubernetes 1.{minor}; Holdfast needs 1.{OLDEST} or later");
        Self::choose(entries, choices.replicas.or(replicas), minor, choices)
    }

    pub fn choose(
        mut entries: BTreeMap<String, String>,
        replicas: Option<i32>,
        minor: u32,
        choices: &Choices,
    ) -> anyhow::Result<Self> {
        let Choices { image, tunnel_address, tls_secret, external, allow_ports, port_record, .. } = choices;
        for (key, choice) in [
            (IMAGE, image),
            (entry::TUNNEL_ADDRESS, tunnel_address),
            (TLS_SECRET, tls_secret),
            (entry::EXTERNAL, external),
            (ALLOW_PORTS, allow_ports),
            (NODE_PORT_MEMORY, &choices.node_port_memory),
            (entry::PORT_RECORD, port_record),
            (entry::SERVER_NODES, &if choices.pin { Some(String::new()) } else { choices.server_nodes.clone() }),
            (
                PINNED,
                &if choices.pin { Some("true".into()) } else { choices.server_nodes.as_ref().map(|_| String::new()) },
            ),
            (MACHINE_SETTINGS[0], &choices.machine_provider),
            (MACHINE_SETTINGS[1], &choices.machine_id_prefix),
            (MACHINE_SETTINGS[2], &choices.machine_dry_run),
        ] {
            match choice.as_deref().map(str::trim) {
                Some("") => drop(entries.remove(key)),
                Some(value) => drop(entries.insert(key.into(), value.into())),
                None => {}
            }
        }
        let external = entries.get(entry::EXTERNAL).map(|text| Address::parse(text, 8443)).transpose();
        let external = external.map_err(|cause| anyhow!("--external {cause}"))?;
        let named = Address::list(entries.get(entry::TUNNEL_ADDRESS).map_or("", String::as_str));
        let tunnel = named.map_err(|cause| anyhow!("--tunnel-address {cause}"))?;
        let (image, tls_secret) = (entries.get(IMAGE).cloned(), entries.get(TLS_SECRET).cloned());
        ensure!(image.is_some() || external.is_some(), "Holdfast is not installed yet, so name its image with --image");
        ensure!(
            !image.as_ref().is_some_and(|image| image.contains(char::is_whitespace)),
            "--image may hold no white space"
        );
        ensure!(tls_secret.as_deref().is_none_or(keys::is_object_name), "--tls-secret must be the name of a Secret");
        let allow_ports = entries.get(ALLOW_PORTS).cloned();
        let ports = keys::ports(allow_ports.as_deref().unwrap_or_default())
            .map_err(|cause| anyhow!("--allow-ports: {cause}"))?;
        ensure!(
            !ports.iter().any(|port| keys::TUNNEL_PORTS.contains(port)),
            "--allow-ports: {:?} stand for the kubelet",
            keys::TUNNEL_PORTS
        );
        let node_port_memory = entries.get(NODE_PORT_MEMORY).cloned();
        node_port_memory
            .as_deref()
            .map(keys::duration)
            .transpose()
            .map_err(|cause| anyhow!("--node-port-memory: {cause}"))?;
        let port_record = entries.get(entry::PORT_RECORD).map_or(Some(false), |text| keys::boolean(text));
        let port_record = port_record.context("--port-record must be true or false")?;
        let server_nodes: Vec<String> =
            entries.get(entry::SERVER_NODES).into_iter().flat_map(|names| keys::items(names)).map(Into::into).collect();
        ensure!(server_nodes.iter().all(|name| keys::is_object_name(name)), "--server-nodes must be names of Nodes");
        let (pinned, machines) = (entries.contains_key(PINNED), machine_environment(&entries)?);
        Ok(Self {
            tunnel,
            pinned,
            server_nodes,
            machines,
            image,
            replicas,
            tls_secret,
            external,
            allow_ports,
            node_port_memory,
            port_record,
            minor,
            entries,
        })
    }
}

fn machine_environment(entries: &BTreeMap<String, String>) -> anyhow::Result<Vec<(String, String)>> {
    let [provider, prefix, dry_run] = MACHINE_SETTINGS.map(|key| entries.get(key).cloned());
    let dry_run =
        dry_run.map(|text| keys::boolean(&text).context("--machine-dry-run must be true or false")).transpose()?;
    let Some(name) = &provider else { return Ok(Vec::new()) };
    crate::node::machines::inventory_of(name, prefix.as_deref())?;
    let variables = MACHINE_SETTINGS.into_iter().zip([provider, prefix, dry_run.map(|on| on.to_string())]);
    Ok(variables
        .filter_map(|(key, value)| Some((format!("HOLDFAST_{}", key.replace('-', "_").to_uppercase()), value?)))
        .collect())
}
