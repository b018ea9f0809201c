//! Assigns a tunnel port to each replica.
//!
//! The assignments are in one ConfigMap. Every replica edits it for itself, and the ConfigMap's `resourceVersion` keeps
//! two replicas from taking the same port. With each edit, a replica also frees the ports of those that no longer run.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{ObjectMeta, PostParams};
use kube::{Api, Client};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tracing::{Instrument, debug, info, info_span, warn};

use crate::k8s::replicas::{self, Replicas};
use crate::k8s::{Backoff, status_code, watch_one, watch_one_mapped};
use crate::keys::{self, TUNNEL_PORTS, entry, object};
use crate::parse;

/// The ConfigMap's data: for each assigned port, the name of its replica.
type Assignments = BTreeMap<String, String>;

/// Why a port could not be claimed or released. A retry can fix each of these.
#[derive(Debug, thiserror::Error)]
enum ClaimError {
    /// The other replicas would take this one for dead, and free its port again.
    #[error("this replica has not created its Lease yet")]
    NoLease,
    #[error("every tunnel port is taken")]
    NoFreePort,
    #[error("another replica changed the port assignments first")]
    Conflict,
    #[error(transparent)]
    Api(kube::Error),
}

impl From<kube::Error> for ClaimError {
    fn from(error: kube::Error) -> Self {
        if status_code(&error) == Some(409) { Self::Conflict } else { Self::Api(error) }
    }
}

/// Holds a port for `replica` whenever the settings turn the override on, and publishes it in `claim`. Never returns.
pub async fn keep_claim(
    client: Client,
    replica: String,
    mut live_replicas: watch::Receiver<Replicas>,
    claim: watch::Sender<Option<u16>>,
) {
    let mut watches = JoinSet::new();
    let mut enabled = watch_one_mapped(&mut watches, config_maps(&client), object::SETTINGS, is_override_enabled).await;
    let mut assignments = watch_one(&mut watches, config_maps(&client), object::TUNNEL_PORTS).await;
    let mut backoff = Backoff::default();

    loop {
        let is_enabled = *enabled.borrow_and_update();
        let assignments_exist = assignments.borrow_and_update().is_some();
        if !is_enabled {
            // This replica stops overriding ports at once, even if it cannot update the ConfigMap.
            publish(&claim, None);
        }

        let has_lease = live_replicas.borrow_and_update().contains_key(&replica);
        if has_lease && (is_enabled || assignments_exist) {
            let span = info_span!("reconcile_tunnel_port", enabled = is_enabled);
            match reconcile(&client, &replica, is_enabled).instrument(span).await {
                Ok(port) => {
                    let has_changed = publish(&claim, port);
                    if has_changed { info!(port, "claimed a tunnel port") } else { backoff.reset() }
                }
                Err(error) => {
                    log_failure(error);
                    backoff.sleep().await;
                    continue;
                }
            }
        }

        tokio::select! {
            _ = enabled.changed() => {}
            _ = assignments.changed() => {}
            _ = live_replicas.changed() => {}
        }
    }
}

/// Frees the port of a replica that is shutting down. If it is the last one, no other replica would.
pub async fn release(client: &Client, replica: &str) {
    if let Err(error) = reconcile(client, replica, false).await {
        debug!(%error, "left the tunnel port for another replica to free");
    }
}

fn is_override_enabled(settings: Option<ConfigMap>) -> bool {
    let data = settings.and_then(|settings| settings.data).unwrap_or_default();
    data.get(entry::KUBELET_PORT_OVERRIDE).and_then(|value| parse::parse_boolean(value)).unwrap_or(false)
}

/// Sets the claimed port, and notifies the receivers only if it has changed. Returns whether it has.
fn publish(claim: &watch::Sender<Option<u16>>, port: Option<u16>) -> bool {
    claim.send_if_modified(|current| std::mem::replace(current, port) != port)
}

fn log_failure(error: ClaimError) {
    match error {
        // This is normal when several replicas start together.
        ClaimError::Conflict => debug!("another replica claimed a tunnel port first"),
        error => warn!(error = format!("{:#}", anyhow::Error::new(error)), "cannot claim a tunnel port; retrying"),
    }
}

/// Updates the ConfigMap so that `replica` has a port if it wants one, and otherwise has none. Returns that port.
async fn reconcile(client: &Client, replica: &str, wants_port: bool) -> Result<Option<u16>, ClaimError> {
    let stored = config_maps(client).get_opt(object::TUNNEL_PORTS).await?;
    // The Leases are read second. A replica creates its Lease before it claims a port, so every running replica in the
    // ConfigMap is then in this list too.
    let live_replicas = replicas::list(client).await?;
    if wants_port && !live_replicas.contains_key(replica) {
        return Err(ClaimError::NoLease);
    }

    let before = stored.as_ref().and_then(|stored| stored.data.clone()).unwrap_or_default();
    let mut assignments = before.clone();
    let port = assign(&mut assignments, &live_replicas, replica, wants_port);
    if assignments != before {
        save(client, stored, assignments).await?;
    }

    if wants_port && port.is_none() {
        return Err(ClaimError::NoFreePort);
    }
    Ok(port)
}

/// Frees the ports of dead replicas. If `replica` wants a port, it keeps its own or gets the lowest free one.
fn assign(assignments: &mut Assignments, live_replicas: &Replicas, replica: &str, wants_port: bool) -> Option<u16> {
    assignments.retain(|_, holder| if holder == replica { wants_port } else { live_replicas.contains_key(holder) });
    if !wants_port {
        return None;
    }

    let holder_of = |port: &u16| assignments.get(&port.to_string()).map(String::as_str);
    let held_port = TUNNEL_PORTS.clone().find(|port| holder_of(port) == Some(replica));
    let port = held_port.or_else(|| TUNNEL_PORTS.clone().find(|port| holder_of(port).is_none()))?;

    assignments.insert(port.to_string(), replica.into());
    Some(port)
}

/// Writes the assignments. It fails with a conflict if the ConfigMap has changed since `stored` was read.
async fn save(client: &Client, stored: Option<ConfigMap>, assignments: Assignments) -> kube::Result<()> {
    let api = config_maps(client);
    let params = PostParams::default();
    let data = Some(assignments);

    match stored {
        Some(stored) => api.replace(object::TUNNEL_PORTS, &params, &ConfigMap { data, ..stored }).await?,
        None => {
            let metadata = ObjectMeta { name: Some(object::TUNNEL_PORTS.into()), ..Default::default() };
            api.create(&params, &ConfigMap { metadata, data, ..Default::default() }).await?
        }
    };
    Ok(())
}

fn config_maps(client: &Client) -> Api<ConfigMap> {
    Api::namespaced(client.clone(), keys::NAMESPACE)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn live(names: &[&str]) -> Replicas {
        names.iter().map(|name| (name.to_string(), ([0, 0, 0, 0], 0).into())).collect()
    }

    #[test]
    fn replica_keeps_its_port_and_a_new_replica_gets_the_port_of_a_dead_one() {
        let mut assignments = Assignments::new();
        assert_eq!(assign(&mut assignments, &live(&["a", "b"]), "a", true), Some(10351));
        assert_eq!(assign(&mut assignments, &live(&["a", "b"]), "b", true), Some(10352));

        assert_eq!(assign(&mut assignments, &live(&["b", "c"]), "b", true), Some(10352));
        assert_eq!(assign(&mut assignments, &live(&["b", "c"]), "c", true), Some(10351));

        assert_eq!(assign(&mut assignments, &live(&["b", "c"]), "b", false), None);
        assert_eq!(assignments, Assignments::from([("10351".into(), "c".into())]));
    }
}
