//! Keeps some of the kubelet's heartbeats off a metered link, if the Node has the label with a heartbeat interval.
//!
//! A kubelet renews its Lease every 10 s, and writes the time into its Node's conditions every five minutes. The proxy
//! answers such a write itself while the last one that it has forwarded is recent enough. It does that only while the
//! cluster has the node as ready and no heartbeat has failed, so a node that returns is never delayed.
//!
//! This module does no I/O.

use std::time::Duration;

use bytes::Bytes;
use http::Method;
use serde_json::Value;
use tokio::time::Instant;
use tracing::warn;

use super::request_info::ApiPath;
use crate::k8s::heartbeat::parse_interval;
use crate::keys::node::HEARTBEAT_INTERVAL;
use crate::timer::{Timer, TimerName};

/// A renewal is forwarded if the next one, 10 s later, would be more than a little late.
const RENEWAL_MARGIN: Duration = Duration::from_millis(7500);
/// Kubernetes goes by the Lease, so the times in the conditions are only for people.
const STATUS_INTERVAL: Duration = Duration::from_hours(1);
/// A server verifies an upgraded pod by a heartbeat that comes after the pod was ready, and should not wait long for it.
const BUSY_AFTER_POD_STATUS: Timer = Timer::from_secs(TimerName::BusyHeartbeats, 60);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Heartbeat {
    /// The write that creates the Lease, which is always forwarded.
    NewLease,
    Renewal,
    /// A patch of the Node's status that changes nothing but the times of its conditions.
    Status,
}

impl Heartbeat {
    pub fn parse(method: &Method, path: &str, body: &[u8]) -> Option<Self> {
        let path = ApiPath::parse(path)?;
        match (method.as_str(), path.namespace, &path.rest[..]) {
            ("POST", "kube-node-lease", ["leases"]) => Some(Self::NewLease),
            ("PUT", "kube-node-lease", ["leases", _]) => Some(Self::Renewal),
            ("PATCH", "", ["nodes", _, "status"]) if changes_only_times(body) => Some(Self::Status),
            _ => None,
        }
    }
}

fn changes_only_times(patch: &[u8]) -> bool {
    let Ok(patch) = serde_json::from_slice::<Value>(patch) else { return false };
    let has_only = |object: &Value, keys: &[&str]| {
        object.as_object().is_some_and(|fields| fields.keys().all(|key| keys.contains(&key.as_str())))
    };

    let status = &patch["status"];
    has_only(&patch, &["status"])
        && has_only(status, &["conditions", "$setElementOrder/conditions"])
        && status["conditions"].as_array().is_some_and(|conditions| {
            conditions.iter().all(|condition| has_only(condition, &["type", "lastHeartbeatTime"]))
        })
}

#[derive(Default)]
pub struct Heartbeats {
    /// From the label.
    interval: Option<Duration>,
    /// The interval with which the cluster has marked the node as not ready.
    too_long: Option<Duration>,
    /// The Node as JSON, while it is ready and has the label.
    ready_node: Option<Bytes>,
    /// When the last renewal was forwarded, unless a heartbeat has failed since.
    renewed_at: Option<Instant>,
    status_written_at: Option<Instant>,
    has_skipped_renewal: bool,
    /// Every renewal is forwarded until then.
    busy_until: Option<Instant>,
}

impl Heartbeats {
    /// The interval that is in effect.
    pub fn interval(&self) -> Option<Duration> {
        self.interval.filter(|_| !self.is_interval_too_long())
    }

    pub fn is_interval_too_long(&self) -> bool {
        self.too_long.is_some()
    }

    /// Takes the Node as it is in the cluster. `is_event` says that it has only just changed.
    pub fn note_node(&mut self, node: &Value, is_event: bool, now: Instant) {
        let conditions = node["status"]["conditions"].as_array().into_iter().flatten();
        let ready =
            conditions.filter(|condition| condition["type"] == "Ready").find_map(|ready| ready["status"].as_str());

        if is_event
            && ready == Some("Unknown")
            && self.has_skipped_renewal
            && self.is_renewal_recent(now, Duration::ZERO)
        {
            warn!(
                "the node was marked as not ready, so its label {HEARTBEAT_INTERVAL} is too long for the cluster's \
                 node-monitor-grace-period; sending every heartbeat until the label changes"
            );
            self.too_long = self.interval;
        }

        let label = node["metadata"]["labels"][HEARTBEAT_INTERVAL].as_str();
        self.interval = label.and_then(|value| parse_interval(value).ok());
        self.too_long = self.too_long.filter(|too_long| Some(*too_long) == self.interval);
        self.ready_node = (self.interval.is_some() && ready == Some("True")).then(|| {
            // The items of a list have no type.
            let mut node = node.clone();
            (node["apiVersion"], node["kind"]) = ("v1".into(), "Node".into());
            node.to_string().into()
        });
    }

    /// Returns the body of the response if this heartbeat need not be forwarded. `request` is the body of the request.
    pub fn skip(&mut self, heartbeat: Heartbeat, request: &Bytes, now: Instant) -> Option<Bytes> {
        let node = self.ready_node.clone()?;
        match heartbeat {
            Heartbeat::Renewal if self.busy_until > Some(now) => None,
            Heartbeat::Renewal if self.is_renewal_recent(now, RENEWAL_MARGIN) => {
                self.has_skipped_renewal = true;
                // The resource version in it stays valid, since the Lease has not changed.
                Some(request.clone())
            }
            Heartbeat::Status if self.interval().is_some() && now < self.status_written_at? + STATUS_INTERVAL => {
                Some(node)
            }
            _ => None,
        }
    }

    /// Takes the result of a heartbeat that was forwarded at `sent_at`.
    pub fn note_forwarded(&mut self, heartbeat: Heartbeat, has_succeeded: bool, sent_at: Instant) {
        match heartbeat {
            _ if !has_succeeded => self.note_failure(),
            Heartbeat::Status => self.status_written_at = Some(sent_at),
            Heartbeat::NewLease | Heartbeat::Renewal => {
                (self.renewed_at, self.has_skipped_renewal) = (Some(sent_at), false)
            }
        }
    }

    pub fn note_pod_status_write(&mut self, now: Instant) {
        self.busy_until = Some(now + BUSY_AFTER_POD_STATUS.get());
    }

    /// Makes the next heartbeat of each kind go to the cluster.
    pub fn note_failure(&mut self) {
        (self.renewed_at, self.status_written_at) = (None, None);
    }

    fn is_renewal_recent(&self, now: Instant, margin: Duration) -> bool {
        self.renewed_at.zip(self.interval()).is_some_and(|(renewed_at, interval)| now + margin < renewed_at + interval)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn node(interval: &str, ready: &str) -> Value {
        let conditions = json!([{"type": "DiskPressure", "status": "False"}, {"type": "Ready", "status": ready}]);
        json!({"metadata": {"labels": {HEARTBEAT_INTERVAL: interval}}, "status": {"conditions": conditions}})
    }

    /// Renews the Lease every 10.2 s as a kubelet does, and returns the numbers of the renewals that were forwarded.
    fn renew(heartbeats: &mut Heartbeats, now: &mut Instant, count: usize) -> Vec<usize> {
        let is_forwarded = |_: &usize| {
            *now += Duration::from_millis(10_200);
            let is_forwarded = heartbeats.skip(Heartbeat::Renewal, &Bytes::new(), *now).is_none();
            if is_forwarded {
                heartbeats.note_forwarded(Heartbeat::Renewal, true, *now);
            }
            is_forwarded
        };
        (0..count).filter(is_forwarded).collect()
    }

    #[test]
    fn renewals_are_forwarded_at_the_interval_while_the_node_is_ready() {
        for (interval, ready, expected) in [
            ("1m", "True", &[0, 6][..]),
            ("30s", "True", &[0, 3, 6]),
            ("35s", "True", &[0, 3, 6]),
            ("10s", "True", &[0, 1, 2, 3, 4, 5, 6]),
            ("soon", "True", &[0, 1, 2, 3, 4, 5, 6]),
            ("1m", "Unknown", &[0, 1, 2, 3, 4, 5, 6]),
        ] {
            let (mut heartbeats, mut now) = (Heartbeats::default(), Instant::now());
            heartbeats.note_node(&node(interval, ready), true, now);
            assert_eq!(renew(&mut heartbeats, &mut now, 7), expected, "{interval}, {ready}");
        }
    }

    #[test]
    fn every_renewal_is_forwarded_for_a_minute_after_a_pods_status_has_changed() {
        let (mut heartbeats, mut now) = (Heartbeats::default(), Instant::now());
        heartbeats.note_node(&node("30s", "True"), true, now);
        heartbeats.note_pod_status_write(now);
        assert_eq!(renew(&mut heartbeats, &mut now, 11), [0, 1, 2, 3, 4, 7, 10]);
    }

    #[test]
    fn interval_that_made_the_node_unready_is_ignored_until_the_label_changes() {
        let (mut heartbeats, mut now) = (Heartbeats::default(), Instant::now());
        heartbeats.note_node(&node("1m", "True"), false, now);
        assert_eq!(renew(&mut heartbeats, &mut now, 2), [0]);

        // After an outage, the node was marked for a good reason.
        heartbeats.note_failure();
        heartbeats.note_node(&node("1m", "Unknown"), true, now);
        heartbeats.note_node(&node("1m", "True"), true, now);
        assert_eq!(renew(&mut heartbeats, &mut now, 5), [0]);

        heartbeats.note_node(&node("1m", "Unknown"), true, now);
        heartbeats.note_node(&node("1m", "True"), true, now);
        assert!(heartbeats.is_interval_too_long());
        assert_eq!(renew(&mut heartbeats, &mut now, 3), [0, 1, 2]);

        heartbeats.note_node(&node("20s", "True"), true, now);
        assert_eq!(renew(&mut heartbeats, &mut now, 4), [1, 3]);
    }

    #[test]
    fn status_is_a_heartbeat_only_if_nothing_but_times_change() {
        let parse =
            |patch: Value| Heartbeat::parse(&Method::PATCH, "/api/v1/nodes/n/status", patch.to_string().as_bytes());
        let time = json!({"type": "Ready", "lastHeartbeatTime": "2027-01-02T10:00:00Z"});
        let order = json!([{"type": "Ready"}]);
        let heartbeat = json!({"status": {"$setElementOrder/conditions": order, "conditions": [time]}});
        assert_eq!(parse(heartbeat), Some(Heartbeat::Status));

        for patch in [
            json!({"status": {"conditions": [time, {"type": "DiskPressure", "status": "True"}]}}),
            json!({"status": {"conditions": [{"type": "Old", "$patch": "delete"}]}}),
            json!({"status": {"conditions": [time], "images": []}}),
            json!({"metadata": {"labels": {}}, "status": {"conditions": [time]}}),
            json!({}),
        ] {
            assert_eq!(parse(patch.clone()), None, "{patch}");
        }
    }
}
