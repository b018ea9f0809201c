//! Access to the Kubernetes API, shared by the servers, the gateway and the command line.
//!
//! This file builds the client and interprets its errors. The other files are:
//!
//! | File | Purpose |
//! |---|---|
//! | `sanitize` | Replacing the values in a response that the parser would reject |
//! | `watches` | Watches that survive outages of the API server |
//! | `cache`, `notifier` | The informer cache of Nodes, DaemonSets and Pods, and its change notifications |
//! | `node`, `pod` | [`NodeInfo`] and [`PodInfo`], the parts of those objects that Holdfast reads |
//! | `crash` | Which exits of a container are crashes |
//! | `node_role` | The definition of an edge node, a cloud node and an unclassified node |
//! | `node_record` | What Holdfast remembers about a node beyond the life of its Node |
//! | `site` | The nodes that share a LAN |
//! | `site_slices` | What a node is told about the EndpointSlices that it does not watch |
//! | `heartbeat` | The label of a node on a metered link |
//! | `toleration` | Toleration matching and eviction delays |
//! | `leader`, `replicas` | Leader election and replica discovery, both through Leases |
//! | `events` | Writing Kubernetes Events |
//! | `status_error` | An API error that Holdfast returns to its own callers |
//! | `ids` | Distinct types for names, UIDs, revisions and resource versions |
//! | `backoff`, `restart` | Delays between retries, and restarting a controller that has stopped |

mod backoff;
mod cache;
mod crash;
pub mod events;
pub mod heartbeat;
mod ids;
pub mod leader;
mod node;
pub mod node_record;
mod node_role;
mod notifier;
mod pod;
pub mod replicas;
mod restart;
pub mod sanitize;
pub mod site;
pub mod site_slices;
mod status_error;
mod toleration;
mod watches;

use std::time::Duration;

use anyhow::Context;
use kube::api::PatchParams;
use kube::client::ClientBuilder;
use kube::core::NamespaceResourceScope;
use kube::{Api, Client, Config, Resource};
use tower::timeout::TimeoutLayer;
use tower::util::MapResponseLayer;

pub use self::backoff::Backoff;
pub use self::cache::InformerCache;
pub use self::crash::Crash;
pub use self::ids::{NodeName, ResourceVersion, Revision, Uid};
pub use self::node::NodeInfo;
pub use self::node_role::NodeRole;
pub use self::notifier::KeyedNotifier;
pub use self::pod::{ContainerInfo, PodInfo, has_finished, pod_network_ips};
#[cfg(test)]
pub use self::pod::{StoredUpgradeState, StuckReason};
pub use self::restart::keep_running;
pub use self::status_error::StatusError;
pub use self::toleration::{EvictionDelay, OFFLINE_TAINTS, eviction_delays, first_toleration, tolerates};
pub use self::watches::{Update, watch_all, watch_one, watch_one_mapped};

/// How long the API server may take to send its response headers. Without a limit, a connection that has died without
/// a reset would block the caller indefinitely.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(15);

/// Builds a client that times requests out, never retries them, and can read any object.
pub fn client(mut config: Config) -> anyhow::Result<Client> {
    // Each caller decides whether to retry. A pod deletion that was retried automatically could be sent after the
    // agent's approval of it had expired.
    config.default_retry = false;

    let builder = ClientBuilder::try_from(config).context("cannot use the cluster's credentials")?;
    std::sync::LazyLock::force(&sanitize::UNREADABLE_FIELDS);
    let builder = builder.with_layer(&MapResponseLayer::new(sanitize::response));
    Ok(builder.with_layer(&TimeoutLayer::new(RESPONSE_TIMEOUT)).build())
}

/// The API for the objects of kind `K` in one namespace, or in all.
pub fn scoped_api<K>(client: &Client, namespace: Option<&str>) -> Api<K>
where
    K: Resource<DynamicType = (), Scope = NamespaceResourceScope>,
{
    match namespace {
        Some(namespace) => Api::namespaced(client.clone(), namespace),
        None => Api::all(client.clone()),
    }
}

/// Writes YAML that keeps a long value on the line of its key, as kubeadm does, so that it can be edited with `sed`.
pub fn to_yaml(value: &impl serde::Serialize) -> anyhow::Result<String> {
    let options = serde_saphyr::ser_options! { folded_wrap_chars: usize::MAX };
    Ok(serde_saphyr::to_string_with_options(value, options)?)
}

/// Patch parameters that name the servers as the field manager.
pub fn patch_params() -> PatchParams {
    PatchParams::apply(crate::keys::FIELD_MANAGER)
}

/// The HTTP status with which the API server rejected a request, or `None` if the request failed in another way.
pub fn status_code(error: &kube::Error) -> Option<u16> {
    match error {
        kube::Error::Api(status) => Some(status.code),
        _ => None,
    }
}

/// Whether a call failed because another writer had changed or deleted the object first.
pub fn is_lost_race(error: &kube::Error) -> bool {
    matches!(status_code(error), Some(404 | 409))
}

/// Formats an error for a person: the API server's own message if it rejected the request, and otherwise the chain of
/// causes.
pub fn describe_error(error: kube::Error) -> String {
    match error {
        kube::Error::Api(status) => status.message,
        other => format!("{:#}", anyhow::Error::new(other)),
    }
}

/// Like [`describe_error`], for an error that may or may not come from the Kubernetes client.
pub fn describe_any(error: anyhow::Error) -> String {
    match error.downcast::<kube::Error>() {
        Ok(kube_error) => describe_error(kube_error),
        Err(other) => format!("{other:#}"),
    }
}

/// Treats "not found" as success, for a request that has nothing left to do once its object is gone.
pub fn ignore_not_found<T>(result: kube::Result<T>) -> kube::Result<()> {
    match result {
        Ok(_) => Ok(()),
        Err(error) if status_code(&error) == Some(404) => Ok(()),
        Err(error) => Err(error),
    }
}
