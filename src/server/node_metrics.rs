//! A series for each edge node, for those who ask for it: a large fleet makes thousands.

use std::sync::Arc;

use parking_lot::Mutex;
use prometheus::core::{Collector, Desc};
use prometheus::proto::MetricFamily;
use prometheus::{IntGaugeVec, opts};

use crate::cluster::Cache;
use crate::tunnel::{Hub, Presence};

struct Connected {
    gauge: IntGaugeVec,
    /// One scrape at a time refills the gauge.
    sources: Mutex<(Arc<Cache>, Arc<Hub>)>,
}

pub fn register(cache: Arc<Cache>, hub: Arc<Hub>) -> prometheus::Result<()> {
    let options =
        opts!("holdfast_tunnel_node_connected", "1 while the edge node's agent is connected to some replica.");
    prometheus::register(Box::new(Connected {
        gauge: IntGaugeVec::new(options, &["node"])?,
        sources: Mutex::new((cache, hub)),
    }))
}

impl Collector for Connected {
    fn desc(&self) -> Vec<&Desc> {
        self.gauge.desc()
    }

    fn collect(&self) -> Vec<MetricFamily> {
        let (cache, hub) = &*self.sources.lock();
        self.gauge.reset();
        for node in cache.nodes().iter().filter(|node| node.edge) {
            self.gauge
                .with_label_values(&[node.name.as_str()])
                .set((hub.presence(&node.name) == Presence::Connected).into());
        }
        self.gauge.collect()
    }
}
