//! The metrics about edge nodes' links.
//!
//! A large fleet makes thousands of series, so those for each node are exported only with `--node-metrics`. They are
//! computed at each scrape, so the series of a deleted node disappear.

use std::sync::{Arc, LazyLock};

use parking_lot::Mutex;
use prometheus::core::{Collector, Desc};
use prometheus::proto::MetricFamily;
use prometheus::{CounterVec, IntCounterVec, IntGaugeVec, opts, register_counter_vec};

use crate::k8s::InformerCache;
use crate::tunnel::registry::{Presence, SessionRegistry};
use crate::upgrade_api::wire::TrafficReport;

/// After an absurd number from one node, the counter would be too coarse to count the others.
const MAX_REPORTED_BYTES: u64 = 1 << 40;

static UPLINK_BYTES: LazyLock<CounterVec> = LazyLock::new(|| {
    let help = "Bytes on the links of all edge nodes, as they have reported them to this replica.";
    register_counter_vec!("holdfast_uplink_bytes_total", help, &["connection"]).expect("unique metric")
});

pub fn count_traffic(report: &TrafficReport) {
    for (connection, bytes) in [("tunnel", report.new_tunnel_bytes), ("api", report.new_api_bytes)] {
        UPLINK_BYTES.with_label_values(&[connection]).inc_by(bytes.min(MAX_REPORTED_BYTES) as f64);
    }
}

struct NodeCollector {
    connected: IntGaugeVec,
    uplink_bytes: IntCounterVec,
    cache: Arc<InformerCache>,
    registry: Arc<SessionRegistry>,
    /// A scrape resets and refills the metrics, so two must not overlap.
    scrape_lock: Mutex<()>,
}

pub fn register(cache: Arc<InformerCache>, registry: Arc<SessionRegistry>) -> prometheus::Result<()> {
    let help = "1 while the edge node's agent is connected to some replica.";
    let connected = IntGaugeVec::new(opts!("holdfast_tunnel_node_connected", help), &["node"])?;
    let help = "Bytes on the link of an edge node that is connected to this replica, as it has reported them.";
    let uplink_bytes = IntCounterVec::new(opts!("holdfast_node_uplink_bytes_total", help), &["node", "connection"])?;
    prometheus::register(Box::new(NodeCollector {
        connected,
        uplink_bytes,
        cache,
        registry,
        scrape_lock: Mutex::new(()),
    }))
}

impl Collector for NodeCollector {
    fn desc(&self) -> Vec<&Desc> {
        [self.connected.desc(), self.uplink_bytes.desc()].concat()
    }

    fn collect(&self) -> Vec<MetricFamily> {
        let _guard = self.scrape_lock.lock();

        self.connected.reset();
        for node in self.cache.nodes().iter().filter(|node| node.role.is_edge()) {
            let is_connected = self.registry.presence(&node.name) == Presence::Connected;
            self.connected.with_label_values(&[node.name.as_str()]).set(is_connected.into());
        }

        self.uplink_bytes.reset();
        for session in self.registry.local_details() {
            for (connection, traffic) in [("tunnel", session.tunnel_traffic), ("api", session.api_traffic)] {
                let Some(traffic) = traffic else { continue };
                self.uplink_bytes.with_label_values(&[session.node.as_str(), connection]).inc_by(traffic.total_bytes());
            }
        }
        [self.connected.collect(), self.uplink_bytes.collect()].concat()
    }
}
