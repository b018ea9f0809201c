//! How far a rollout has come through its waves.

use super::Fleet;
use super::site::{Reach, Standing};
use crate::upgrade::ledger::{WaveProgress, has_lasted};

/// The first wave that has not passed. Its nodes, and those of earlier waves, may be upgraded.
#[derive(Default)]
pub(super) struct Front {
    pub wave: usize,
    pub name: String,
    /// What keeps it from passing; empty for the last wave, which nothing follows.
    pub waits_for: String,
}

pub(super) fn advance(fleet: &Fleet, standings: &[Standing]) -> (WaveProgress, Front) {
    let stored = &fleet.ledger.waves;
    let waves = fleet.policy.waves.as_ref().filter(|_| standings.iter().any(|standing| standing.outdated));
    let Some(waves) = waves else { return (stored.clone(), Front { wave: usize::MAX, ..Default::default() }) };
    let revision = fleet.release.revision.clone();
    let mut progress =
        if stored.revision == revision { stored.clone() } else { WaveProgress { revision, ..Default::default() } };

    for (wave, name) in waves.names.iter().enumerate() {
        let mark = progress.marks.entry(name.clone()).or_default();
        if mark.passed {
            continue;
        }
        let members: Vec<_> = standings.iter().filter(|standing| standing.wave == wave).collect();
        mark.proven |= members.iter().any(|member| {
            let pod = member.site.pod.as_deref().filter(|pod| !pod.terminating && !member.outdated);
            member.turn.is_none()
                && member.reach != Reach::Offline
                && pod.is_some_and(|pod| has_lasted(pod, fleet.now, fleet.min_ready))
        });
        // A node that an earlier release left dark says nothing about this one.
        let on_trial =
            |member: &Standing| !member.outdated && member.turn.is_none_or(|turn| turn.revision == progress.revision);
        let unhealthy = members.iter().any(|member| member.trouble.is_some() && on_trial(member));
        let unfinished =
            members.iter().any(|member| member.is_pending() || (member.turn.is_some() && on_trial(member)));
        if unhealthy {
            mark.soaking_since = None;
        } else if mark.proven && !unfinished {
            mark.soaking_since.get_or_insert(fleet.now);
        }
        let waits_for = match mark.soaking_since {
            _ if members.is_empty() => format!("has no node; label one {}={name}", waves.label),
            _ if unhealthy => "has a failing pod".into(),
            _ if unfinished => "is being upgraded".into(),
            None => "has no proven pod; its nodes are offline or suspended".into(),
            Some(since) if fleet.now.duration_since(since) < waves.soak => {
                format!("soaks until {:.0}", since.saturating_add(waves.soak).unwrap_or(since))
            }
            Some(_) => {
                mark.passed = true;
                continue;
            }
        };
        return (progress, Front { wave, name: name.clone(), waits_for });
    }
    (progress, Front { wave: waves.names.len(), ..Default::default() })
}
