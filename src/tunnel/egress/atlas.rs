//! Decides whose address a target is. Pure.
//!
//! An edge node's kubelet writes its own addresses, so everything else that is known to have one beats its claim.

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;

use ipnet::IpNet;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Node;

use crate::cluster::{NodeFacts, NodeName, Uid, Update};

/// A Node, as far as routing goes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Place {
    pub name: NodeName,
    pub edge: bool,
    pub kubelet_port: u16,
    pub not_ready_since: Option<Timestamp>,
    /// Its addresses and further names, as a parsed target spells them.
    hosts: Vec<String>,
    internal_ip: Option<IpAddr>,
    pod_ranges: Vec<IpNet>,
}

impl From<Node> for Place {
    fn from(node: Node) -> Self {
        let addresses = node.status.iter().flat_map(|status| &status.addresses).flatten();
        let claimed: Vec<_> =
            addresses.map(|address| address.address.trim_end_matches('.').to_ascii_lowercase()).collect();
        let ranges = node
            .spec
            .iter()
            .flat_map(|spec| &spec.pod_cidrs)
            .flatten()
            .filter_map(|range| range.parse().ok())
            .collect();
        let NodeFacts { name, edge, ready, since, kubelet_port, internal_ips, .. } = node.into();
        let stem = |host: &str| host.split('.').next().map(str::to_owned);
        let believed = |host: String| match host.parse::<IpAddr>().map(|ip| ip.to_canonical()) {
            Ok(ip) => (!ip.is_loopback() && !ip.is_unspecified()).then(|| ip.to_string()),
            // Or an edge node could claim any name that kube-apiserver dials.
            Err(_) => (!edge || (stem(&host) == stem(name.as_str()) && !host.contains(".svc"))).then_some(host),
        };
        Self {
            hosts: claimed.into_iter().filter_map(believed).collect(),
            internal_ip: internal_ips.first().copied(),
            pod_ranges: if edge { Vec::new() } else { ranges },
            not_ready_since: (!ready).then_some(since),
            name,
            edge,
            kubelet_port,
        }
    }
}

#[derive(Debug, PartialEq)]
pub enum Route {
    /// With an address if the target is a cloud node's name, which DNS may not know.
    Direct(Option<IpAddr>),
    Edge(Place),
    Ambiguous(Vec<NodeName>),
}

/// The addresses of pods, or of Services.
#[derive(Default)]
pub struct Holders {
    by_object: HashMap<Uid, Vec<IpAddr>>,
    counts: HashMap<IpAddr, usize>,
    listed: bool,
}

impl Holders {
    pub fn update(&mut self, update: Update<(Uid, Vec<IpAddr>)>) {
        match update {
            Update::All(all) => {
                *self = Self { listed: true, ..Self::default() };
                all.into_iter().for_each(|(uid, ips)| self.set(uid, ips));
            }
            Update::Put((uid, ips)) => self.set(uid, ips),
            Update::Gone((uid, _)) => self.set(uid, Vec::new()),
        }
    }

    fn set(&mut self, uid: Uid, ips: Vec<IpAddr>) {
        for old in self.by_object.remove(&uid).into_iter().flatten() {
            if let Some(count) = self.counts.remove(&old).filter(|count| *count > 1) {
                self.counts.insert(old, count - 1);
            }
        }
        ips.iter().for_each(|ip| *self.counts.entry(*ip).or_default() += 1);
        if !ips.is_empty() {
            self.by_object.insert(uid, ips);
        }
    }
}

#[derive(Default)]
pub struct Atlas {
    pub pods: Holders,
    pub services: Holders,
    /// Ranges that the operator named as never an edge node's.
    pub direct: Vec<IpNet>,
    places: HashMap<NodeName, Place>,
    claims: HashMap<String, BTreeSet<NodeName>>,
    pod_ranges: HashMap<NodeName, Vec<IpNet>>,
}

impl Atlas {
    pub fn update_nodes(&mut self, update: Update<Place>) {
        match update {
            Update::All(all) => {
                (self.places, self.claims, self.pod_ranges) = Default::default();
                all.into_iter().for_each(|place| self.add(place));
            }
            Update::Put(place) => {
                self.remove(&place.name);
                self.add(place);
            }
            Update::Gone(place) => self.remove(&place.name),
        }
    }

    fn add(&mut self, place: Place) {
        for host in &place.hosts {
            self.claims.entry(host.clone()).or_default().insert(place.name.clone());
        }
        if !place.pod_ranges.is_empty() {
            self.pod_ranges.insert(place.name.clone(), place.pod_ranges.clone());
        }
        self.places.insert(place.name.clone(), place);
    }

    fn remove(&mut self, name: &NodeName) {
        self.pod_ranges.remove(name);
        for host in self.places.remove(name).into_iter().flat_map(|place| place.hosts) {
            if self.claims.get_mut(&host).is_some_and(|nodes| nodes.remove(name) && nodes.is_empty()) {
                self.claims.remove(&host);
            }
        }
    }

    pub fn route(&self, host: &str) -> Route {
        let ip = host.parse::<IpAddr>().ok();
        let by_name = self.places.get(&host.into());
        let claimants = self.claims.get(host).into_iter().flatten().filter_map(|name| self.places.get(name));
        if let Some(cloud) = by_name.into_iter().chain(claimants.clone()).find(|place| !place.edge) {
            return Route::Direct(cloud.internal_ip.filter(|_| ip.is_none()));
        }
        let claimants: Vec<_> = by_name.map_or_else(|| claimants.collect(), |place| vec![place]);
        match claimants[..] {
            [] => Route::Direct(None),
            _ if ip.is_some_and(|ip| self.may_be_anothers(ip)) => Route::Direct(None),
            [place] => Route::Edge(place.clone()),
            _ => Route::Ambiguous(claimants.iter().map(|place| place.name.clone()).collect()),
        }
    }

    fn may_be_anothers(&self, ip: IpAddr) -> bool {
        [&self.pods, &self.services].iter().any(|holders| !holders.listed || holders.counts.contains_key(&ip))
            || self.pod_ranges.values().flatten().chain(&self.direct).any(|range| range.contains(&ip))
    }

    /// The addresses that are not dialled directly.
    pub fn edge_addresses(&self) -> BTreeSet<IpAddr> {
        let routed = self.claims.keys().filter(|host| !matches!(self.route(host), Route::Direct(_)));
        routed.filter_map(|host| host.parse().ok()).collect()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn place(name: &str, addresses: &[&str], pods: &str) -> Place {
        let addresses: Vec<_> =
            addresses.iter().map(|address| json!({"type": "InternalIP", "address": address})).collect();
        let labels = json!({crate::keys::node::EDGE: name.starts_with("edge").to_string()});
        let node = json!({"metadata": {"name": name, "labels": labels}, "spec": {"podCIDRs": [pods]}, "status": {"addresses": addresses}});
        serde_json::from_value::<Node>(node).unwrap().into()
    }

    fn atlas(edges: Vec<Place>) -> Atlas {
        let mut atlas = Atlas { direct: vec!["172.16.0.0/12".parse().unwrap()], ..Default::default() };
        atlas.update_nodes(Update::All(edges));
        atlas.update_nodes(Update::Put(place("cloud", &["10.0.0.1", "cloud.internal"], "10.244.1.0/24")));
        atlas.pods.update(Update::All(vec![("pod".into(), vec!["10.9.0.1".parse().unwrap()])]));
        atlas.services.update(Update::All(vec![("service".into(), vec!["10.96.0.1".parse().unwrap()])]));
        atlas
    }

    fn owner(atlas: &Atlas, host: &str) -> String {
        match atlas.route(host) {
            Route::Direct(ip) => ip.map_or("direct".into(), |ip| ip.to_string()),
            Route::Edge(place) => place.name.to_string(),
            Route::Ambiguous(nodes) => format!("{} nodes", nodes.len()),
        }
    }

    #[test]
    fn shared_address_is_ambiguous_until_one_leaves_and_names_are_not() {
        let second = place("edge-2", &["192.168.1.2", "FD00:0::2"], "");
        let mut atlas = atlas(vec![place("edge-1", &["192.168.1.2", "Edge-1.shop."], ""), second.clone()]);
        let hosts = ["192.168.1.2", "edge-1", "edge-1.shop", "fd00::2", "cloud", "elsewhere"];
        assert_eq!(
            hosts.map(|host| owner(&atlas, host)),
            ["2 nodes", "edge-1", "edge-1", "edge-2", "10.0.0.1", "direct"]
        );
        atlas.update_nodes(Update::Gone(second));
        assert_eq!(owner(&atlas, "192.168.1.2"), "edge-1");
    }

    #[test]
    fn edge_nodes_claim_takes_nothing_from_anybody_else() {
        let hosts = [
            "10.0.0.1",
            "cloud",
            "cloud.internal",
            "10.244.1.7",
            "10.9.0.1",
            "10.96.0.1",
            "172.16.0.1",
            "127.0.0.1",
            "edge-1",
            "api.example",
            "edge-thief.shop.svc",
        ];
        let honest = place("edge-1", &["192.168.1.2"], "");
        let (before, after) =
            (atlas(vec![honest.clone()]), atlas(vec![honest, place("edge-thief", &hosts, "0.0.0.0/0")]));
        assert_eq!(hosts.map(|host| owner(&after, host)), hosts.map(|host| owner(&before, host)));
        assert_eq!(after.edge_addresses(), BTreeSet::from(["192.168.1.2".parse().unwrap()]));
    }

    #[test]
    fn address_is_nobodys_until_pods_are_known_and_free_once_its_last_pod_is_gone() {
        let mut atlas = atlas(vec![place("edge-1", &["10.9.0.1"], "")]);
        let pod = |uid: &str| (uid.into(), vec!["10.9.0.1".parse().unwrap()]);
        let owners = [Update::Put(pod("other")), Update::Gone(pod("pod")), Update::Gone(pod("other"))].map(|update| {
            atlas.pods.update(update);
            owner(&atlas, "10.9.0.1")
        });
        assert_eq!(owners, ["direct", "direct", "edge-1"]);
        atlas.pods = Holders::default();
        assert_eq!(owner(&atlas, "10.9.0.1"), "direct");
    }
}
