//! Which replica has which tunnel port: one ConfigMap, changed by compare-and-swap.

use std::collections::BTreeMap;

use anyhow::Context;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{ObjectMeta, PostParams};
use kube::{Api, Client};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tracing::{debug, info, warn};

use crate::cluster::replicas::{self, Replicas};
use crate::cluster::{Backoff, refusal_code, watch_one, watch_one_as};
use crate::keys::{self, TUNNEL_PORTS, entry, object};

/// Replica names, by port.
type Table = BTreeMap<String, String>;

/// The table without dead replicas, and with the lowest free port for `this` unless it has one.
fn settle(mut table: Table, alive: &Replicas, this: &str, wants: bool) -> (Table, Option<u16>) {
    table.retain(|_, replica| if replica == this { wants } else { alive.contains_key(replica) });
    let holder = |port: &u16| table.get(&port.to_string());
    let held = TUNNEL_PORTS.clone().find(|port| holder(port).is_some_and(|replica| replica == this));
    let port = held.or_else(|| TUNNEL_PORTS.clone().find(|port| wants && holder(port).is_none()));
    table.extend(port.map(|port| (port.to_string(), this.into())));
    (table, port)
}

fn api(client: &Client) -> Api<ConfigMap> {
    Api::namespaced(client.clone(), keys::NAMESPACE)
}

async fn update(client: &Client, this: &str, wants: bool) -> anyhow::Result<Option<u16>> {
    let stored = api(client).get_opt(object::TUNNEL_PORTS).await?;
    // Read after the table: whoever is in that had announced itself by then.
    let alive = replicas::list(client).await?;
    anyhow::ensure!(!wants || alive.contains_key(this), "this replica has not announced itself yet");
    let before = stored.as_ref().and_then(|stored| stored.data.clone()).unwrap_or_default();
    let (table, port) = settle(before.clone(), &alive, this, wants);
    if table != before {
        let (data, params) = (Some(table), PostParams::default());
        let metadata = ObjectMeta { name: Some(object::TUNNEL_PORTS.into()), ..Default::default() };
        match stored {
            Some(stored) => api(client).replace(object::TUNNEL_PORTS, &params, &ConfigMap { data, ..stored }).await?,
            None => api(client).create(&params, &ConfigMap { metadata, data, ..Default::default() }).await?,
        };
    }
    if wants { port.map(Some).context("every tunnel port is taken") } else { Ok(None) }
}

/// Holds a port whenever the settings ask for the port record, and frees those of dead replicas.
pub async fn keep_claim(
    client: Client,
    this: String,
    mut alive: watch::Receiver<Replicas>,
    claim: watch::Sender<Option<u16>>,
) {
    let mut tasks = JoinSet::new();
    let is_on = |settings: Option<ConfigMap>| {
        settings.and_then(|settings| keys::boolean(settings.data?.get(entry::PORT_RECORD)?)).unwrap_or(false)
    };
    let mut on = watch_one_as(&mut tasks, api(&client), object::SETTINGS, is_on).await;
    let mut table = watch_one(&mut tasks, api(&client), object::TUNNEL_PORTS).await;
    let mut backoff = Backoff::default();
    loop {
        let (wants, exists) = (*on.borrow_and_update(), table.borrow_and_update().is_some());
        if !wants {
            claim.send_if_modified(|port| port.take().is_some());
        }
        let is_announced = alive.borrow_and_update().contains_key(&this);
        if is_announced && (wants || exists) {
            match update(&client, &this, wants).await {
                Ok(port) if claim.send_if_modified(|held| std::mem::replace(held, port) != port) => {
                    info!(port, "claimed a tunnel port")
                }
                Ok(_) => backoff.reset(),
                Err(error) => {
                    match error.downcast_ref().and_then(refusal_code) {
                        Some(409) => debug!("another replica claimed a tunnel port first"),
                        _ => warn!(error = format!("{error:#}"), "cannot claim a tunnel port; retrying"),
                    }
                    backoff.pause().await;
                    continue;
                }
            }
        }
        tokio::select! {
            _ = on.changed() => {}
            _ = table.changed() => {}
            _ = alive.changed() => {}
        }
    }
}

/// For the last replica to stop, whose port no other would free.
pub async fn release(client: &Client, this: &str) {
    if let Err(error) = update(client, this, false).await {
        debug!(%error, "left the tunnel port for another replica to free");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn replica_keeps_its_port_and_a_newcomer_gets_a_dead_ones() {
        let alive = |names: &[&str]| names.iter().map(|name| (name.to_string(), ([0, 0, 0, 0], 0).into())).collect();
        let (table, a) = settle(Table::new(), &alive(&["a", "b"]), "a", true);
        let (table, b) = settle(table, &alive(&["a", "b"]), "b", true);
        let (table, b_again) = settle(table, &alive(&["b", "c"]), "b", true);
        let (table, c) = settle(table, &alive(&["b", "c"]), "c", true);
        assert_eq!([a, b, b_again, c], [10351, 10352, 10352, 10351].map(Some));
        assert_eq!(settle(table, &alive(&["b", "c"]), "b", false), ([("10351".into(), "c".into())].into(), None));
    }
}
