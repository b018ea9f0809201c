//! The members of each site, so that the cost of a change to a node depends on the size of its site alone.

use std::collections::{BTreeMap, HashMap};

use crate::k8s::site::{Neighbour, Site};
use crate::k8s::{NodeInfo, NodeName};

#[derive(Default)]
pub struct SiteIndex(HashMap<String, BTreeMap<NodeName, Neighbour>>);

impl SiteIndex {
    pub fn of<'a>(nodes: impl IntoIterator<Item = &'a NodeInfo>) -> Self {
        let mut index = Self::default();
        for node in nodes {
            if let Some(site) = node.site() {
                index.0.entry(site).or_default().insert(node.name.clone(), node.into());
            }
        }
        index
    }

    /// Replaces the `old` state of one node with the `new`, and returns the nodes whose [`Site`] may have changed.
    pub fn update(&mut self, old: Option<&NodeInfo>, new: Option<&NodeInfo>) -> Vec<NodeName> {
        let membership = |node: &NodeInfo| Some((node.site()?, Neighbour::from(node)));
        let (old, new) = (old.and_then(membership), new.and_then(membership));
        if old == new {
            return Vec::new();
        }

        let mut affected = Vec::new();
        if let Some((site, member)) = old
            && let Some(members) = self.0.get_mut(&site)
        {
            affected.extend(members.keys().cloned());
            members.remove(&member.name);
            if members.is_empty() {
                self.0.remove(&site);
            }
        }
        if let Some((site, member)) = new {
            let members = self.0.entry(site).or_default();
            members.insert(member.name.clone(), member);
            affected.extend(members.keys().cloned());
        }
        affected
    }

    pub fn site_of(&self, node: &NodeInfo) -> Site {
        let Some(name) = node.site() else { return Site::default() };
        let members = self.0.get(&name).into_iter().flat_map(BTreeMap::values);
        Site { name, neighbours: members.filter(|member| member.name != node.name).cloned().collect() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::keys;

    fn node(name: &str, site: &str, address: &str) -> NodeInfo {
        let labels = [(keys::node::SITE.to_owned(), site.to_owned())].into();
        NodeInfo { name: name.into(), labels, internal_ips: vec![address.parse().unwrap()], ..Default::default() }
    }

    #[test]
    fn node_that_moves_changes_both_sites_and_no_other() {
        let [a, b, c, d] = [("a", "east"), ("b", "East"), ("c", "west"), ("d", "north")]
            .map(|(name, site)| node(name, site, "192.168.0.1"));
        let mut index = SiteIndex::of([&a, &b, &c, &d]);
        assert_eq!(index.site_of(&a).neighbours, [Neighbour::from(&b)]);
        assert!(index.update(Some(&b), Some(&NodeInfo { ready: true, ..b.clone() })).is_empty());

        let moved = node("b", "west", "169.254.0.9");
        assert_eq!(index.update(Some(&b), Some(&moved)), ["a", "b", "b", "c"].map(NodeName::from));
        assert!(index.site_of(&a).neighbours.is_empty());
        assert!(index.site_of(&c).neighbours[0].addresses.is_empty(), "a link-local address is never dialled");
        assert_eq!(index.site_of(&node("e", "", "192.168.0.1")), Site::default());
    }
}
