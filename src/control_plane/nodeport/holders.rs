//! The Services that hold NodePorts now, as far as this replica's watch has reported.
//!
//! With these, a review of a deletion needs no request to confirm its ports. The watch also shows each replica every
//! release, including those that another replica reviewed, or that none did.

use std::collections::HashMap;

use k8s_openapi::api::core::v1::Service;
use kube::ResourceExt;

use super::record::ServiceKey;
use super::{Spec, releases_ports};
use crate::k8s::{ResourceVersion, Update};
use crate::keys::service::KEEP_NODE_PORTS;
use crate::parse::parse_boolean;

/// One version of a Service, reduced to its NodePorts.
#[derive(Clone)]
pub(super) struct Holder {
    pub key: ServiceKey,
    pub version: ResourceVersion,
    pub spec: Spec,
    pub opts_out: bool,
}

impl From<Service> for Holder {
    fn from(service: Service) -> Self {
        let keeps_node_ports = service.annotations().get(KEEP_NODE_PORTS).and_then(|value| parse_boolean(value));
        Self {
            key: ServiceKey::new(&service.namespace().unwrap_or_default(), &service.name_any()),
            version: ResourceVersion::of(&service.metadata),
            opts_out: keeps_node_ports == Some(false),
            spec: Spec::with_only_node_ports(service.spec.unwrap_or_default()),
        }
    }
}

/// The size of the cluster's NodePort range bounds this.
#[derive(Default)]
pub(super) struct Holders {
    by_key: HashMap<ServiceKey, Holder>,
    /// The Service that was last seen with each NodePort.
    by_node_port: HashMap<i32, ServiceKey>,
    pub is_synced: bool,
}

impl Holders {
    pub fn get(&self, key: &ServiceKey) -> Option<&Holder> {
        self.by_key.get(key)
    }

    pub fn is_held_by_another(&self, node_port: i32, key: &ServiceKey) -> bool {
        self.by_node_port.get(&node_port).is_some_and(|holder| holder != key)
    }

    /// Returns the Services that have released ports by this change, as they were before it.
    pub fn apply(&mut self, update: Update<Holder>) -> Vec<Holder> {
        match update {
            Update::Applied(service) => self.replace(&service.key.clone(), Some(service)).into_iter().collect(),
            Update::Deleted(service) => self.replace(&service.key, None).into_iter().collect(),
            Update::Listed(services) => {
                self.is_synced = true;
                let mut listed: HashMap<_, _> = self.by_key.keys().map(|key| (key.clone(), None)).collect();
                listed.extend(services.into_iter().map(|service| (service.key.clone(), Some(service))));
                listed.into_iter().filter_map(|(key, service)| self.replace(&key, service)).collect()
            }
        }
    }

    fn replace(&mut self, key: &ServiceKey, new: Option<Holder>) -> Option<Holder> {
        let old = self.by_key.remove(key);
        for node_port in old.iter().flat_map(|old| old.spec.held_ports()) {
            if !self.is_held_by_another(node_port, key) {
                self.by_node_port.remove(&node_port);
            }
        }

        // As in a review, the newest state of the Service says whether it opts out.
        let released = old.filter(|old| {
            !new.as_ref().unwrap_or(old).opts_out && releases_ports(&old.spec, new.as_ref().map(|new| &new.spec))
        });

        if let Some(new) = new.filter(|new| new.spec.held_ports().next().is_some()) {
            self.by_node_port.extend(new.spec.held_ports().map(|node_port| (node_port, key.clone())));
            self.by_key.insert(key.clone(), new);
        }
        released
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn holder(name: &str, node_port: Option<i32>, keeps_node_ports: &str) -> Holder {
        let service_type = if node_port.is_some() { "NodePort" } else { "ClusterIP" };
        let service = json!({
            "metadata": {"namespace": "shop", "name": name, "annotations": {KEEP_NODE_PORTS: keeps_node_ports}},
            "spec": {"type": service_type, "ports": [{"port": 80, "nodePort": node_port}]},
        });
        serde_json::from_value::<Service>(service).unwrap().into()
    }

    #[test]
    fn deletion_change_of_type_and_absence_from_a_list_each_release_ports() {
        let mut holders = Holders::default();
        let mut released_by = |update| -> Vec<i32> {
            holders.apply(update).iter().flat_map(|released| released.spec.held_ports()).collect()
        };
        let [a, b, c] = [("a", 30001), ("b", 30002), ("c", 30003)].map(|(name, port)| holder(name, Some(port), "true"));
        let opted_out = holder("d", Some(30004), "false");

        assert_eq!(released_by(Update::Listed(vec![a.clone(), b, c.clone(), opted_out])), [0; 0]);
        assert_eq!(released_by(Update::Applied(c)), [0; 0]);
        assert_eq!(released_by(Update::Deleted(a)), [30001]);
        assert_eq!(released_by(Update::Applied(holder("b", None, "true"))), [30002]);
        assert_eq!(released_by(Update::Listed(vec![holder("e", Some(30003), "true")])), [30003]);

        let c = ServiceKey::new("shop", "c");
        assert_eq!([30001, 30003, 30004].map(|port| holders.is_held_by_another(port, &c)), [false, true, false]);
    }
}
