//! Every name that Holdfast reads from or writes to a cluster: objects, labels, annotations, conditions and ports.
//!
//! Users and stored objects depend on these values, so they must not change.

use std::ops::RangeInclusive;

/// The namespace that Holdfast is installed in.
pub const NAMESPACE: &str = "holdfast-system";
/// The namespace of the kubelet proxy and of the DNS DaemonSet, which an uninstall must not remove.
pub const KUBE_SYSTEM: &str = "kube-system";
/// The name that kube-apiserver, replicas and agents expect in a server's certificate.
pub const SERVICE_DNS: &str = "holdfast.holdfast-system.svc";
/// The API group that the servers provide through API aggregation.
pub const GROUP: &str = "holdfast.dev";
pub const GROUP_VERSION: &str = "holdfast.dev/v1";
/// The audience of tunnel tokens. It keeps them from being accepted by the Kubernetes API, and API tokens from being
/// accepted by the tunnel.
pub const TOKEN_AUDIENCE: &str = "holdfast.dev/tunnel";

/// The servers' name in `managedFields`.
pub const FIELD_MANAGER: &str = "holdfast";
/// The agent's state directory on a node.
pub const STATE_DIR: &str = "/var/lib/holdfast";
/// The SELinux type of a container that may use hostPath volumes. A host without SELinux ignores it.
pub const SELINUX_HOST_ACCESS: &str = "spc_t";
/// The port that a kubelet listens on by default.
pub const KUBELET_PORT: u16 = 10250;
/// The port on a cloud node to which the gateway DaemonSet redirects connections.
pub const GATEWAY_PORT: u16 = 10272;
/// The ports that replace a Node's kubelet port under the kubelet port override. Each replica claims one.
pub const TUNNEL_PORTS: RangeInclusive<u16> = 10351..=10550;

/// Names of the objects in `manifests/`, and of those that the servers create.
pub mod object {
    /// The servers' Deployment and service account.
    pub const SERVER: &str = "holdfast-server";
    /// Both the agents' DaemonSet and their service account.
    pub const AGENT: &str = "holdfast-agent";
    /// Both the gateway DaemonSet, and the service account whose token every gateway authenticates with.
    pub const GATEWAY: &str = "holdfast-gateway";
    /// The DaemonSet in `kube-system` that runs CoreDNS on each node with the kubelet proxy.
    pub const DNS: &str = "holdfast-dns";
    /// The Service through which kube-apiserver reaches the webhooks and the aggregated API.
    pub const SERVICE: &str = "holdfast";
    /// The Service that agents connect to.
    pub const TUNNEL_SERVICE: &str = "holdfast-tunnel";
    /// The admission webhook configuration.
    pub const WEBHOOKS: &str = "holdfast";
    /// The configuration of the webhook that pins revisions. Mutating webhooks run in the order of these names.
    pub const PIN_WEBHOOK: &str = "0-holdfast-pins";
    pub const API_SERVICE: &str = "v1.holdfast.dev";
    /// The Secret with Holdfast's own CA.
    pub const CA_SECRET: &str = "holdfast-ca";
    pub const LEADER_LEASE: &str = "holdfast-leader";
    /// The Lease that keeps two runs of `convert` or `revert` from overlapping.
    pub const CONVERT_LEASE: &str = "holdfast-convert";
    /// The ConfigMap with the settings that were chosen at installation.
    pub const SETTINGS: &str = "holdfast-settings";
    /// The ConfigMap with what agents need in order to connect. The leader writes it.
    pub const CONNECTION: &str = "holdfast-connection";
    /// The ConfigMap with the addresses that the gateway DaemonSet may redirect. The leader writes it.
    pub const EDGE_ADDRESSES: &str = "holdfast-edge-addresses";
    /// The ConfigMap with the NodePorts that Services have recently released.
    pub const NODE_PORTS: &str = "holdfast-node-ports";
    /// The admission policy that locks revoked nodes out, and its binding.
    pub const REVOKED: &str = "holdfast-revoked";
    /// The ConfigMap that records which replica has claimed which tunnel port.
    pub const TUNNEL_PORTS: &str = "holdfast-tunnel-ports";
}

/// The labels on the objects that Holdfast installs or creates.
pub mod label {
    pub const NAME: &str = "app.kubernetes.io/name";
    pub const COMPONENT: &str = "app.kubernetes.io/component";
    /// The key and the value of the label on the cluster's own DNS Deployment, its pods, its Service and that Service's
    /// EndpointSlices.
    pub const CLUSTER_DNS: (&str, &str) = ("k8s-app", "kube-dns");

    /// The labels for an object of `component`, as a JSON object.
    pub fn for_component(component: &str) -> serde_json::Value {
        serde_json::json!({NAME: "holdfast", COMPONENT: component})
    }

    /// The label selector for the objects of `component`.
    pub fn selector(component: &str) -> String {
        format!("{COMPONENT}={component}")
    }
}

/// Keys in Holdfast's ConfigMaps.
pub mod entry {
    /// Where agents connect to.
    pub const TUNNEL_ADDRESS: &str = "tunnel-address";
    /// The address of a server that runs outside the cluster.
    pub const EXTERNAL: &str = "external";
    /// The names of the nodes that the servers must run on.
    pub const SERVER_NODES: &str = "server-nodes";
    /// Whether the kubelet port override is on.
    pub const KUBELET_PORT_OVERRIDE: &str = "port-record";
    /// The CA bundle with which clients verify the servers.
    pub const CA: &str = "ca.crt";
    /// The edge nodes' IP addresses, one on each line.
    pub const ADDRESSES: &str = "addresses";
}

/// Annotations and labels on a Service.
pub mod service {
    /// `false` opts the Service out of keeping its NodePorts.
    pub const KEEP_NODE_PORTS: &str = "holdfast.dev/keep-node-ports";
    /// `site` makes an edge node use only the endpoints in its own site. As a label, which Kubernetes copies to the
    /// Service's EndpointSlices, it also keeps the changes in other sites off the node's link.
    pub const TOPOLOGY: &str = "holdfast.dev/topology";
    pub const TOPOLOGY_SITE: &str = "site";
    /// OpenYurt's counterpart of [`TOPOLOGY`], whose value is then [`OPENYURT_NODE_POOL`].
    pub const OPENYURT_TOPOLOGY: &str = "openyurt.io/topologyKeys";
    pub const OPENYURT_NODE_POOL: &str = "openyurt.io/nodepool";
}

/// Annotations and conditions on a DaemonSet. `upgrade_api::policy` parses the annotations.
pub mod daemon_set {
    /// `ota` or `auto`. It puts the DaemonSet's upgrades under Holdfast's control.
    pub const UPGRADE_STRATEGY: &str = "apps.openyurt.io/upgrade-strategy";
    /// Another spelling of [`UPGRADE_STRATEGY`].
    pub const UPDATE_STRATEGY: &str = "apps.openyurt.io/update-strategy";
    /// `true` is another way to choose the strategy `ota`.
    pub const OTA: &str = "apps.openyurt.io/ota";
    /// How many nodes an automatic rollout may upgrade at a time, as a count or a percentage.
    pub const MAX_UNAVAILABLE: &str = "apps.openyurt.io/max-unavailable";
    /// `true` pauses an automatic rollout.
    pub const PAUSED: &str = "holdfast.dev/paused";
    /// The node label that assigns nodes to waves.
    pub const WAVE_LABEL: &str = "holdfast.dev/wave-label";
    /// The values of that label, in rollout order.
    pub const WAVES: &str = "holdfast.dev/waves";
    /// How long to wait between waves.
    pub const WAVE_SOAK: &str = "holdfast.dev/wave-soak";
    /// The times at which an automatic rollout may replace pods.
    pub const WINDOW: &str = "holdfast.dev/maintenance-window";
    /// `false` replaces a pod without pulling its new images first.
    pub const PRE_PULL: &str = "holdfast.dev/pre-pull";
    /// `halt` or `rollback`: what happens when a revision has failed.
    pub const ON_FAILURE: &str = "holdfast.dev/on-failure";
    /// How long a new pod may take to be verified.
    pub const PROGRESS_DEADLINE: &str = "holdfast.dev/progress-deadline";
    /// `true` lets a pinned pod have privileges that the current pod template lacks. An admission policy reads it.
    pub const RESTORE_PRIVILEGES: &str = "holdfast.dev/restore-privileges";
    /// Every annotation that Holdfast reads on a DaemonSet.
    pub const ALL: [&str; 13] = [
        UPGRADE_STRATEGY,
        UPDATE_STRATEGY,
        OTA,
        MAX_UNAVAILABLE,
        PAUSED,
        WAVE_LABEL,
        WAVES,
        WAVE_SOAK,
        WINDOW,
        PRE_PULL,
        ON_FAILURE,
        PROGRESS_DEADLINE,
        RESTORE_PRIVILEGES,
    ];

    /// The condition in `status` that reports the rollout's progress.
    pub const ROLLED_OUT: &str = "RolledOut";
}

/// Labels, annotations and taints on a Node.
pub mod node {
    /// The label of an edge node. Read it through `k8s::NodeRole`.
    pub const EDGE: &str = "openyurt.io/is-edge-worker";
    /// The label of a cloud node, which no kubelet can set. After `convert`, the servers run only on nodes that have
    /// it.
    pub const CLOUD: &str = "node-restriction.kubernetes.io/holdfast-cloud";
    /// The label of a control-plane node, whatever its value. No kubelet can set it, so it also marks a cloud node.
    pub const CONTROL_PLANE: &str = "node-role.kubernetes.io/control-plane";
    /// The label whose value is the same on all nodes that share a LAN.
    pub const SITE: &str = "holdfast.dev/site";
    /// OpenYurt's counterpart of [`SITE`], which `convert` copies.
    pub const OPENYURT_NODE_POOL: &str = "apps.openyurt.io/nodepool";
    /// The label of a node that has the kubelet proxy, by which the DNS DaemonSet selects it.
    pub const OFFLINE_REBOOT: &str = "holdfast.dev/offline-reboot";
    /// The label that makes a node on a metered link send fewer heartbeats.
    pub const HEARTBEAT_INTERVAL: &str = "holdfast.dev/heartbeat-interval";
    /// The annotation that keeps an edge node's pods from being evicted while it is offline.
    pub const AUTONOMY: &str = "node.beta.openyurt.io/autonomy";
    /// The annotation that limits how long those pods are kept.
    pub const AUTONOMY_DURATION: &str = "node.openyurt.io/autonomy-duration";
    /// The annotation in which `convert` records its changes, so that `revert` can undo them.
    pub const CONVERTED: &str = "holdfast.dev/converted";
    /// The taint of a node whose machine is stopped. Cloud controller managers set the same one.
    pub const SHUTDOWN_TAINT: &str = "node.cloudprovider.kubernetes.io/shutdown";
    /// The taint that `convert --edge-taint` puts on edge nodes.
    pub const EDGE_TAINT: &str = "holdfast.dev/edge";
    /// The annotation with the time zone in which maintenance windows apply to this node.
    pub const TIME_ZONE: &str = "holdfast.dev/time-zone";
    /// The annotation that lists the DaemonSets whose upgrades are suspended on this node.
    pub const SUSPENDED: &str = "holdfast.dev/suspended";
    /// The annotation that saves the kubelet's real port while the Node's status shows a tunnel port.
    pub const KUBELET_PORT: &str = "holdfast.dev/kubelet-port";
}

/// Labels, annotations and conditions on a Pod.
pub mod pod {
    /// The label by which Kubernetes ties a pod to a ControllerRevision.
    pub const REVISION: &str = "controller-revision-hash";
    /// The label in a pod template with which a re-created pod keeps its node's revision.
    pub const PIN_REVISION: &str = "holdfast.dev/pin-revision";
    /// The annotation of an object that the servers create only as a dry run. On a pod, its value is the revision that
    /// is being tried.
    pub const TRIAL: &str = "holdfast.dev/trial";
    /// The label of a pod that exists only to pull the images of the revision in its value.
    pub const PULL: &str = "holdfast.dev/pull";
    /// The label with which a pod chooses whether it reads the API through the kubelet proxy.
    pub const OFFLINE_API: &str = "holdfast.dev/offline-api";
    /// The annotation that saves the pod's original eviction delays while node autonomy has extended them.
    pub const ORIGINAL_TOLERATIONS: &str = "holdfast.dev/own-tolerations";
    /// The annotation with the upgrade request for the pod.
    pub const REQUEST: &str = "holdfast.dev/upgrade-request";
    /// The annotation with the revision that the pod would be upgraded to, and the progress of its image pull.
    pub const TARGET: &str = "holdfast.dev/upgrade-target";
    /// The condition whose reason is the upgrade's phase. It has the name that OpenYurt's clients expect.
    pub const NEED_UPGRADE: &str = "PodNeedUpgrade";
    /// The condition that says whether the new images are pulled. It has the name that OpenYurt's clients expect.
    pub const IMAGE_READY: &str = "PodImageReady";
}

/// Labels and annotations on a Lease.
pub mod lease {
    /// The label of the Lease with which a server replica registers itself.
    pub const REPLICA: &str = "holdfast.dev/replica";
    /// The annotation with that replica's tunnel address.
    pub const ADDRESS: &str = "holdfast.dev/address";
}

/// Labels on a ConfigMap.
pub mod config_map {
    /// The label of the ConfigMap that holds a DaemonSet's rollout state. Its value is the DaemonSet's UID.
    pub const ROLLOUT_STATE: &str = "holdfast.dev/ledger";
    /// The label of the ConfigMaps that hold a DaemonSet's pod templates. Its value is the DaemonSet's UID.
    pub const TEMPLATE: &str = "holdfast.dev/template-of";
    /// The label of the ConfigMaps that hold node records.
    pub const NODE_RECORDS: &str = "holdfast.dev/node-records";
}

/// Annotations on the servers' ClusterRole.
pub mod cluster_role {
    /// A copy of the settings ConfigMap's data, as JSON. It outlasts the namespace, and the servers cannot write it.
    pub const SETTINGS: &str = "holdfast.dev/settings";
}
