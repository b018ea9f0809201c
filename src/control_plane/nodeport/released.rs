//! Records the NodePorts that Services have recently released, so that they can get them back.
//!
//! A Service's deletion and its creation may be reviewed by different replicas a moment apart. So a deletion waits for
//! its entry to be saved, and a creation reads the ConfigMap anew. Neither waits long for a busy API server, because
//! each replica also learns of every release from its own watch, and can answer from that. A recorded port is not
//! reserved, so it is checked to be free before it is restored.
//!
//! Anyone who can reach a webhook can send it a forged review. So the ports that are stored come from the API server,
//! and never from the review.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{anyhow, bail};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Service;
use kube::runtime::watcher;
use kube::{Api, Client};
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout_at};
use tracing::{debug, warn};

use super::batch::Batcher;
use super::holders::{Holder, Holders};
use super::record::{Entry, Lookup, NoRoom, ServiceKey};
use super::store::Store;
use super::{Assignment, Spec, allocator, ports_to_restore, releases_ports};
use crate::k8s::{ResourceVersion, describe_any, watch_all};
use crate::keys::object::NODE_PORTS;

/// How long a write that releases ports may wait for the API server. The webhook for deletions has a timeout of 1 s.
const RECORD_TIMEOUT: Duration = Duration::from_millis(400);
/// How long a write that needs ports may wait for the ConfigMap, and then for everything. With the time above, that is
/// less than kube-apiserver's timeout for the webhook, after which the client would get no warning.
const READ_TIMEOUT: Duration = Duration::from_millis(1500);
const RESTORE_TIMEOUT: Duration = Duration::from_millis(2500);
/// Limits the reviews that make requests of their own, which few need to.
const MAX_UNSHARED_REQUESTS: usize = 16;

/// The record of released NodePorts.
pub struct ReleasedPorts {
    client: Client,
    store: Arc<Store>,
    holders: Arc<Mutex<Holders>>,
    shared_read: Batcher<(), ()>,
    /// Takes NodePorts, and returns those of the whole batch that are taken.
    shared_probe: Batcher<BTreeSet<i32>, Arc<BTreeSet<i32>>>,
    unshared_requests: Semaphore,
}

/// The recorded ports that a Service should get back, split by whether it can.
#[derive(Debug, Default)]
pub struct Restorable {
    pub free: Vec<Assignment>,
    /// The NodePorts that are no longer free.
    pub taken: BTreeSet<i32>,
    /// The NodePorts that two of its ports had in common, and that only one of them can get.
    pub shared: BTreeSet<i32>,
}

impl ReleasedPorts {
    /// Starts the tasks that keep the record. `retention` is how long an entry is valid, and zero turns the feature off.
    pub fn start(tasks: &mut JoinSet<()>, client: &Client, retention: SignedDuration) -> Option<Self> {
        if retention.is_zero() {
            return None;
        }

        let store = Arc::new(Store::new(client.clone(), retention));
        let holders = Arc::<Mutex<Holders>>::default();
        tasks.spawn(follow_services(client.clone(), holders.clone(), store.clone()));

        let saver = store.clone();
        tasks.spawn(async move { saver.keep_saving().await });

        let reader = store.clone();
        let shared_read = Batcher::start(tasks, move |_| {
            let store = reader.clone();
            async move { store.refresh().await }
        });

        let prober = client.clone();
        let shared_probe = Batcher::start(tasks, move |batch: Vec<BTreeSet<i32>>| {
            let client = prober.clone();
            let node_ports = batch.into_iter().flatten().collect();
            async move { allocator::find_taken(&client, node_ports).await.map(Arc::new) }
        });

        let unshared_requests = Semaphore::new(MAX_UNSHARED_REQUESTS);
        Some(Self { client: client.clone(), store, holders, shared_read, shared_probe, unshared_requests })
    }

    /// Records the ports that the Service has now. `version` is the Service's version according to the review.
    ///
    /// An error means that the Service may not get the ports back.
    pub async fn record(&self, key: &ServiceKey, version: ResourceVersion) -> anyhow::Result<()> {
        let deadline = Instant::now() + RECORD_TIMEOUT;
        let watched = || self.holders.lock().get(key).filter(|holder| holder.version >= version).cloned();
        let holder = match watched() {
            Some(holder) => Some(holder),
            // The watch may have caught up in the meantime.
            None => before(deadline, self.get_service(key)).await.or_else(|error| watched().map(Some).ok_or(error))?,
        };
        let Some(holder) = holder.filter(|holder| releases_ports(&holder.spec, None)) else { return Ok(()) };

        if self.store.add(key, Entry::new(holder.spec, holder.version, Timestamp::now())) == Err(NoRoom) {
            bail!("namespace {} has used up its share of the ConfigMap {NODE_PORTS}", key.namespace());
        }
        match timeout_at(deadline, self.store.wait_until_saved(key)).await {
            Ok(Err(cause)) => bail!("they are lost if the servers restart before they are saved: {cause}"),
            // A slow write goes on, and until it is done the replicas answer from their watches.
            Ok(Ok(())) | Err(_) => Ok(()),
        }
    }

    /// Finds the recorded ports that `new` should get back. `old` is `None` if the Service is being created.
    ///
    /// An error means that the Service may have had ports, and does not get them back.
    pub async fn restorable(&self, key: &ServiceKey, old: Option<&Spec>, new: &Spec) -> anyhow::Result<Restorable> {
        let started = Instant::now();
        let read = before(started + READ_TIMEOUT, self.shared_read.call(())).await;
        let Some(released) = self.released_spec(key, old)? else { return read.map(|()| Restorable::default()) };

        let mut restorable = ports_to_restore(&released, old, new);
        drop(released);
        if restorable.free.is_empty() {
            return Ok(restorable);
        }

        // Creating a Service that exists must fail with AlreadyExists, and a complaint about its ports would hide that.
        let deadline = started + RESTORE_TIMEOUT;
        let is_create = old.is_none();
        let exists = async || matches!(before(deadline, self.get_service(key)).await, Ok(Some(_)));
        let seems_to_exist = self.holders.lock().get(key).is_some();
        if is_create && seems_to_exist && exists().await {
            return Ok(Restorable::default());
        }

        let node_ports = restorable.free.iter().map(Assignment::node_port).collect();
        restorable.taken = self.find_taken(key, node_ports, deadline).await?;
        if is_create && !restorable.taken.is_empty() && exists().await {
            return Ok(Restorable::default());
        }
        restorable.free.retain(|assignment| !restorable.taken.contains(&assignment.node_port()));
        Ok(restorable)
    }

    /// The spec that the Service had when it last released ports.
    fn released_spec(&self, key: &ServiceKey, old: Option<&Spec>) -> anyhow::Result<Option<Spec>> {
        // If the watch shows ports that the review says are gone, it has yet to report their release.
        let is_released = |holder: &&Holder| !holder.opts_out && releases_ports(&holder.spec, old);
        let unreported = self.holders.lock().get(key).filter(is_released).cloned();

        match (self.store.look_up(key), unreported) {
            (Lookup::Found(entry), Some(holder)) if holder.version > entry.version => Ok(Some(holder.spec)),
            (Lookup::Found(entry), _) => Ok(Some(entry.spec)),
            (_, Some(holder)) => Ok(Some(holder.spec)),
            (Lookup::Absent, None) => Ok(None),
            (Lookup::Damaged, None) => bail!("its entry in the ConfigMap {NODE_PORTS} cannot be read"),
            (Lookup::PossiblyRefused, None) => {
                let namespace = key.namespace();
                bail!("if it had any, they were not recorded: {namespace} has used up its share of {NODE_PORTS}")
            }
        }
    }

    /// Those of `node_ports` that the Service cannot have.
    async fn find_taken(
        &self,
        key: &ServiceKey,
        node_ports: BTreeSet<i32>,
        deadline: Instant,
    ) -> anyhow::Result<BTreeSet<i32>> {
        let seemingly_taken = || -> BTreeSet<i32> {
            let holders = self.holders.lock();
            node_ports.iter().copied().filter(|node_port| holders.is_held_by_another(*node_port, key)).collect()
        };

        // A taken port takes several requests to single out, which the other reviews in a batch would wait for.
        let probe = async {
            if seemingly_taken().is_empty() {
                let taken_in_batch = self.shared_probe.call(node_ports.clone()).await?;
                return Ok(&*taken_in_batch & &node_ports);
            }
            let _permit = self.unshared_requests.acquire().await?;
            allocator::find_taken(&self.client, node_ports.clone()).await
        };

        match before(deadline, probe).await {
            // If the watch is wrong, the write fails and can be repeated. A port that is not asked for is gone for good.
            Err(error) if self.holders.lock().is_synced => {
                debug!(error = describe_any(error), "cannot probe NodePorts; relying on the watch");
                Ok(seemingly_taken())
            }
            result => result,
        }
    }

    async fn get_service(&self, key: &ServiceKey) -> anyhow::Result<Option<Holder>> {
        let _permit = self.unshared_requests.acquire().await?;
        let services = Api::<Service>::namespaced(self.client.clone(), key.namespace());
        Ok(services.get_opt(key.name()).await?.map(Holder::from))
    }
}

/// Keeps `holders` current, and records each release that the watch shows. It never returns.
async fn follow_services(client: Client, holders: Arc<Mutex<Holders>>, store: Arc<Store>) {
    let apply = |update| {
        // The lock is held throughout, so that a review finds a Service either here or in the record.
        let mut holders = holders.lock();
        for Holder { key, version, spec, .. } in holders.apply(update) {
            if store.add(&key, Entry::new(spec, version, Timestamp::now())) == Err(NoRoom) {
                warn!(namespace = key.namespace(), name = key.name(), "no room to record a Service's NodePorts");
            }
        }
    };
    watch_all(Api::<Service>::all(client), watcher::Config::default(), Holder::from, apply).await;
}

async fn before<T>(deadline: Instant, request: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    timeout_at(deadline, request).await.unwrap_or_else(|_| Err(anyhow!("the API server did not answer in time")))
}
