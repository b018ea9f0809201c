//! What people ask of a pod, and what that does to its state. Pure.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::hold::Hold;
use super::release::Release;
use super::state::{Phase, Request, State};
use super::view::LATEST;
use crate::cluster::{PodFacts, Refusal, Uid};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Verb {
    #[default]
    Upgrade,
    Withdraw,
    /// Fetch the images and stop there.
    Pull,
    Suspend,
    Resume,
}

/// Agents send this and keep it on disk, so fields may only be added.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Order {
    pub verb: Verb,
    pub namespace: String,
    pub name: String,
    /// The pod that the caller means, where it knows.
    pub uid: Option<Uid>,
    /// The revision that the caller consents to, or [`LATEST`]. By default the newest.
    pub revision: Option<String>,
    /// It was taken while the node was offline, so nobody is there to hear a refusal.
    pub deferred: bool,
}

pub struct Situation<'a> {
    pub pod: &'a PodFacts,
    pub release: &'a Release,
    /// After the order, if it is one that sets or lifts it.
    pub hold: Option<&'a Hold>,
    pub node_is_online: bool,
    pub now: Timestamp,
}

impl Order {
    /// The pod's state after this order. Repeating an order changes nothing, except that a failed pull is retried.
    pub fn decide(&self, by: &str, force: bool, situation: &Situation) -> Result<State, Refusal> {
        let Situation { pod, release, hold, .. } = *situation;
        let mut state = State::facing(release, pod);
        match self.verb {
            Verb::Upgrade | Verb::Pull => {
                if let Some(hold) = hold {
                    let message = format!("pod {} was {}; resume it first", pod.name, hold.message());
                    return Err(Refusal::new(409, message));
                }
                self.request(&mut state, by, force, situation)?;
            }
            Verb::Withdraw => state.request = None,
            Verb::Suspend | Verb::Resume => {}
        }
        let stored = State::of(pod);
        Ok(match (hold, state.pending_request()) {
            (Some(hold), _) => state.with(Phase::Suspended, hold.message()),
            _ if state == stored && stored.phase != Phase::Suspended => state,
            (None, Some(_)) if situation.node_is_online => state.with(Phase::Waiting, "the request is recorded"),
            (None, Some(_)) => state.with(Phase::Waiting, format!("node {} is offline", pod.node)),
            (None, None) => state.at_rest(),
        })
    }

    fn request(&self, state: &mut State, by: &str, force: bool, situation: &Situation) -> Result<(), Refusal> {
        let newest = &situation.release.revision;
        let named = self.revision.as_deref().map(crate::keys::normalize).filter(|revision| !revision.is_empty());
        let latest = named.as_deref() == Some(LATEST);
        let revision = named.filter(|_| !latest).map_or(newest.clone(), |named| named.as_str().into());
        let lapsed = revision != *newest;
        if lapsed && !self.deferred {
            return Err(Refusal::new(409, format!("revision {revision:.64} is not the newest, which is {newest}")));
        }
        let Some(target) = &mut state.target else { return Ok(()) };
        target.failure = None;
        let pull_only = self.verb == Verb::Pull;
        let asks_no_more = state.pending_request().is_some_and(|pending| {
            lapsed || pull_only || (!pending.pull_only && pending.force >= force && pending.latest == latest)
        });
        if !asks_no_more {
            let (uid, by, at) = (situation.pod.uid.clone(), by.to_owned(), situation.now);
            state.request = Some(Request { uid, revision, latest, by, at, force, pull_only, lapsed });
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pod() -> PodFacts {
        PodFacts { uid: "u".into(), name: "till-1".into(), revision: "v1".into(), ..Default::default() }
    }

    fn give(order: &Order, by: &str, pod: &mut PodFacts, newest: &str, hold: Option<&Hold>) -> Result<State, Refusal> {
        let release = Release { revision: newest.into(), ..Default::default() };
        let situation = Situation { pod, release: &release, hold, node_is_online: true, now: Timestamp::now() };
        let state = order.decide(by, by == "forcer", &situation)?;
        pod.marks = state.marks();
        Ok(state)
    }

    fn upgrade_to(revision: &str, deferred: bool) -> Order {
        Order { revision: Some(revision.into()), deferred, ..Default::default() }
    }

    #[test]
    fn up_to_date_pod_gets_no_request() {
        assert_eq!(give(&Order::default(), "ann", &mut pod(), "v1", None), Ok(State::default()));
    }

    #[test]
    fn repeated_request_changes_nothing_and_keeps_force() {
        let mut pod = pod();
        let first = give(&Order::default(), "forcer", &mut pod, "v2", None).unwrap();
        assert!(first.request.as_ref().unwrap().force);
        assert_eq!(give(&Order::default(), "bob", &mut pod, "v2", None), Ok(first.clone()));
        assert_eq!(give(&Order { verb: Verb::Pull, ..Default::default() }, "bob", &mut pod, "v2", None), Ok(first));
    }

    #[test]
    fn force_is_not_widened_by_one_who_lacks_it() {
        let mut pod = pod();
        give(&Order::default(), "forcer", &mut pod, "v2", None).unwrap();
        let request = give(&upgrade_to(" Latest", false), "bob", &mut pod, "v2", None).unwrap().request.unwrap();
        assert!(request.latest && !request.force);
    }

    #[test]
    fn stale_revision_is_refused_or_if_deferred_shown_as_lapsed() {
        assert_eq!(give(&upgrade_to("v2", false), "ann", &mut pod(), "v3", None).unwrap_err().code, 409);
        let state = give(&upgrade_to("v2", true), "ann", &mut pod(), "v3", None).unwrap();
        assert_eq!((state.phase, state.pending_request()), (Phase::Available, None));
        assert!(state.message.contains("lapsed"), "{}", state.message);
    }

    #[test]
    fn suspension_refuses_new_requests_and_keeps_a_pending_one() {
        let (mut pod, hold) = (pod(), Hold::default());
        let verb = |verb| Order { verb, ..Default::default() };
        give(&Order::default(), "ann", &mut pod, "v2", None).unwrap();
        assert_eq!(give(&verb(Verb::Suspend), "bob", &mut pod, "v2", Some(&hold)).unwrap().phase, Phase::Suspended);
        assert_eq!(give(&Order::default(), "ann", &mut pod, "v2", Some(&hold)).unwrap_err().code, 409);
        assert_eq!(give(&verb(Verb::Resume), "bob", &mut pod, "v2", None).unwrap().phase, Phase::Waiting);
        assert_eq!(give(&verb(Verb::Withdraw), "bob", &mut pod, "v2", None).unwrap().phase, Phase::Available);
    }

    #[test]
    fn request_copied_to_another_pod_counts_for_nothing() {
        let mut pod = pod();
        give(&Order::default(), "ann", &mut pod, "v2", None).unwrap();
        assert_eq!(State::of(&PodFacts { uid: "other".into(), ..pod }).request, None);
    }
}
