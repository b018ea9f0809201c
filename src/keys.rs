//! Every name that Holdfast reads from or leaves in a cluster. Users and stored objects depend on them.

use jiff::SignedDuration;

pub const NAMESPACE: &str = "holdfast-system";
/// The name that kube-apiserver, replicas and agents expect in a server's certificate.
pub const SERVICE_DNS: &str = "holdfast.holdfast-system.svc";
pub const GROUP: &str = "holdfast.dev";
pub const GROUP_VERSION: &str = "holdfast.dev/v1";
/// Keeps a token meant for the tunnel from opening the Kubernetes API, and the other way round.
pub const TOKEN_AUDIENCE: &str = "holdfast.dev/tunnel";

/// The servers' name in `managedFields`.
pub const FIELD_MANAGER: &str = "holdfast";
/// The agent's folder on a node.
pub const STATE_DIR: &str = "/var/lib/holdfast";
pub const KUBELET_PORT: u16 = 10250;
/// One for each replica, under the port record.
pub const TUNNEL_PORTS: std::ops::RangeInclusive<u16> = 10351..=10550;

/// Names of the objects in `manifests/`, and of those that the servers create.
pub mod object {
    pub const SERVER: &str = "holdfast-server";
    /// Both the agents' DaemonSet and their service account.
    pub const AGENT: &str = "holdfast-agent";
    /// The service account whose token a gateway shows.
    pub const GATEWAY: &str = "holdfast-gateway";
    pub const SERVICE: &str = "holdfast";
    pub const TUNNEL_SERVICE: &str = "holdfast-tunnel";
    pub const WEBHOOKS: &str = "holdfast";
    pub const API_SERVICE: &str = "v1.holdfast.dev";
    pub const CA_SECRET: &str = "holdfast-ca";
    pub const LEADER_LEASE: &str = "holdfast-leader";
    pub const CONVERT_LEASE: &str = "holdfast-convert";
    /// What the operator chose.
    pub const SETTINGS: &str = "holdfast-settings";
    /// What agents need in order to dial; the leader writes it.
    pub const CONNECTION: &str = "holdfast-connection";
    /// The NodePorts that Services have lately given up.
    pub const NODE_PORTS: &str = "holdfast-node-ports";
    /// Which replica has which tunnel port.
    pub const TUNNEL_PORTS: &str = "holdfast-tunnel-ports";
}

/// The labels of what Holdfast installs or starts.
pub mod label {
    pub const NAME: &str = "app.kubernetes.io/name";
    pub const COMPONENT: &str = "app.kubernetes.io/component";

    pub fn of(component: &str) -> serde_json::Value {
        serde_json::json!({NAME: "holdfast", COMPONENT: component})
    }

    pub fn selecting(component: &str) -> String {
        format!("{COMPONENT}={component}")
    }
}

/// Keys in the settings and connection ConfigMaps.
pub mod entry {
    pub const TUNNEL_ADDRESS: &str = "tunnel-address";
    /// The address of a server that runs outside the cluster.
    pub const EXTERNAL: &str = "external";
    /// The names of the nodes that the servers must run on.
    pub const SERVER_NODES: &str = "server-nodes";
    pub const PORT_RECORD: &str = "port-record";
    pub const CA: &str = "ca.crt";
}

pub mod service {
    pub const KEEP_NODE_PORTS: &str = "holdfast.dev/keep-node-ports";
}

pub mod daemon_set {
    pub const UPGRADE_STRATEGY: &str = "apps.openyurt.io/upgrade-strategy";
    pub const UPDATE_STRATEGY: &str = "apps.openyurt.io/update-strategy";
    pub const OTA: &str = "apps.openyurt.io/ota";
    pub const MAX_UNAVAILABLE: &str = "apps.openyurt.io/max-unavailable";
    pub const PAUSED: &str = "holdfast.dev/paused";
    pub const WAVE_LABEL: &str = "holdfast.dev/wave-label";
    pub const WAVES: &str = "holdfast.dev/waves";
    pub const WAVE_SOAK: &str = "holdfast.dev/wave-soak";
    pub const WINDOW: &str = "holdfast.dev/maintenance-window";
    pub const ALL: [&str; 9] =
        [UPGRADE_STRATEGY, UPDATE_STRATEGY, OTA, MAX_UNAVAILABLE, PAUSED, WAVE_LABEL, WAVES, WAVE_SOAK, WINDOW];

    /// The condition in `status` that tells how the rollout stands.
    pub const ROLLED_OUT: &str = "RolledOut";
}

pub mod node {
    /// A label.
    pub const EDGE: &str = "openyurt.io/is-edge-worker";
    /// A label that no kubelet can set. After `convert`, the servers run only on nodes that have it.
    pub const CLOUD: &str = "node-restriction.kubernetes.io/holdfast-cloud";
    pub const AUTONOMY: &str = "node.beta.openyurt.io/autonomy";
    pub const AUTONOMY_DURATION: &str = "node.openyurt.io/autonomy-duration";
    /// What `convert` did.
    pub const CONVERTED: &str = "holdfast.dev/converted";
    /// A taint, as cloud controller managers set it.
    pub const SHUTDOWN_TAINT: &str = "node.cloudprovider.kubernetes.io/shutdown";
    pub const TIME_ZONE: &str = "holdfast.dev/time-zone";
    pub const SUSPENDED: &str = "holdfast.dev/suspended";
    /// The kubelet's own port, while a tunnel port stands in its place.
    pub const KUBELET_PORT: &str = "holdfast.dev/kubelet-port";
}

pub mod pod {
    /// The label by which Kubernetes ties a pod to a ControllerRevision.
    pub const REVISION: &str = "controller-revision-hash";
    /// The label of a pod that exists only to pull the images of the revision in its value.
    pub const PULL: &str = "holdfast.dev/pull";
    /// Its own eviction times, while its node's autonomy has changed them.
    pub const OWN_TOLERATIONS: &str = "holdfast.dev/own-tolerations";
    pub const REQUEST: &str = "holdfast.dev/upgrade-request";
    pub const TARGET: &str = "holdfast.dev/upgrade-target";
    /// A condition, named as OpenYurt's clients expect.
    pub const NEED_UPGRADE: &str = "PodNeedUpgrade";
    /// A condition, named as OpenYurt's clients expect.
    pub const IMAGE_READY: &str = "PodImageReady";
}

pub mod lease {
    /// The label of a Lease by which a replica announces itself.
    pub const REPLICA: &str = "holdfast.dev/replica";
    pub const ADDRESS: &str = "holdfast.dev/address";
}

pub mod config_map {
    /// The label of a rollout's ledger; its value is the DaemonSet's UID.
    pub const LEDGER: &str = "holdfast.dev/ledger";
}

/// A value without its white space and letter case, which never carry meaning.
pub fn normalize(value: &str) -> String {
    value.chars().filter(|c| !c.is_whitespace()).map(|c| c.to_ascii_lowercase()).collect()
}

/// Reads `true` or `false`, however it is spaced or capitalised.
pub fn boolean(value: &str) -> Option<bool> {
    normalize(value).parse().ok()
}

/// Whether `name` could name a pod, node or namespace, and so is safe in a URL's path.
pub fn is_object_name(name: &str) -> bool {
    let allowed = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || b"-.".contains(&byte);
    name.len() <= 253 && name.starts_with(|c: char| c.is_ascii_alphanumeric()) && name.bytes().all(allowed)
}

/// The items of a list that commas or white space part.
pub fn items(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| c == ',' || c.is_whitespace()).filter(|item| !item.is_empty())
}

pub fn ports(text: &str) -> Result<std::collections::BTreeSet<u16>, String> {
    let port = |item: &str| {
        item.parse().ok().filter(|port| *port != 0).ok_or_else(|| format!("{item:?} is no port from 1 to 65535"))
    };
    items(text).map(port).collect()
}

/// Reads a duration as Go does, such as `1h30m` or `-1.5s`, and with units spelt out too.
pub fn signed_duration(text: &str) -> Option<SignedDuration> {
    let text = normalize(text);
    let (sign, mut rest) =
        text.strip_prefix('-').map_or((1, text.strip_prefix('+').unwrap_or(&text)), |rest| (-1, rest));
    let (mut total, is_number) = (SignedDuration::ZERO, |c: char| c.is_ascii_digit() || c == '.');
    if rest == "0" {
        return Some(total);
    }
    // jiff wants the units in order, and a fraction only on the last.
    loop {
        let unit = rest.find(|c| !is_number(c)).filter(|length| *length > 0)?;
        let (part, later) = rest.split_at(rest[unit..].find(is_number).map_or(rest.len(), |length| unit + length));
        (total, rest) = (total.checked_add(format!("0{part}").parse().ok()?)?, later);
        if rest.is_empty() {
            // Go's limit, near enough. Far longer would overflow a deadline.
            return (total.as_hours() < 2_562_048).then(|| total * sign);
        }
    }
}

/// For a flag.
pub fn duration(text: &str) -> Result<std::time::Duration, String> {
    let unsigned = signed_duration(text).and_then(|signed| signed.try_into().ok());
    unsigned.ok_or_else(|| "use hours, minutes and seconds, such as 90s or 1h30m".into())
}
