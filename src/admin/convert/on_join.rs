//! `holdfast convert --watch`, which converts nodes as they join.
//!
//! It watches the Nodes that match the edge selector, and runs an ordinary conversion for those that are ready and not
//! converted yet. It leaves converted nodes alone, so it never undoes a later change to one of them.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use anyhow::{Context, ensure};
use k8s_openapi::api::core::v1::Node;
use kube::Api;
use kube::api::ListParams;
use kube::runtime::watcher::Config;
use tokio::sync::watch;
use tokio::time::{Instant, timeout};

use super::record::Record;
use super::{Conversion, NodeSelection, Observer};
use crate::edge::node_setup::CacheOptions;
use crate::k8s::{NodeInfo, NodeRole, Uid, Update, watch_all};
use crate::keys::node::{CLOUD, CONTROL_PLANE};

/// A failed attempt may have restarted the node's kubelet, so the next one is not made at once.
const RETRY_DELAY: Duration = Duration::from_mins(5);
const RETRY_CHECK_INTERVAL: Duration = Duration::from_secs(10);

/// The names of the nodes to convert. A node that joins again has a new UID, and so does not wait for a retry.
type Pending = BTreeMap<Uid, String>;

struct JoinedNode {
    info: NodeInfo,
    record: Option<Record>,
}

impl JoinedNode {
    fn read(node: Node) -> Self {
        Self { record: Record::of(&node), info: node.into() }
    }

    fn needs_conversion(&self, cache: &CacheOptions) -> bool {
        let labels = &self.info.labels;
        let is_cloud = NodeRole::has_cloud_label(labels) || labels.contains_key(CONTROL_PLANE);
        let is_linux = labels.get("kubernetes.io/os").is_none_or(|os| os == "linux");

        let lacks_cache = |record: &Record| cache.wants_cache(record.cache.as_ref()) && !record.cache_ready;
        self.info.ready && is_linux && !is_cloud && self.record.as_ref().is_none_or(lacks_cache)
    }
}

impl Conversion {
    /// Returns only if it cannot start. A run that fails is reported to the observer, and repeated later.
    pub async fn run_on_join(&self, observer: &dyn Observer) -> anyhow::Result<()> {
        let selector = self.edge.selector.as_deref().filter(|selector| !selector.trim().is_empty());
        let selector = selector.context("--watch needs an --edge-node-selector that is not empty")?;

        let nodes = Api::<Node>::all(self.client.clone());
        let first_matching = |selector: &str| ListParams::default().labels(selector).limit(1);
        nodes
            .list_metadata(&first_matching(selector))
            .await
            .context("cannot list the nodes that match the selector")?;
        // A first conversion takes every node that it is not given for a cloud node.
        let cloud_node = nodes.list_metadata(&first_matching(&format!("{CLOUD}=true"))).await?.items.pop();
        ensure!(cloud_node.is_some(), "no node is a cloud node yet; run holdfast convert --cloud-nodes first");
        observer.cluster_step(&format!("waiting for nodes that match {selector}"));

        let (sender, pending) = watch::channel(Pending::new());
        let apply = |update| sender.send_modify(|pending| self.apply_update(pending, update));
        tokio::join!(
            watch_all(nodes, Config::default().labels(selector), JoinedNode::read, apply),
            self.convert_pending(pending, observer),
        );
        Ok(())
    }

    fn apply_update(&self, pending: &mut Pending, update: Update<JoinedNode>) {
        let changed = match update {
            Update::Listed(nodes) => {
                pending.clear();
                nodes
            }
            Update::Applied(node) => vec![node],
            Update::Deleted(node) => return drop(pending.remove(&node.info.uid)),
        };

        for node in changed {
            if node.needs_conversion(&self.cache) {
                pending.insert(node.info.uid, node.info.name.to_string());
            } else {
                pending.remove(&node.info.uid);
            }
        }
    }

    async fn convert_pending(&self, mut pending: watch::Receiver<Pending>, observer: &dyn Observer) {
        let mut attempts = HashMap::<Uid, Instant>::new();
        loop {
            let _ = timeout(RETRY_CHECK_INTERVAL, pending.changed()).await;
            attempts.retain(|_, attempted| attempted.elapsed() < RETRY_DELAY);

            let mut due = pending.borrow().clone();
            due.retain(|uid, _| !attempts.contains_key(uid));
            if due.is_empty() {
                continue;
            }

            let edge = NodeSelection { names: Some(due.values().cloned().collect()), selector: None };
            if let Err(error) = (Self { edge, ..self.clone() }).plan_and_run(observer).await {
                observer.cluster_step(&format!("error: {error:#}"));
            }
            attempts.extend(due.into_keys().map(|uid| (uid, Instant::now())));
        }
    }

    async fn plan_and_run(&self, observer: &dyn Observer) -> anyhow::Result<()> {
        let plan = self.plan().await?;
        for line in plan.describe().into_iter().chain(plan.warnings.iter().map(|warning| format!("warning: {warning}")))
        {
            observer.cluster_step(&line);
        }
        self.run(plan, observer).await
    }
}
