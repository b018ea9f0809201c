//! Tells whether the kubelet proxy on this node works, by scraping its metrics.
//!
//! The guard cannot ask the API server, because the kubelet that would report the kubelet proxy's status is being
//! reconfigured.

use crate::edge::kubelet_proxy::{METRICS_PORT, metric_name};
use crate::net::loopback;

/// Whether any kubelet proxy is running.
pub async fn is_running() -> bool {
    scrape(metric_name::INFO).await.is_some()
}

/// Whether the running kubelet proxy was started from the manifest with this ID.
pub async fn is_running_with_id(id: &str) -> bool {
    let series = format!("{}{{id=\"{id}\"}}", metric_name::INFO);
    scrape(&series).await == Some(1.0)
}

/// Whether a kubelet proxy is running and can reach kube-apiserver.
pub async fn is_online() -> bool {
    scrape(metric_name::ONLINE).await == Some(1.0)
}

/// Whether a kubelet proxy is running and the kubelet is connected to it.
pub async fn has_connections() -> bool {
    scrape(metric_name::CONNECTIONS).await.is_some_and(|connections| connections > 0.0)
}

/// Whether a kubelet proxy is running and nothing is connected to it.
pub async fn is_idle() -> bool {
    scrape(metric_name::CONNECTIONS).await == Some(0.0)
}

/// Detects a heartbeat that passes through the kubelet proxy after [`HeartbeatDetector::start`].
pub struct HeartbeatDetector {
    /// The counter's value at the last scrape that succeeded. It starts at zero again if the kubelet proxy restarts.
    last_count: Option<f64>,
}

impl HeartbeatDetector {
    pub async fn start() -> Self {
        Self { last_count: scrape(metric_name::HEARTBEATS).await }
    }

    pub async fn has_new_heartbeat(&mut self) -> bool {
        self.observe(scrape(metric_name::HEARTBEATS).await)
    }

    fn observe(&mut self, count: Option<f64>) -> bool {
        let Some(count) = count else { return false };
        self.last_count.replace(count).is_some_and(|last_count| count > last_count)
    }
}

/// Returns the value of a series, or `None` if no kubelet proxy answers.
///
/// A missing series counts as zero, because the kubelet proxy registers a metric only when it first uses it.
async fn scrape(series: &str) -> Option<f64> {
    let metrics = loopback::get(METRICS_PORT, "/metrics").await.ok()?;
    let line = metrics.lines().find(|line| line.starts_with(series));
    let value = line.and_then(|line| line.rsplit(' ').next()?.parse().ok());
    Some(value.unwrap_or(0.0))
}

#[cfg(test)]
mod tests {
    use super::HeartbeatDetector;

    #[test]
    fn only_a_rise_of_the_counter_is_a_heartbeat_even_after_a_failed_scrape_or_a_restart() {
        for last_count in [None, Some(3.0), Some(9000.0)] {
            let mut detector = HeartbeatDetector { last_count };

            assert!(!detector.observe(None), "{last_count:?}");
            assert!(!detector.observe(Some(3.0)), "{last_count:?}");
            assert!(detector.observe(Some(4.0)), "{last_count:?}");
        }
    }
}
