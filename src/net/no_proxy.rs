//! Decides whether `NO_PROXY` exempts a target, by the rules of Go's standard library.
//!
//! Operators copy the value from the kubelet's environment, so it has to mean the same here.

use std::net::IpAddr;

use ipnet::IpNet;

use super::Address;
use crate::parse::split_list;

/// Whether `target` is dialled directly. Loopback always is.
pub fn is_exempt(no_proxy: &str, target: &Address) -> bool {
    let ip = target.host.parse::<IpAddr>().ok();
    let is_loopback = target.host == "localhost" || ip.is_some_and(|ip| ip.is_loopback());
    is_loopback || split_list(no_proxy).any(|entry| matches(entry, target, ip))
}

/// An entry that is not valid matches nothing.
fn matches(entry: &str, target: &Address, ip: Option<IpAddr>) -> bool {
    if entry == "*" {
        return true;
    }
    if let Ok(range) = entry.parse::<IpNet>() {
        return ip.is_some_and(|ip| range.contains(&ip));
    }

    // `example.com` matches that name and those below it. `.example.com` and `*.example.com` match only those below.
    let below_only = entry.strip_prefix("*.").or(entry.strip_prefix('.'));
    let Ok(listed) = Address::parse(below_only.unwrap_or(entry), target.port) else { return false };

    let is_same = below_only.is_none() && listed.host == target.host;
    let is_below = ip.is_none() && target.host.ends_with(&format!(".{}", listed.host));
    listed.port == target.port && (is_same || is_below)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_proxy_means_what_it_means_to_the_kubelet() {
        for (no_proxy, target, expected) in [
            ("*.corp.example", "api.corp.example:6443", true),
            ("*.corp.example", "corp.example:6443", false),
            (".corp.example", "a.b.corp.example:6443", true),
            ("corp.example", "corp.example:6443", true),
            ("corp.example", "api.corp.example:6443", true),
            ("corp.example", "notcorp.example:6443", false),
            ("host:6443", "host:6443", true),
            ("host:6443", "host:8132", false),
            ("10.0.0.1:6443", "10.0.0.1:6443", true),
            ("[fd00::1]:6443", "[fd00:0::1]:6443", true),
            ("fd00::1", "[fd00::1]:8132", true),
            ("10.0.0.0/8", "10.1.2.3:1", true),
            ("10.0.0.0/8", "11.1.2.3:1", false),
            (".0.1", "10.0.0.1:1", false),
            ("*", "10.0.0.1:1", true),
            ("a/b, ,*", "host:1", true),
            (" other , API.Corp.Example\r\n", "api.corp.example:1", true),
            ("", "host:1", false),
            ("", "localhost:1", true),
            ("", "127.0.0.2:1", true),
            ("", "[::1]:1", true),
        ] {
            assert_eq!(is_exempt(no_proxy, &target.parse().unwrap()), expected, "{no_proxy:?} for {target}");
        }
    }
}
