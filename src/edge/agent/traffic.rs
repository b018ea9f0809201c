//! Decides what the agent reports about the bytes on its node's link.

use parking_lot::Mutex;

use crate::net::counted::{Traffic, TrafficCounter};
use crate::upgrade_api::wire::TrafficReport;

pub struct TrafficReporter {
    pub tunnel: TrafficCounter,
    /// The totals of the tunnel and of the kubelet proxy in the last report, to whichever server.
    reported: Mutex<(u64, Option<Traffic>)>,
}

impl Default for TrafficReporter {
    fn default() -> Self {
        Self { tunnel: TrafficCounter::new("holdfast_agent_uplink_bytes_total"), reported: Mutex::default() }
    }
}

impl TrafficReporter {
    /// `api` is what the kubelet proxy has counted, if one answers.
    pub fn next_report(&self, api: Option<Traffic>) -> TrafficReport {
        let tunnel = self.tunnel.traffic();
        let (reported_tunnel, reported_api) = &mut *self.reported.lock();

        let new_api_bytes = match (api, *reported_api) {
            (Some(now), Some(then)) if now.seconds >= then.seconds => {
                now.total_bytes().saturating_sub(then.total_bytes())
            }
            // An earlier agent has reported most of what an older kubelet proxy has counted.
            (Some(now), None) if now.seconds > tunnel.seconds => 0,
            (now, _) => now.unwrap_or_default().total_bytes(),
        };
        let new_tunnel_bytes = tunnel.total_bytes() - std::mem::replace(reported_tunnel, tunnel.total_bytes());
        *reported_api = api.or(*reported_api);
        TrafficReport { tunnel, api, new_tunnel_bytes, new_api_bytes }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_byte_of_the_kubelet_proxy_is_reported_once_through_restarts() {
        let reporter = TrafficReporter::default();
        // The proxy is older than the agent. Later it does not answer once, and then it is restarted.
        let counts = [Some((9000, 500)), Some((9100, 600)), None, Some((9400, 800)), Some((70, 20)), Some((90, 120))];
        let new_bytes = counts.map(|count| {
            let api = count.map(|(received_bytes, seconds)| Traffic { sent_bytes: 0, received_bytes, seconds });
            reporter.next_report(api).new_api_bytes
        });
        assert_eq!(new_bytes, [0, 100, 0, 300, 70, 20]);
    }
}
