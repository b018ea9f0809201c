//! The settings of an installation.
//!
//! Settings are stored in the ConfigMap `holdfast-settings`, so a flag stays in effect until a later install changes
//! it. This module reads what is stored, merges the [`Choices`] of this run into it, and validates the result.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::{ConfigMap, Node, Service};
use kube::api::ListParams;
use kube::{Api, Client};
use serde_json::{Value, json};

use super::choices::{Choices, key};
use super::recovery::{self, LostSettings};
use crate::control_plane::node::machines;
use crate::k8s::describe_error;
use crate::keys::{self, object};
use crate::net::Address;
use crate::parse;

/// The minor version of Kubernetes that is assumed when there is no cluster to ask.
const ASSUMED_MINOR_VERSION: u32 = 34;
const OLDEST_MINOR_VERSION: u32 = 21;
const DEFAULT_REPLICAS: i32 = 2;
const SERVICE_TYPES: [&str; 3] = ["NodePort", "LoadBalancer", "ClusterIP"];
const DEFAULT_EXTERNAL_PORT: u16 = 8443;

#[derive(Debug, thiserror::Error)]
pub enum SettingsError {
    /// An API request failed, so nothing is known about the installation. A retry may succeed.
    #[error("cannot read the cluster: {0}")]
    Unreadable(String),
    #[error(
        "the cluster reports Kubernetes 1.{0}, but Holdfast needs 1.{oldest} or later",
        oldest = OLDEST_MINOR_VERSION
    )]
    UnsupportedVersion(String),
    #[error("Holdfast is not installed yet, so name its image with --image")]
    NotInstalled,
    #[error(
        "the ConfigMap {settings} is missing, and there is no copy of it; apply it again with Helm or kustomize, or run \
         holdfast install with all the flags of the installation, including --tunnel-address {tunnel_address}",
        settings = object::SETTINGS
    )]
    Lost { tunnel_address: String },
    /// A flag or a stored setting has a wrong value.
    #[error("{0}")]
    Invalid(String),
}

impl From<kube::Error> for SettingsError {
    fn from(error: kube::Error) -> Self {
        Self::Unreadable(describe_error(error))
    }
}

/// What the cluster says before this run changes anything.
pub struct ClusterState {
    /// The data of the settings ConfigMap.
    pub stored: BTreeMap<String, String>,
    /// If that ConfigMap is lost with no copy, the address that the agents use.
    pub unrecovered_tunnel_address: Option<String>,
    pub replicas: Option<i32>,
    /// Whether any node has the cloud label.
    pub has_cloud_label: bool,
    /// The minor version of Kubernetes.
    pub minor_version: u32,
}

impl Default for ClusterState {
    fn default() -> Self {
        Self {
            stored: BTreeMap::new(),
            unrecovered_tunnel_address: None,
            replicas: None,
            has_cloud_label: false,
            minor_version: ASSUMED_MINOR_VERSION,
        }
    }
}

impl ClusterState {
    async fn read(client: &Client) -> Result<Self, SettingsError> {
        let config_map =
            Api::<ConfigMap>::namespaced(client.clone(), keys::NAMESPACE).get_opt(object::SETTINGS).await?;
        let deployment = Api::<Deployment>::namespaced(client.clone(), keys::NAMESPACE).get_opt(object::SERVER).await?;
        let minor_version = minor_version(client).await?;

        let cloud_nodes = ListParams::default().labels(&format!("{}=true", keys::node::CLOUD)).limit(1);
        let has_cloud_label = !Api::<Node>::all(client.clone()).list_metadata(&cloud_nodes).await?.items.is_empty();

        let (mut stored, unrecovered_tunnel_address) = match config_map {
            Some(config_map) => (config_map.data.unwrap_or_default(), None),
            None => match recovery::find_lost_settings(client).await? {
                LostSettings::Recovered(stored) => (stored, None),
                LostSettings::NoCopy { tunnel_address } => (BTreeMap::new(), tunnel_address),
            },
        };
        let mut replicas = None;

        // The Deployment takes precedence, because it may have been scaled, or applied with kustomize.
        if let Some(spec) = deployment.and_then(|deployment| deployment.spec) {
            replicas = spec.replicas.filter(|replicas| *replicas > 0);

            let container = spec.template.spec.and_then(|pod| pod.containers.into_iter().next());
            if let Some(image) = container.and_then(|container| container.image) {
                stored.insert(key::IMAGE.to_owned(), image);
            }
        }

        // So does the Service, whose type may have been changed with kubectl or kustomize.
        let services = Api::<Service>::namespaced(client.clone(), keys::NAMESPACE);
        let service_type = services.get_opt(object::TUNNEL_SERVICE).await?.and_then(|service| service.spec?.type_);
        if let Some(service_type) = service_type
            && (service_type != SERVICE_TYPES[0] || stored.contains_key(key::TUNNEL_SERVICE_TYPE))
        {
            stored.insert(key::TUNNEL_SERVICE_TYPE.to_owned(), service_type);
        }
        Ok(Self { stored, unrecovered_tunnel_address, replicas, has_cloud_label, minor_version })
    }
}

/// The minor version of Kubernetes. It fails for a version that is too old.
pub async fn minor_version(client: &Client) -> Result<u32, SettingsError> {
    let version = client.apiserver_version().await?;
    // Some managed clusters report a minor version such as "30+".
    match version.minor.trim_end_matches('+').parse() {
        Ok(minor) if minor >= OLDEST_MINOR_VERSION => Ok(minor),
        _ => Err(SettingsError::UnsupportedVersion(version.minor)),
    }
}

/// Validated settings.
pub struct Settings {
    /// Only an installation with an external server can lack an image. It then has no agents.
    pub image: Option<String>,
    pub image_pull_secret: Option<String>,
    /// The address of a server that runs outside the cluster.
    pub external: Option<Address>,
    /// Empty if the servers choose the addresses.
    pub tunnel_addresses: Vec<Address>,
    pub kubelet_port_override: bool,
    /// Whether the servers run only on nodes with the cloud label.
    pub pinned: bool,
    /// The minor version of Kubernetes.
    pub minor_version: u32,
    /// The data of the settings ConfigMap, spelled as the operator gave it.
    pub stored: BTreeMap<String, String>,
    /// The input of the settings map: the normalized value of each setting that is in effect.
    pub values: BTreeMap<String, Value>,
    /// The keys of the settings that take precedence over edits to the objects. These are the ones that this run names,
    /// and those that were read from the objects.
    pub overriding: BTreeSet<&'static str>,
}

impl Settings {
    /// Merges `choices` with the cluster's settings. Without a client, it assumes an empty cluster.
    pub async fn resolve(client: Option<&Client>, choices: &Choices) -> Result<Self, SettingsError> {
        let cluster = match client {
            Some(client) => ClusterState::read(client).await?,
            None => ClusterState::default(),
        };
        Self::merge(cluster, choices)
    }

    pub fn merge(cluster: ClusterState, choices: &Choices) -> Result<Self, SettingsError> {
        if let (Some(tunnel_address), None) = (cluster.unrecovered_tunnel_address, &choices.tunnel_address) {
            return Err(SettingsError::Lost { tunnel_address });
        }

        let mut stored = cluster.stored;
        let mut overriding = BTreeSet::from([key::IMAGE, key::REPLICAS]);
        for (key, value) in choices.given().map_err(invalid)? {
            overriding.insert(key);
            if value.is_empty() {
                stored.remove(key);
            } else {
                stored.insert(key.to_owned(), value);
            }
        }
        // An unclassified node must not get a server.
        let is_placed = [key::SERVER_NODES, key::EXTERNAL].iter().any(|key| stored.contains_key(*key));
        if cluster.has_cloud_label && !is_placed {
            stored.insert(key::PINNED.to_owned(), "true".to_owned());
        }
        let get = |key: &str| stored.get(key).map(String::as_str);

        let external = get(key::EXTERNAL).map(|text| Address::parse(text, DEFAULT_EXTERNAL_PORT)).transpose();
        let external = external.map_err(|cause| invalid(format!("--external {cause}")))?;

        let tunnel_addresses = Address::list(get(key::TUNNEL_ADDRESS).unwrap_or_default());
        let tunnel_addresses = tunnel_addresses.map_err(|cause| invalid(format!("--tunnel-address {cause}")))?;

        let image = get(key::IMAGE).map(str::to_owned);
        if image.is_none() && external.is_none() {
            return Err(SettingsError::NotInstalled);
        }
        if image.as_ref().is_some_and(|image| image.contains(char::is_whitespace)) {
            return Err(invalid("--image must not contain white space"));
        }

        for key in [key::TLS_SECRET, key::IMAGE_PULL_SECRET] {
            if !get(key).is_none_or(parse::is_object_name) {
                return Err(invalid(format!("--{key} must be the name of a Secret")));
            }
        }
        let has_gateway = boolean(&stored, key::GATEWAY)?.unwrap_or(true);
        let service_type = get(key::TUNNEL_SERVICE_TYPE).map(service_type).transpose()?;
        if service_type == Some("ClusterIP") && tunnel_addresses.is_empty() {
            return Err(invalid("agents cannot reach a tunnel Service of the type ClusterIP; add --tunnel-address"));
        }
        if let Some(text) = get(key::TUNNEL_SERVICE_ANNOTATIONS) {
            serde_json::from_str::<BTreeMap<String, String>>(text)
                .map_err(|_| invalid("the setting tunnel-service-annotations must be a JSON object of strings"))?;
        }
        validate_allowed_ports(get(key::ALLOW_PORTS).unwrap_or_default())?;
        if let Some(text) = get(key::NODE_PORT_MEMORY) {
            parse::parse_duration(text).map_err(|cause| invalid(format!("--node-port-memory: {cause}")))?;
        }
        let server_memory_limit = get(key::SERVER_MEMORY_LIMIT).map(memory_limit).transpose()?;
        let kubelet_port_override = boolean(&stored, key::KUBELET_PORT_OVERRIDE)?.unwrap_or(false);

        let server_nodes: Vec<_> = parse::split_list(get(key::SERVER_NODES).unwrap_or_default()).collect();
        if !server_nodes.iter().all(|name| parse::is_object_name(name)) {
            return Err(invalid("--server-nodes must be names of Nodes"));
        }

        let machine_dry_run = boolean(&stored, key::MACHINE_DRY_RUN)?;
        if let Some(provider) = get(key::MACHINE_PROVIDER) {
            machines::parse_provider(provider, get(key::MACHINE_ID_PREFIX))
                .map_err(|error| invalid(error.to_string()))?;
        }

        let mut values: BTreeMap<_, _> = stored.iter().map(|(key, text)| (key.clone(), json!(text))).collect();
        let normalized = [
            (key::REPLICAS, Some(choices.replicas.or(cluster.replicas).unwrap_or(DEFAULT_REPLICAS).into())),
            (key::GATEWAY, (!has_gateway).then(|| json!("false"))),
            (key::TUNNEL_SERVICE_TYPE, service_type.map(Value::from)),
            (key::KUBELET_PORT_OVERRIDE, kubelet_port_override.then(|| json!("true"))),
            (key::SERVER_NODES, (!server_nodes.is_empty()).then(|| json!(server_nodes.join(",")))),
            (key::SERVER_MEMORY_LIMIT, server_memory_limit.map(Value::from)),
            (key::MACHINE_DRY_RUN, machine_dry_run.map(|dry_run| json!(dry_run.to_string()))),
        ];
        for (key, value) in normalized {
            match value {
                Some(value) => values.insert(key.to_owned(), value),
                None => values.remove(key),
            };
        }

        Ok(Self {
            image,
            image_pull_secret: get(key::IMAGE_PULL_SECRET).map(str::to_owned),
            external,
            tunnel_addresses,
            kubelet_port_override,
            pinned: stored.contains_key(key::PINNED),
            minor_version: cluster.minor_version,
            stored,
            values,
            overriding,
        })
    }
}

fn invalid(message: impl Into<String>) -> SettingsError {
    SettingsError::Invalid(message.into())
}

fn boolean(stored: &BTreeMap<String, String>, key: &str) -> Result<Option<bool>, SettingsError> {
    let Some(text) = stored.get(key) else { return Ok(None) };
    parse::parse_boolean(text).map(Some).ok_or_else(|| invalid(format!("--{key} must be true or false")))
}

/// Returns the type as Kubernetes spells it.
fn service_type(text: &str) -> Result<&'static str, SettingsError> {
    let known = SERVICE_TYPES.into_iter().find(|known| parse::normalize(known) == parse::normalize(text));
    known.ok_or_else(|| invalid("--tunnel-service-type must be NodePort, LoadBalancer or ClusterIP"))
}

/// Returns the size as Kubernetes spells it.
fn memory_limit(text: &str) -> Result<String, SettingsError> {
    /// The budget for requests alone is 96 MiB.
    const MIN_MEBIBYTES: u64 = 256;

    let lower_case = text.to_ascii_lowercase();
    let with_unit = |(unit, factor): (&str, u64)| {
        let number: u32 = lower_case.trim_end_matches('b').strip_suffix(&unit.to_lowercase())?.trim().parse().ok()?;
        (u64::from(number) * factor >= MIN_MEBIBYTES).then(|| format!("{number}{unit}"))
    };
    [("Mi", 1), ("Gi", 1024)].into_iter().find_map(with_unit).ok_or_else(|| {
        invalid(format!("--server-memory-limit must be a whole number of Mi or Gi, and at least {MIN_MEBIBYTES}Mi"))
    })
}

fn validate_allowed_ports(text: &str) -> Result<(), SettingsError> {
    let ports = parse::parse_ports(text).map_err(|cause| invalid(format!("--allow-ports: {cause}")))?;

    if ports.iter().any(|port| keys::TUNNEL_PORTS.contains(port)) {
        let (first, last) = keys::TUNNEL_PORTS.into_inner();
        return Err(invalid(format!(
            "--allow-ports: ports {first} to {last} are reserved for the kubelet port override; choose another port"
        )));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_limit_is_read_as_typed_and_must_have_a_unit_and_be_large_enough() {
        for (text, expected) in [("256Mi", "256Mi"), ("1 GiB", "1Gi"), ("2gi", "2Gi")] {
            assert_eq!(memory_limit(text).unwrap(), expected);
        }
        for text in ["255Mi", "512", "512m", "5 12Mi", "1.5Gi", "-1Gi", "Gi"] {
            assert!(memory_limit(text).unwrap_err().to_string().contains("at least 256Mi"), "{text}");
        }
    }
}
