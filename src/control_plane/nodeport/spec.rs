//! The fields of a Service's spec that affect its NodePorts, with Kubernetes' defaults applied when they are read.
//!
//! These types are parsed from admission reviews, and `record` stores them, so their field names must not change.

use k8s_openapi::api::core::v1::{ServicePort, ServiceSpec};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use serde::de::{Error, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};

/// More than fit into a review from kube-apiserver. A forged review could otherwise list half a million short ones.
const MAX_PORTS: usize = 50_000;

/// A subset of `ServiceSpec`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Spec {
    #[serde(rename = "type")]
    pub(super) service_type: Option<String>,
    #[serde(default, deserialize_with = "deserialize_ports")]
    pub(super) ports: Option<Vec<Port>>,
    pub(super) allocate_load_balancer_node_ports: Option<bool>,
    pub(super) external_traffic_policy: Option<String>,
    pub(super) health_check_node_port: Option<i32>,
}

/// A subset of `ServicePort`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Port {
    pub name: Option<String>,
    pub protocol: Option<String>,
    pub port: i32,
    pub target_port: Option<IntOrString>,
    pub node_port: Option<i32>,
}

impl Port {
    pub fn name(&self) -> &str {
        self.name.as_deref().unwrap_or("")
    }

    pub fn protocol(&self) -> &str {
        self.protocol.as_deref().unwrap_or("TCP")
    }

    /// As in Kubernetes, zero means that none is set.
    pub fn node_port(&self) -> Option<i32> {
        self.node_port.filter(|port| *port != 0)
    }
}

impl Spec {
    /// Leaves out the ports that have no NodePort, since they have nothing to give back.
    pub(super) fn with_only_node_ports(spec: ServiceSpec) -> Self {
        let convert = |ServicePort { name, protocol, port, target_port, node_port, .. }| Port {
            name,
            protocol,
            port,
            target_port,
            node_port,
        };
        let ports = spec.ports.into_iter().flatten().map(convert).filter(|port| port.node_port().is_some());
        Self {
            service_type: spec.type_,
            ports: Some(ports.collect()),
            allocate_load_balancer_node_ports: spec.allocate_load_balancer_node_ports,
            external_traffic_policy: spec.external_traffic_policy,
            health_check_node_port: spec.health_check_node_port,
        }
    }

    /// Roughly the memory that the ports take, apart from the text in them.
    pub fn memory_size(&self) -> usize {
        2 * size_of_val(self.ports())
    }

    /// The NodePorts, including the health check's.
    pub(super) fn held_ports(&self) -> impl Iterator<Item = i32> {
        self.ports().iter().filter_map(Port::node_port).chain(self.health_check_port())
    }

    pub(super) fn ports(&self) -> &[Port] {
        self.ports.as_deref().unwrap_or_default()
    }

    /// Whether Kubernetes allocates a NodePort for each port that has none.
    pub(super) fn allocates_node_ports(&self) -> bool {
        match self.service_type.as_deref() {
            Some("NodePort") => true,
            Some("LoadBalancer") => self.allocate_load_balancer_node_ports != Some(false),
            _ => false,
        }
    }

    pub(super) fn has_node_ports(&self) -> bool {
        self.ports().iter().any(|port| port.node_port().is_some())
    }

    /// Whether Kubernetes would allocate at least one NodePort for this spec.
    pub(super) fn lacks_a_node_port(&self) -> bool {
        self.allocates_node_ports() && self.ports().iter().any(|port| port.node_port().is_none())
    }

    pub(super) fn health_check_port(&self) -> Option<i32> {
        self.health_check_node_port.filter(|port| *port != 0)
    }

    pub(super) fn needs_health_check_port(&self) -> bool {
        let is_load_balancer = self.service_type.as_deref() == Some("LoadBalancer");
        is_load_balancer && self.external_traffic_policy.as_deref() == Some("Local")
    }

    /// Whether Kubernetes would allocate a health check port for this spec.
    pub(super) fn lacks_health_check_port(&self) -> bool {
        self.needs_health_check_port() && self.health_check_port().is_none()
    }
}

/// Reads an optional list of up to [`MAX_PORTS`] ports.
fn deserialize_ports<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Vec<Port>>, D::Error> {
    struct PortsVisitor;

    impl<'de> Visitor<'de> for PortsVisitor {
        type Value = Option<Vec<Port>>;

        fn expecting(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
            formatter.write_str("a list of ports")
        }

        fn visit_unit<E>(self) -> Result<Self::Value, E> {
            Ok(None)
        }

        fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Self::Value, A::Error> {
            let mut ports = Vec::new();
            while let Some(port) = items.next_element()? {
                if ports.len() == MAX_PORTS {
                    return Err(A::Error::custom(format!("a Service has more than {MAX_PORTS} ports")));
                }
                ports.push(port);
            }
            Ok(Some(ports))
        }
    }

    deserializer.deserialize_any(PortsVisitor)
}
