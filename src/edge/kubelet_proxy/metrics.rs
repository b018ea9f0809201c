//! The kubelet proxy's metrics. Node setup also scrapes them, to verify that a new proxy works.

use std::sync::LazyLock;

use prometheus::{
    IntCounter, IntCounterVec, IntGauge, IntGaugeVec, register_int_counter, register_int_counter_vec,
    register_int_gauge, register_int_gauge_vec,
};

use crate::net::counted::TrafficCounter;

/// The names of the metrics that node setup reads. It may be a different version of Holdfast from the proxy.
pub mod name {
    pub const INFO: &str = "holdfast_cache_info";
    pub const ONLINE: &str = "holdfast_cache_online";
    pub const CONNECTIONS: &str = "holdfast_cache_connections";
    pub const HEARTBEATS: &str = "holdfast_cache_heartbeats_total";
}

/// Shows which static pod manifest the running proxy was started from.
pub static INFO: LazyLock<IntGaugeVec> = LazyLock::new(|| {
    let help = "Always 1. The label is the ID in the kubelet proxy's manifest.";
    register_int_gauge_vec!(name::INFO, help, &["id"]).expect("unique metric")
});

/// The result of the latest probe of kube-apiserver.
pub static ONLINE: LazyLock<IntGauge> =
    LazyLock::new(|| register_int_gauge!(name::ONLINE, "1 while kube-apiserver is reachable.").expect("unique metric"));

/// Above zero while the kubelet depends on the proxy.
pub static CONNECTIONS: LazyLock<IntGauge> =
    LazyLock::new(|| register_int_gauge!(name::CONNECTIONS, "The kubelet's open connections.").expect("unique metric"));

/// Rises only if the whole path from the kubelet to kube-apiserver works.
pub static HEARTBEATS: LazyLock<IntCounter> = LazyLock::new(|| {
    register_int_counter!(name::HEARTBEATS, "Successful renewals of the node's Lease.").expect("unique metric")
});

/// All connections to kube-apiserver.
pub static UPLINK: LazyLock<TrafficCounter> = LazyLock::new(|| {
    let counter = TrafficCounter::new("holdfast_cache_uplink_bytes_total");
    prometheus::register(Box::new(counter.metric.clone())).expect("unique metric");
    counter
});

/// The source `nobody` counts requests that failed because the node was offline and the store had no answer.
pub static REQUESTS: LazyLock<IntCounterVec> = LazyLock::new(|| {
    let help = "The kubelet's requests, by the source of the response: cloud, disk or nobody.";
    register_int_counter_vec!("holdfast_cache_requests_total", help, &["source"]).expect("unique metric")
});

/// As [`REQUESTS`], for the pods that read the API through the proxy.
pub static POD_REQUESTS: LazyLock<IntCounterVec> = LazyLock::new(|| {
    let help = "Pods' requests, by the source of the response: cloud, disk or nobody.";
    register_int_counter_vec!("holdfast_cache_pod_requests_total", help, &["source"]).expect("unique metric")
});
