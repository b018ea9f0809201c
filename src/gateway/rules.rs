//! Builds the nftables rules that send connections to the gateway. It does no I/O.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;

use crate::net::tcp::FIREWALL_MARK;

/// After kube-proxy's chains, which have the priority -100, so that nothing changes for Services.
const PRIORITY: i32 = -90;

/// Which connections are redirected.
#[derive(Clone, Default, PartialEq)]
pub struct Rules {
    pub destinations: BTreeSet<IpAddr>,
    pub ports: BTreeSet<u16>,
    /// Connections that this host forwards are redirected only if they come from these addresses. Otherwise any machine
    /// on its network could use it as a way to the edge nodes. The ranges must not overlap.
    pub pod_sources: Vec<IpNet>,
}

impl Rules {
    /// The contents of a table that redirects to `listeners`, of which there is at most one for each IP family.
    pub fn render(&self, listeners: &[SocketAddr]) -> String {
        // The gateway's own direct connections have the mark, and must not come back to it.
        let mut redirects = format!("meta mark {FIREWALL_MARK} return;");
        let mut from_pods = String::new();

        for listener in listeners {
            let family = if listener.is_ipv4() { "ip" } else { "ip6" };
            let is_of_family = |ip: IpAddr| ip.is_ipv4() == listener.is_ipv4();

            let destinations = set_of(self.destinations.iter().filter(|ip| is_of_family(**ip)));
            if let Some((destinations, ports)) = destinations.zip(set_of(self.ports.iter())) {
                // `redirect` would use the incoming interface's address, which a pod's interface may not have.
                redirects += &format!(" {family} daddr {destinations} tcp dport {ports} dnat {family} to {listener};");
            }

            let sources = self.pod_sources.iter().filter(|range| is_of_family(range.addr()));
            if let Some(sources) = set_of(sources) {
                from_pods += &format!(" {family} saddr {sources} jump kubelets;");
            }
        }

        format!(
            "chain kubelets {{ {redirects} }}; \
             chain host {{ type nat hook output priority {PRIORITY}; jump kubelets; }}; \
             chain pods {{ type nat hook prerouting priority {PRIORITY};{from_pods} }};"
        )
    }
}

/// Returns `None` for an empty set, which nft cannot express.
fn set_of(items: impl Iterator<Item = impl Display>) -> Option<String> {
    let items: Vec<_> = items.map(|item| item.to_string()).collect();
    (!items.is_empty()).then(|| format!("{{ {} }}", items.join(", ")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_listener_gets_the_addresses_of_its_own_family_and_no_set_is_empty() {
        let rules = Rules {
            destinations: ["192.168.1.11", "fd00::11"].map(|ip| ip.parse().unwrap()).into(),
            ports: [10250, 9100].into(),
            pod_sources: ["10.244.0.0/24"].map(|range| range.parse().unwrap()).into(),
        };
        let listeners = ["10.0.0.1:10272", "[fd01::1]:10272"].map(|address| address.parse().unwrap());

        let rendered = rules.render(&listeners);
        for part in [
            "ip daddr { 192.168.1.11 } tcp dport { 9100, 10250 } dnat ip to 10.0.0.1:10272;",
            "ip6 daddr { fd00::11 } tcp dport { 9100, 10250 } dnat ip6 to [fd01::1]:10272;",
            "ip saddr { 10.244.0.0/24 } jump kubelets;",
        ] {
            assert!(rendered.contains(part), "{part} is not in {rendered}");
        }
        assert!(!rendered.contains("ip6 saddr"), "{rendered}");
        assert!(!Rules::default().render(&listeners).contains("addr"));
    }
}
