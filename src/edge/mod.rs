//! Code that runs on an edge node.
//!
//! | Module | Runs as | Purpose |
//! |---|---|---|
//! | [`agent`] | A DaemonSet's pod | Keeps the tunnel open, approves pod replacements and serves the local API |
//! | [`kubelet_proxy`] | An optional static pod | Proxies the API for the kubelet and for some pods, and answers from disk when offline |
//! | [`node_setup`] | A Job and a short-lived static pod | Checks a node, and installs or removes the kubelet proxy |
//! | [`kubeconfig`] | Part of the kubelet proxy and node setup | Reads and rewrites the kubelet's kubeconfig |
//! | [`offline_api`] | Part of the kubelet proxy | Decides which pods read the API through it |
//! | [`name_servers`] | Part of the kubelet proxy and node setup | Gives pods a name server after a boot with no link |
//! | [`proxy_status`], [`site_file`], [`summary_socket`], [`pod_state`] | Shared | What the components on a node tell each other |
//! | [`store`] | Part of the kubelet proxy | Keeps its objects on disk |
//!
//! An edge node can lose power at any instant, and can stay offline across several releases of Holdfast. Every file
//! name and file format in these modules is therefore a compatibility promise.

pub mod agent;
pub(crate) mod kubeconfig;
pub mod kubelet_proxy;
mod name_servers;
pub mod node_setup;
pub mod offline_api;
pub mod pod_state;
pub mod proxy_status;
pub(crate) mod site_file;
pub(crate) mod store;
mod summary_socket;

/// The loopback port at which the kubelet reaches the kubelet proxy.
const KUBELET_PROXY_PORT: u16 = 10269;
/// The loopback port of the kubelet proxy's metrics and probes, which the agent and node setup call too.
const KUBELET_PROXY_METRICS_PORT: u16 = 10270;
