//! Asks an upgraded node's agent to open a new connection to a server, which can verify a pod sooner than a heartbeat.
//!
//! The agent's existing connection would prove nothing, since it can outlive a broken route or firewall rule. Each pod
//! gets one check, in a task of its own so that a slow node delays no other. If it fails, the next heartbeat decides.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use crate::k8s::{PodInfo, Uid};
use crate::tunnel::registry::SessionRegistry;
use crate::tunnel::transport::wire::{self, path};
use crate::upgrade_api::wire::NewConnection;

/// The next heartbeat has come by then.
const TIMEOUT: Duration = Duration::from_secs(10);

/// By the pod's UID.
#[derive(Default)]
pub struct ConnectionChecks(Mutex<HashMap<Uid, Check>>);

struct Check {
    started_at: Arc<OnceLock<Timestamp>>,
    _task: AbortOnDropHandle<()>,
}

impl ConnectionChecks {
    /// Starts the pod's check if it has had none. Once that has succeeded, returns its start by the node's clock.
    pub fn poll(&self, registry: &Arc<SessionRegistry>, pod: &PodInfo) -> Option<Timestamp> {
        let start = || {
            let started_at = Arc::new(OnceLock::new());
            let (registry, node, result) = (registry.clone(), pod.node.clone(), started_at.clone());
            let exchange = async move {
                let mut stream = registry.open(&node, path::NEW_CONNECTION).await?;
                let answer: NewConnection = wire::receive(&mut stream, wire::MAX_MESSAGE_SIZE).await?;
                result.get_or_init(|| answer.started_at);
                anyhow::Ok(())
            };
            let task = tokio::spawn(async { drop(timeout(TIMEOUT, exchange).await) });
            Check { started_at, _task: AbortOnDropHandle::new(task) }
        };
        self.0.lock().entry(pod.uid.clone()).or_insert_with(start).started_at.get().copied()
    }

    pub fn retain(&self, keep: impl Fn(&Uid) -> bool) {
        self.0.lock().retain(|pod, _| keep(pod));
    }
}
