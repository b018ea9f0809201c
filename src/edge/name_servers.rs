//! Gives the pods that reach the cloud by name a name server, even if the host had none when they started.
//!
//! A pod keeps the `resolv.conf` that the host had at its start. After a boot with no link, DHCP may not have filled that
//! in. CoreDNS would then not start, and the agent and the kubelet proxy would never resolve the cloud's name. So the
//! servers that the host had earlier are added to those pods. The kubelet puts them after the host's current ones.

use std::net::IpAddr;

use serde_json::{Value, json};

/// The name servers of the container that calls this.
pub fn of_this_container() -> Vec<IpAddr> {
    parse(&std::fs::read_to_string("/etc/resolv.conf").unwrap_or_default())
}

/// A resolver on loopback is left out. It follows the link by itself, and CoreDNS would forward to its own port.
fn parse(resolv_conf: &str) -> Vec<IpAddr> {
    let addresses = resolv_conf.lines().filter_map(|line| line.trim().strip_prefix("nameserver")?.trim().parse().ok());
    addresses.filter(|address: &IpAddr| !address.is_loopback()).collect()
}

/// Changes only a pod that uses the host's name servers and names none of its own.
pub fn add_to(pod: &mut Value, servers: &[IpAddr]) {
    let spec = &mut pod["spec"];
    if !servers.is_empty() && spec["dnsPolicy"] == "Default" && spec["dnsConfig"]["nameservers"].is_null() {
        spec["dnsConfig"]["nameservers"] = json!(servers);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pod_with_the_hosts_resolver_gets_the_servers_that_are_not_on_loopback() {
        let servers = parse("# nameserver 10.0.0.9\nnameserver 127.0.0.53\r\n nameserver\t10.0.0.1 \nsearch lan\n");

        for (policy, expected) in [("Default", json!(["10.0.0.1"])), ("ClusterFirst", Value::Null)] {
            let mut pod = json!({"spec": {"dnsPolicy": policy}});
            add_to(&mut pod, &servers);
            assert_eq!(pod["spec"]["dnsConfig"]["nameservers"], expected);
        }
    }
}
