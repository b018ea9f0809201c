//! Decides which NodePorts a Service inherits from its old self.

mod memory;
#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};

use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use serde::{Deserialize, Serialize};

pub use self::memory::{Memory, Recalled};

/// The part of a Service's spec that bears on NodePorts.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Spec {
    #[serde(rename = "type")]
    kind: Option<String>,
    ports: Option<Vec<Port>>,
    allocate_load_balancer_node_ports: Option<bool>,
    external_traffic_policy: Option<String>,
    health_check_node_port: Option<i32>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Port {
    name: Option<String>,
    protocol: Option<String>,
    #[serde(default)]
    port: i32,
    target_port: Option<IntOrString>,
    node_port: Option<i32>,
}

/// A NodePort to write into the new Service.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kept {
    Port { index: usize, node_port: i32 },
    HealthCheck { node_port: i32 },
}

impl Kept {
    fn node_port(&self) -> i32 {
        let (Self::Port { node_port, .. } | Self::HealthCheck { node_port }) = self;
        *node_port
    }
}

/// One of the three things on which two ports can agree.
#[derive(PartialEq, Eq, Hash)]
enum Trait<'a> {
    Number(i32),
    Name(&'a str),
    TargetNumber(i32),
    TargetName(&'a str),
}

impl Port {
    fn name(&self) -> &str {
        self.name.as_deref().unwrap_or("")
    }

    fn protocol(&self) -> &str {
        self.protocol.as_deref().unwrap_or("TCP")
    }

    fn node_port(&self) -> Option<i32> {
        self.node_port.filter(|port| *port != 0)
    }

    /// In the order in which they break ties.
    fn traits(&self) -> [Trait<'_>; 3] {
        let target = match &self.target_port {
            Some(IntOrString::Int(number)) if *number != 0 => Trait::TargetNumber(*number),
            Some(IntOrString::String(name)) if !name.is_empty() => Trait::TargetName(name),
            _ => Trait::TargetNumber(self.port),
        };
        [Trait::Number(self.port), Trait::Name(self.name()), target]
    }
}

impl Spec {
    fn ports(&self) -> &[Port] {
        self.ports.as_deref().unwrap_or_default()
    }

    fn allocates(&self) -> bool {
        match self.kind.as_deref() {
            Some("NodePort") => true,
            Some("LoadBalancer") => self.allocate_load_balancer_node_ports != Some(false),
            _ => false,
        }
    }

    fn has_node_ports(&self) -> bool {
        self.ports().iter().any(|port| port.node_port().is_some())
    }

    fn health_check(&self) -> Option<i32> {
        self.health_check_node_port.filter(|port| *port != 0)
    }

    fn needs_health_check(&self) -> bool {
        self.kind.as_deref() == Some("LoadBalancer") && self.external_traffic_policy.as_deref() == Some("Local")
    }

    fn lacks_health_check(&self) -> bool {
        self.needs_health_check() && self.health_check().is_none()
    }
}

/// What `new` should inherit from `old`, in the order of `new`'s ports.
pub fn keep(old: &Spec, new: &Spec) -> Vec<Kept> {
    let mut kept = if new.allocates() { match_ports(old.ports(), new) } else { Vec::new() };
    if let Some(node_port) = old.health_check()
        && new.lacks_health_check()
        && new.ports().iter().all(|port| port.node_port() != Some(node_port))
    {
        kept.push(Kept::HealthCheck { node_port });
    }
    kept
}

/// Whether a Service loses a port by changing from `old` to `new`, or by its deletion.
pub fn gives_up(old: &Spec, new: Option<&Spec>) -> bool {
    (old.has_node_ports() && !new.is_some_and(Spec::allocates))
        || (old.health_check().is_some() && !new.is_some_and(Spec::needs_health_check))
}

/// Whether a Service that changes from `old`, or is created, needs a kind of port that it does not have.
pub fn takes_up(old: Option<&Spec>, new: &Spec) -> bool {
    let lacks_a_port = new.allocates() && new.ports().iter().any(|port| port.node_port().is_none());
    (lacks_a_port && !old.is_some_and(Spec::has_node_ports))
        || (new.lacks_health_check() && old.and_then(Spec::health_check).is_none())
}

/// As [`keep`], from a spec that was given up earlier.
fn give_back(remembered: &Spec, old: Option<&Spec>, new: &Spec) -> Vec<Kept> {
    // A create fails on one NodePort for two port numbers, though their protocols differ.
    let mut numbers: HashMap<_, _> =
        new.ports().iter().filter_map(|port| Some((port.node_port()?, port.port))).collect();
    let mut kept = keep(remembered, new);
    kept.retain(|kept| match *kept {
        Kept::Port { index, node_port } => {
            let number = new.ports()[index].port;
            !old.is_some_and(Spec::has_node_ports) && *numbers.entry(node_port).or_insert(number) == number
        }
        Kept::HealthCheck { .. } => old.and_then(Spec::health_check).is_none(),
    });
    kept
}

/// Which traits a pair must share, best pairs first: most traits, then `port`, then `name`.
const RANKS: [[bool; 3]; 7] = [
    [true, true, true],
    [true, true, false],
    [true, false, true],
    [false, true, true],
    [true, false, false],
    [false, true, false],
    [false, false, true],
];

/// Matches rank by rank through a hash map, so a Service with thousands of ports costs no quadratic work.
fn match_ports(old: &[Port], new: &Spec) -> Vec<Kept> {
    fn key(port: &Port, rank: [bool; 3]) -> (&str, Vec<Trait<'_>>) {
        (port.protocol(), port.traits().into_iter().zip(rank).filter_map(|(t, shared)| shared.then_some(t)).collect())
    }

    let mut taken: HashSet<_> = new.ports().iter().filter_map(|p| Some((p.protocol(), p.node_port()?))).collect();
    let mut donors: Vec<_> = old.iter().filter_map(|port| Some((port, port.node_port()?))).collect();
    donors.retain(|(_, node_port)| new.health_check_node_port != Some(*node_port));
    let mut heirs: Vec<_> = new.ports().iter().enumerate().filter(|(_, port)| port.node_port().is_none()).collect();
    // Ties within a rank go by what the ports are, never by where they stand in the list.
    donors.sort_by_key(|&(port, _)| Reverse((port.port, port.name())));
    heirs.sort_by_key(|&(_, port)| (port.port, port.name()));

    let mut matched = Vec::new();
    for rank in RANKS {
        if heirs.is_empty() {
            break;
        }
        let mut offers: HashMap<_, Vec<i32>> = HashMap::new();
        for &(port, node_port) in &donors {
            offers.entry(key(port, rank)).or_default().push(node_port);
        }
        heirs.retain(|&(index, port)| {
            let Some(offered) = offers.get_mut(&key(port, rank)) else { return true };
            let free = std::iter::from_fn(|| offered.pop()).find(|number| taken.insert((port.protocol(), *number)));
            matched.extend(free.map(|node_port| (index, node_port)));
            free.is_none()
        });
    }
    matched.sort_unstable();
    matched.into_iter().map(|(index, node_port)| Kept::Port { index, node_port }).collect()
}
