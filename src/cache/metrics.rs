//! The cache's metrics. The servant's guard also reads them, to tell whether the cache works.

use std::sync::LazyLock;

use prometheus::{
    IntCounter, IntCounterVec, IntGauge, IntGaugeVec, register_int_counter, register_int_counter_vec,
    register_int_gauge, register_int_gauge_vec,
};

pub static INFO: LazyLock<IntGaugeVec> = LazyLock::new(|| {
    register_int_gauge_vec!("holdfast_cache_info", "1, with the ID of this cache's manifest.", &["id"])
        .expect("unique metric")
});

pub static ONLINE: LazyLock<IntGauge> = LazyLock::new(|| {
    register_int_gauge!("holdfast_cache_online", "1 while kube-apiserver can be reached.").expect("unique metric")
});

pub static CONNECTIONS: LazyLock<IntGauge> = LazyLock::new(|| {
    register_int_gauge!("holdfast_cache_connections", "The kubelet's open connections.").expect("unique metric")
});

pub static HEARTBEATS: LazyLock<IntCounter> = LazyLock::new(|| {
    register_int_counter!("holdfast_cache_heartbeats_total", "Renewals of the node's Lease that got through.")
        .expect("unique metric")
});

pub static REQUESTS: LazyLock<IntCounterVec> = LazyLock::new(|| {
    let help = "The kubelet's requests, by who answered: cloud, disk or nobody.";
    register_int_counter_vec!("holdfast_cache_requests_total", help, &["source"]).expect("unique metric")
});

pub static OBJECTS: LazyLock<IntGaugeVec> = LazyLock::new(|| {
    register_int_gauge_vec!("holdfast_cache_objects", "Objects that are kept.", &["resource"]).expect("unique metric")
});

pub static BYTES: LazyLock<IntGauge> = LazyLock::new(|| {
    register_int_gauge!("holdfast_cache_size_bytes", "What the objects take on disk.").expect("unique metric")
});

pub static WRITES: LazyLock<IntCounterVec> = LazyLock::new(|| {
    register_int_counter_vec!("holdfast_cache_writes_total", "Objects written to disk.", &["resource"])
        .expect("unique metric")
});

pub static FAULTS: LazyLock<IntCounterVec> = LazyLock::new(|| {
    let help = "Objects that could not be kept or read, by cause: damaged, too_large or write_failed.";
    register_int_counter_vec!("holdfast_cache_faults_total", help, &["cause"]).expect("unique metric")
});
