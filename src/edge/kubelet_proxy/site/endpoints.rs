//! Rewrites an EndpointSlice so that it is true on this node. This module does no I/O.
//!
//! The slice still decides which pods belong to a Service, and on which node each of them is. A node is believed only
//! about the address and the readiness of the pods that the slice puts on it.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use memchr::memmem::Finder;
use serde_json::{Value, json};

use super::services::{ServicePolicies, ServicePolicy};
use crate::edge::pod_state::{PodState, PodStates};
use crate::k8s::site::is_routable;
use crate::k8s::{NodeName, Uid};
use crate::keys::{self, label};

pub const SERVICE_NAME_LABEL: &str = "kubernetes.io/service-name";

/// Everything that this node knows better than the cluster does, at one moment.
#[derive(Debug, Default, PartialEq)]
pub struct SiteView {
    pub node: NodeName,
    pub is_online: bool,
    /// This node and its neighbours.
    pub members: BTreeMap<NodeName, Member>,
    pub dns_pods: Vec<DnsPod>,
    pub services: Arc<ServicePolicies>,
}

/// What to believe about the pods of one node of the site.
#[derive(Clone, Debug, PartialEq)]
pub struct Member {
    /// For a slice that kube-apiserver keeps up to date.
    pub online: Source,
    pub offline: Source,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Source {
    /// The node's own report. A pod that is not in it is not running.
    Report(Arc<PodStates>),
    /// The last report of a node that has stopped sending them. The slice is believed about pods that are not in it.
    EarlierReport(Arc<PodStates>),
    Slice,
    /// None of the node's pods gets traffic.
    Nothing,
}

#[derive(Clone, Debug, PartialEq)]
pub struct DnsPod {
    pub name: String,
    pub uid: Uid,
    pub addresses: Vec<IpAddr>,
    pub ports: Vec<Value>,
}

#[derive(Clone, Copy, PartialEq)]
enum Family {
    Ipv4,
    Ipv6,
}

impl Family {
    fn find(self, addresses: &[IpAddr]) -> Option<IpAddr> {
        addresses.iter().copied().find(|address| address.is_ipv4() == (self == Self::Ipv4) && is_routable(address))
    }
}

/// What the endpoints of one slice have in common.
struct SliceInfo {
    family: Family,
    policy: ServicePolicy,
    is_online: bool,
}

impl SiteView {
    /// `is_current` is false for a slice that has not been listed from kube-apiserver since it was read from disk.
    pub fn rewrite(&self, slice: &mut Value, is_current: bool) {
        let family = match slice["addressType"].as_str() {
            Some("IPv4") => Family::Ipv4,
            Some("IPv6") => Family::Ipv6,
            _ => return,
        };
        if self.point_at_local_dns(slice, family) {
            return;
        }

        let metadata = &slice["metadata"];
        let namespace = metadata["namespace"].as_str().unwrap_or_default();
        let service = metadata["labels"][SERVICE_NAME_LABEL].as_str().unwrap_or_default();
        let mut policy = self.services.get(&format!("{namespace}/{service}"));
        // The copy of such a slice is not kept up to date with the other sites.
        policy.stays_in_site |= is_site_local(slice);
        let info = SliceInfo { family, policy, is_online: self.is_online && is_current };

        if let Some(Value::Array(endpoints)) = slice.get_mut("endpoints") {
            endpoints.retain_mut(|endpoint| self.correct(endpoint, &info));
        }
    }

    /// How many of the slice's endpoints are on this node and its neighbours.
    pub fn count_site_endpoints(&self, slice: &Value) -> usize {
        let nodes =
            slice["endpoints"].as_array().into_iter().flatten().filter_map(|endpoint| endpoint["nodeName"].as_str());
        nodes.filter(|node| self.members.contains_key(&NodeName::from(*node))).count()
    }

    /// Returns a quick test of a slice's compact JSON. If that is false, this view rewrites it as `earlier` did.
    ///
    /// Most changes of the view concern only the site's own pods, and most slices have none of those.
    pub fn may_change_since(&self, earlier: &Self) -> impl Fn(&[u8]) -> bool {
        let affects_all = self.is_online != earlier.is_online
            || self.services != earlier.services
            || !self.members.keys().eq(earlier.members.keys());

        let names = self.members.keys().map(NodeName::as_str).chain([label::CLUSTER_DNS.1]);
        let finders: Vec<_> = names.map(|name| Finder::new(&format!("\"{name}\"")).into_owned()).collect();
        move |json| affects_all || finders.iter().any(|finder| finder.find(json).is_some())
    }

    /// Returns false if the endpoint must get no traffic at all.
    fn correct(&self, endpoint: &mut Value, slice: &SliceInfo) -> bool {
        // An endpoint without a node was written by hand, and may be a device on the LAN.
        let Some(node) = endpoint["nodeName"].as_str().map(NodeName::from) else { return !slice.policy.stays_in_site };
        let Some(member) = self.members.get(&node) else { return slice.is_online && !slice.policy.stays_in_site };
        let is_pod = endpoint["targetRef"]["kind"] == "Pod";
        let pod = endpoint["targetRef"]["uid"].as_str().filter(|_| is_pod).map(Uid::from);

        let state = match (if slice.is_online { &member.online } else { &member.offline }, pod) {
            (Source::Nothing, _) => return false,
            (Source::Slice, _) | (_, None) => return true,
            (Source::EarlierReport(states), Some(pod)) if !states.contains_key(&pod) => return true,
            (Source::Report(states) | Source::EarlierReport(states), Some(pod)) => states.get(&pod),
        };
        let Some(state) = state else { return false };
        let Some(address) = slice.family.find(&state.addresses) else { return false };
        if node != self.node && self.is_local_address(&address) {
            return false;
        }

        set_state(endpoint, address, state, slice.policy);
        true
    }

    /// A neighbour must not be able to send its Services' traffic to one of this node's pods.
    fn is_local_address(&self, address: &IpAddr) -> bool {
        let Some(Member { online: Source::Report(own), .. }) = self.members.get(&self.node) else { return false };
        own.values().any(|state| state.addresses.contains(address))
    }

    /// If this is a slice of the cluster's DNS Service, makes this node's own DNS pods its only endpoints.
    fn point_at_local_dns(&self, slice: &mut Value, family: Family) -> bool {
        if !is_cluster_dns(slice) {
            return false;
        }

        let to_endpoint = |pod: &DnsPod| {
            Some(json!({
                "addresses": [family.find(&pod.addresses)?],
                "conditions": {"ready": true, "serving": true, "terminating": false},
                "nodeName": self.node,
                "targetRef": {"kind": "Pod", "namespace": keys::KUBE_SYSTEM, "name": pod.name, "uid": pod.uid},
            }))
        };
        let endpoints: Vec<_> = self.dns_pods.iter().filter_map(to_endpoint).collect();
        if endpoints.is_empty() {
            return false;
        }

        slice["endpoints"] = endpoints.into();
        // The slice of a Service that has no pods has no ports either.
        if slice["ports"].as_array().is_none_or(Vec::is_empty) {
            slice["ports"] = json!(self.dns_pods[0].ports);
        }
        true
    }
}

pub fn is_cluster_dns(slice: &Value) -> bool {
    let (key, value) = label::CLUSTER_DNS;
    slice["metadata"]["namespace"] == keys::KUBE_SYSTEM && slice["metadata"]["labels"][key] == value
}

/// Whether the slice has the label by which the proxy's watch leaves it out.
pub fn is_site_local(slice: &Value) -> bool {
    slice["metadata"]["labels"][keys::service::TOPOLOGY] == keys::service::TOPOLOGY_SITE
}

/// Sets the conditions as the EndpointSlice controller would.
fn set_state(endpoint: &mut Value, address: IpAddr, state: &PodState, policy: ServicePolicy) {
    let is_terminating = endpoint["conditions"]["terminating"] == true;
    let is_ready = policy.publishes_not_ready || (state.ready && !is_terminating);

    endpoint["addresses"] = json!([address]);
    endpoint["conditions"] = json!({"ready": is_ready, "serving": state.ready, "terminating": is_terminating});
}

#[cfg(test)]
mod tests;
