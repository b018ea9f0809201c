//! The settings of Services that change how their EndpointSlices are rewritten. This module does no I/O.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::keys::service::{OPENYURT_NODE_POOL, OPENYURT_TOPOLOGY, TOPOLOGY, TOPOLOGY_SITE};
use crate::parse::normalize;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ServicePolicy {
    pub stays_in_site: bool,
    pub publishes_not_ready: bool,
}

impl ServicePolicy {
    pub fn of(service: &Value) -> Self {
        let annotation = |key: &str| service["metadata"]["annotations"][key].as_str().map(normalize);
        let label = service["metadata"]["labels"][TOPOLOGY].as_str().map(normalize);
        Self {
            stays_in_site: [label, annotation(TOPOLOGY)].contains(&Some(TOPOLOGY_SITE.into()))
                || annotation(OPENYURT_TOPOLOGY).as_deref() == Some(OPENYURT_NODE_POOL),
            publishes_not_ready: service["spec"]["publishNotReadyAddresses"] == true,
        }
    }
}

/// It has only the Services whose policy is not the default, by `NAMESPACE/NAME`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ServicePolicies(BTreeMap<String, ServicePolicy>);

impl ServicePolicies {
    pub fn get(&self, name: &str) -> ServicePolicy {
        self.0.get(name).copied().unwrap_or_default()
    }

    pub fn set(&mut self, name: &str, policy: ServicePolicy) {
        if policy == ServicePolicy::default() {
            self.0.remove(name);
        } else {
            self.0.insert(name.to_owned(), policy);
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn either_annotation_keeps_a_service_in_its_site_however_it_is_typed() {
        for (key, value, expected) in [
            (TOPOLOGY, " Site\n", true),
            (OPENYURT_TOPOLOGY, "openyurt.io/nodepool", true),
            (OPENYURT_TOPOLOGY, "kubernetes.io/zone", false),
            (TOPOLOGY, "", false),
        ] {
            let service = json!({"metadata": {"annotations": {key: value}}});
            assert_eq!(ServicePolicy::of(&service).stays_in_site, expected, "{key}: {value}");
        }
        assert!(ServicePolicy::of(&json!({"metadata": {"labels": {TOPOLOGY: "Site"}}})).stays_in_site);
    }
}
