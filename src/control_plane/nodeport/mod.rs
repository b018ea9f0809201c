//! Decides which NodePorts a Service keeps when it is updated, or gets back when it is recreated.
//!
//! When an update leaves `nodePort` empty, Kubernetes 1.21 allocates a new one. Later versions keep the old one, but
//! only for a port of the same name. The admission webhooks use this module to fill the old numbers in:
//!
//! - On an update, [`ports_to_keep`] pairs the new ports with the old ones (see `matching`).
//! - When a Service [releases its ports](releases_ports), as by deletion, [`ReleasedPorts`] records them. If it
//!   [needs ports](needs_ports) again soon, the same pairing is applied to the record.
//!
//! Those decisions are functions of the old and the new [`Spec`]. The other files keep the record:
//!
//! | File | Purpose |
//! |---|---|
//! | `released` | What a review does to record or to restore ports, and how long it may wait |
//! | `record`, `store` | The entries and the room for them; reading and writing their ConfigMap |
//! | `holders` | The Services that hold NodePorts now, from a watch |
//! | `allocator` | Asking kube-apiserver which ports are free |
//! | `batch` | Sharing one request among concurrent reviews |

mod allocator;
mod batch;
mod holders;
mod matching;
mod record;
mod released;
mod spec;
mod store;
#[cfg(test)]
mod tests;

use std::collections::{BTreeSet, HashMap};

pub use self::record::ServiceKey;
pub use self::released::{ReleasedPorts, Restorable};
pub use self::spec::Spec;

/// A NodePort to write into the new Service.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Assignment {
    /// For `spec.ports[index].nodePort`.
    Port { index: usize, node_port: i32 },
    /// For `spec.healthCheckNodePort`.
    HealthCheck { node_port: i32 },
}

impl Assignment {
    fn node_port(&self) -> i32 {
        let (Self::Port { node_port, .. } | Self::HealthCheck { node_port }) = self;
        *node_port
    }
}

/// The NodePorts that `new` should take over from `old`, in the order of its ports, with the health check's last.
pub fn ports_to_keep(old: &Spec, new: &Spec) -> Vec<Assignment> {
    let mut assignments = if new.allocates_node_ports() { matching::match_ports(old, new) } else { Vec::new() };

    if let Some(node_port) = old.health_check_port() {
        let is_used_by_a_port = new.ports().iter().any(|port| port.node_port() == Some(node_port));
        if new.lacks_health_check_port() && !is_used_by_a_port {
            assignments.push(Assignment::HealthCheck { node_port });
        }
    }
    assignments
}

/// Whether a change from `old` to `new` releases a Service's NodePorts or its health check port.
///
/// `new` is `None` if the Service is being deleted.
pub fn releases_ports(old: &Spec, new: Option<&Spec>) -> bool {
    let releases_node_ports = old.has_node_ports() && !new.is_some_and(Spec::allocates_node_ports);
    let releases_health_check = old.health_check_port().is_some() && !new.is_some_and(Spec::needs_health_check_port);
    releases_node_ports || releases_health_check
}

/// Whether `new` needs NodePorts or a health check port, and `old` has none of that kind to keep.
///
/// `old` is `None` if the Service is being created.
pub fn needs_ports(old: Option<&Spec>, new: &Spec) -> bool {
    let needs_node_ports = new.lacks_a_node_port() && !old.is_some_and(Spec::has_node_ports);
    let needs_health_check = new.lacks_health_check_port() && old.and_then(Spec::health_check_port).is_none();
    needs_node_ports || needs_health_check
}

/// The NodePorts that `new` should get back from `released`, an earlier spec of the same Service.
///
/// A kind of port that `old` has is left out, since [`ports_to_keep`] takes it from there.
fn ports_to_restore(released: &Spec, old: Option<&Spec>, new: &Spec) -> Restorable {
    let old_has_node_ports = old.is_some_and(Spec::has_node_ports);
    let old_has_health_check = old.and_then(Spec::health_check_port).is_some();

    // A create fails if two different port numbers share a NodePort, even if their protocols differ.
    let mut port_by_node_port: HashMap<i32, i32> =
        new.ports().iter().filter_map(|port| Some((port.node_port()?, port.port))).collect();

    let mut shared = BTreeSet::new();
    let mut assignments = ports_to_keep(released, new);
    assignments.retain(|assignment| match *assignment {
        Assignment::Port { .. } if old_has_node_ports => false,
        Assignment::Port { index, node_port } => {
            let port = new.ports()[index].port;
            let first_port = *port_by_node_port.entry(node_port).or_insert(port);
            if port != first_port {
                shared.insert(node_port);
            }
            port == first_port
        }
        Assignment::HealthCheck { .. } => !old_has_health_check,
    });
    Restorable { free: assignments, shared, ..Default::default() }
}
