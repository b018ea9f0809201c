//! `holdfast local status` says in plain words how the node stands.

use std::path::Path;

use anyhow::{Context, ensure};
use jiff::{SignedDuration, Timestamp};
use serde::Serialize;

use super::Agent;
use crate::cli::output::{self, Format, print_as, say};
use crate::edge::agent::AgentStatus;
use crate::edge::proxy_status::{Contact, NeighbourStatus, ProxyStatus};
use crate::pki;
use crate::upgrade_api::{UpgradeCommand, Verb};

/// Where kubeadm has it. It is read only on a node without the kubelet proxy, which knows the place on any node.
const KUBELET_CERTIFICATE: &str = "/var/lib/kubelet/pki/kubelet-client-current.pem";

/// This is also the output of `-o json`.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct Status {
    /// `None` while the link is up.
    offline_since: Option<Timestamp>,
    agent: Option<AgentStatus>,
    /// Why `agent` is missing.
    agent_error: Option<String>,
    offline_reboot: bool,
    cache_missing: Option<String>,
    site: String,
    neighbours: Vec<NeighbourStatus>,
    kubelet_certificate_expires: Option<Timestamp>,
}

/// It fails if neither the agent nor the kubelet proxy answers, but still prints what it knows. An expired certificate
/// can be the very reason.
pub async fn run(agent: &Agent, format: Option<Format>) -> anyhow::Result<()> {
    let (agent, proxy) = tokio::join!(agent.status(), ProxyStatus::fetch());
    let mut status =
        Status { agent_error: agent.as_ref().err().map(ToString::to_string), agent: agent.ok(), ..Default::default() };
    match proxy {
        Ok(proxy) => {
            status.offline_since = proxy.outage.map(|outage| outage.since);
            status.offline_reboot = true;
            status.cache_missing = proxy.cache.missing;
            (status.site, status.neighbours) = (proxy.site, proxy.neighbours);
            status.kubelet_certificate_expires = proxy.cache.certificate_expires;
        }
        Err(_) => {
            status.offline_since = status.agent.as_ref().and_then(|agent| agent.disconnected_since);
            status.kubelet_certificate_expires = certificate_expiry().ok();
        }
    }

    match format {
        Some(format) => print_as(format, &status)?,
        None => output::table(&status.describe(Timestamp::now()))?.iter().for_each(|line| say(line)),
    }
    ensure!(
        status.knows_the_link(),
        "nothing of Holdfast answers; run this on an edge node, and check that its kubelet runs"
    );
    Ok(())
}

fn certificate_expiry() -> anyhow::Result<Timestamp> {
    let chain = pki::certificates(&pki::read_file(Path::new(KUBELET_CERTIFICATE))?)?;
    Ok(pki::validity(chain.first().context("no certificate")?)?.1)
}

impl Status {
    fn knows_the_link(&self) -> bool {
        self.agent.is_some() || self.offline_reboot
    }

    /// Each row has a heading, which is empty where a list goes on, and a text.
    fn describe(&self, now: Timestamp) -> Vec<Vec<String>> {
        let mut rows = Vec::new();
        let mut add = |heading: &str, lines: Vec<String>| {
            let lines = if lines.is_empty() { vec!["none".into()] } else { lines };
            let headings = std::iter::once(format!("{heading}:")).chain(std::iter::repeat(String::new()));
            rows.extend(headings.zip(lines).map(|(heading, line)| vec![heading, line]));
        };

        add("Link to the cloud", vec![self.describe_link(now)]);
        add("Offline reboot", vec![self.describe_cache()]);
        if self.offline_reboot {
            add("Site", Vec::from_iter((!self.site.is_empty()).then(|| self.site.clone())));
            add("Neighbours", self.neighbours.iter().map(describe_neighbour).collect());
        }
        match &self.agent {
            Some(agent) => add("Queued requests", agent.requests.iter().map(describe_request).collect()),
            None => {
                add("Queued requests", vec![format!("unknown: {}", self.agent_error.as_deref().unwrap_or_default())])
            }
        }
        add("Kubelet certificate", vec![self.describe_certificate(now)]);
        rows
    }

    fn describe_link(&self, now: Timestamp) -> String {
        let agent_is_cut_off = self.agent.as_ref().is_some_and(|agent| agent.disconnected_since.is_some());
        match self.offline_since {
            None if !self.knows_the_link() => "unknown".into(),
            None if agent_is_cut_off => "up, but the agent is not connected to a Holdfast server".into(),
            None => "up".into(),
            Some(since) if since > now => {
                format!("down since {since:.0}; this node's clock has been set back since then")
            }
            Some(since) => format!("down since {since:.0}, for {}", describe_duration(now.duration_since(since))),
        }
    }

    fn describe_cache(&self) -> String {
        match &self.cache_missing {
            _ if !self.offline_reboot => {
                "off, or the kubelet proxy does not answer; do not reboot while offline".into()
            }
            Some(missing) => format!("at risk, because {missing}"),
            None => "ready".into(),
        }
    }

    fn describe_certificate(&self, now: Timestamp) -> String {
        match self.kubelet_certificate_expires {
            None => format!("unknown, because {KUBELET_CERTIFICATE} cannot be read; try again as root"),
            Some(expiry) if expiry <= now => {
                format!(
                    "expired at {expiry:.0} by this node's clock; the kubelet does not start with it, so do not reboot"
                )
            }
            Some(expiry) => format!("expires at {expiry:.0}, in {}", describe_duration(expiry.duration_since(now))),
        }
    }
}

fn describe_neighbour(neighbour: &NeighbourStatus) -> String {
    let contact = match neighbour.contact {
        Contact::Reporting => "answers",
        Contact::NotReporting => "is up, but does not report its pods",
        Contact::Silent => "does not answer",
    };
    let address = neighbour.address.map_or("no address".into(), |address| address.to_string());
    format!("{} ({address}) {contact}", neighbour.name)
}

fn describe_request(request: &UpgradeCommand) -> String {
    let action = match request.verb {
        Verb::Upgrade => "upgrade",
        Verb::Rollback => "roll back",
        Verb::Pull => "pull the new images of",
        Verb::Withdraw => "withdraw the upgrade of",
        Verb::Suspend => "suspend upgrades of",
        Verb::Resume => "resume upgrades of",
    };
    format!("{action} {}/{}", request.namespace, request.name)
}

/// In the largest unit of which there are at least two.
fn describe_duration(duration: SignedDuration) -> String {
    let seconds = duration.as_secs();
    let units = [("days", 86400), ("hours", 3600), ("minutes", 60)];
    let (unit, length) = units.into_iter().find(|(_, length)| seconds >= 2 * length).unwrap_or(("seconds", 1));
    format!("{} {unit}", seconds / length)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn outage_and_expiry_are_described_even_if_the_clock_is_wrong() {
        let time = |text: &str| text.parse::<Timestamp>().unwrap();
        let status = Status {
            offline_since: Some(time("2026-03-01T08:00:00.5Z")),
            kubelet_certificate_expires: Some(time("2026-04-01T00:00:00Z")),
            ..Default::default()
        };

        for (now, link, certificate) in [
            ("2026-03-01T11:10:00Z", "down since 2026-03-01T08:00:00Z, for 3 hours", "in 30 days"),
            ("1970-01-01T00:01:00Z", "clock has been set back", "expires at 2026-04-01"),
            ("2026-05-01T00:00:00Z", "for 60 days", "expired at 2026-04-01"),
        ] {
            let text = status.describe(time(now)).concat().join("\n");
            assert!(text.contains(link) && text.contains(certificate), "{text}");
        }
    }
}
