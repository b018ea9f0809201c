//! Decides what to believe about one neighbour's pods, from what is heard of that neighbour. This module does no I/O.
//!
//! A neighbour whose kubelet proxy is down, or is of an earlier release, still runs its pods. So it counts as dead only
//! if its kubelet is silent too. Once it has been dead it may have rebooted, and nothing from before is believed.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::endpoints::{Member, Source};
use crate::edge::pod_state::PodStates;
use crate::edge::proxy_status::Contact;

/// By then the cluster has noticed whatever happened to the neighbour. If it disagrees, the fault is in the LAN.
const CLUSTER_CATCH_UP: Duration = Duration::from_mins(5);

#[derive(Default)]
pub struct Peer {
    /// Whether the first attempt to get its reports has succeeded or failed.
    has_been_tried: bool,
    is_proxy_connected: bool,
    is_kubelet_connected: bool,
    report: Option<Arc<PodStates>>,
    /// When a neighbour that was reporting stopped doing so.
    reports_ended: Option<Instant>,
    /// Whether it has been alive ever since this node was last online, so that its pods are where the slices say.
    matches_slices: bool,
}

impl Peer {
    /// `None` comes from a proxy that its kubelet bypasses.
    pub fn note_report(&mut self, report: Option<PodStates>) {
        self.has_been_tried = true;
        self.is_proxy_connected = true;
        self.report = report.map(Arc::new);
        self.reports_ended = None;
    }

    pub fn note_proxy_lost(&mut self, now: Instant) {
        self.has_been_tried = true;
        if std::mem::take(&mut self.is_proxy_connected) && self.report.is_some() {
            self.reports_ended = Some(now);
        }
        self.forget_if_dead();
    }

    pub fn note_kubelet(&mut self, is_connected: bool) {
        self.is_kubelet_connected = is_connected;
        self.matches_slices &= is_connected;
        self.forget_if_dead();
    }

    fn forget_if_dead(&mut self) {
        if self.contact() == Contact::Silent {
            self.report = None;
            self.matches_slices = false;
        }
    }

    pub fn has_been_tried(&self) -> bool {
        self.has_been_tried
    }

    /// Call this regularly while this node is online.
    pub fn note_online(&mut self) {
        self.matches_slices |= self.contact() != Contact::Silent;
    }

    pub fn contact(&self) -> Contact {
        match (self.is_proxy_connected, self.is_kubelet_connected) {
            (true, _) if self.report.is_some() => Contact::Reporting,
            (false, false) => Contact::Silent,
            _ => Contact::NotReporting,
        }
    }

    pub fn member(&self, now: Instant) -> Member {
        let ended_recently = self.reports_ended.is_some_and(|ended| now - ended < CLUSTER_CATCH_UP);
        match self.report.clone() {
            Some(report) if self.is_proxy_connected => {
                Member { online: Source::Report(report.clone()), offline: Source::Report(report) }
            }
            Some(report) => Member {
                online: if ended_recently { Source::EarlierReport(report.clone()) } else { Source::Slice },
                offline: Source::Report(report),
            },
            None => Member {
                online: if ended_recently { Source::Nothing } else { Source::Slice },
                offline: if self.matches_slices { Source::Slice } else { Source::Nothing },
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A neighbour whose reports have just ended.
    fn without_proxy(now: Instant) -> Peer {
        let mut peer = Peer::default();
        peer.note_kubelet(true);
        peer.note_report(Some(PodStates::new()));
        peer.note_online();
        peer.note_proxy_lost(now);
        peer
    }

    /// Online, and offline.
    fn sources(peer: &Peer, now: Instant) -> (Source, Source) {
        let member = peer.member(now);
        (member.online, member.offline)
    }

    #[test]
    fn neighbour_whose_proxy_alone_is_down_keeps_its_pods() {
        let now = Instant::now();
        let peer = without_proxy(now);

        assert_eq!(sources(&peer, now), (Source::EarlierReport(Arc::default()), Source::Report(Arc::default())));
        assert_eq!(peer.member(now + CLUSTER_CATCH_UP).online, Source::Slice);
    }

    #[test]
    fn dead_neighbour_is_dropped_until_it_reports_again() {
        let now = Instant::now();
        let mut peer = without_proxy(now);
        peer.note_kubelet(false);
        assert_eq!(sources(&peer, now), (Source::Nothing, Source::Nothing));

        peer.note_kubelet(true);
        assert_eq!(peer.member(now).offline, Source::Nothing, "its pods may have new addresses");
        peer.note_report(Some(PodStates::new()));
        assert_eq!(peer.member(now).offline, Source::Report(Arc::default()));
    }

    #[test]
    fn neighbour_that_never_reports_is_used_offline_until_it_may_have_rebooted_however_quickly() {
        let now = Instant::now();
        let mut peer = Peer::default();
        peer.note_proxy_lost(now);
        peer.note_online();
        assert_eq!(sources(&peer, now), (Source::Slice, Source::Nothing), "behind a firewall");

        peer.note_kubelet(true);
        peer.note_online();
        assert_eq!(sources(&peer, now), (Source::Slice, Source::Slice));

        peer.note_kubelet(false);
        peer.note_kubelet(true);
        assert_eq!(sources(&peer, now), (Source::Slice, Source::Nothing));
    }
}
