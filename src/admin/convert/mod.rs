//! Converts an ordinary cluster into one with cloud and edge nodes, and reverts that.
//!
//! [`Conversion`] and [`Reversion`] work the same way. They compute a plan from the current state of the cluster, and
//! the command shows it to the operator. They then take a [`lock`], plan again, and process the nodes in parallel.
//! Work on a node's host runs as a [`node_job`], and changes to a Node are kept in its [`record`].
//!
//! Every step is idempotent, so a run can be killed at any point and then started again.

mod cache;
mod command;
mod conversion;
mod disruption;
pub mod dns;
mod job_manifest;
mod lock;
mod node_job;
mod on_join;
mod plan;
mod prechecks;
pub mod record;
mod revert;
mod revert_plan;
mod selection;

use std::time::Duration;

use kube::api::ListParams;

pub use self::conversion::Conversion;
pub use self::node_job::NodeJobError;
pub use self::plan::EdgeTaint;
pub use self::revert::Reversion;
pub use self::selection::NodeSelection;
use crate::keys;

/// How often a run checks on a Job or on an agent's pod.
const POLL_INTERVAL: Duration = Duration::from_millis(400);

/// Options that `convert` and `revert` share.
#[derive(Clone)]
pub struct RunOptions {
    /// The image of the Jobs, if it differs from the installed image.
    pub job_image: Option<String>,
    /// How many nodes are processed at a time.
    pub parallel: usize,
    /// Applies to each step separately.
    pub timeout: Duration,
}

/// Receives the progress of a run.
pub trait Observer {
    /// Reports a step that concerns the whole cluster.
    fn cluster_step(&self, message: &str);
    fn node_step(&self, node: &str, message: &str);
    /// Called once for each node. On success, `outcome` describes the node's new state.
    fn node_finished(&self, node: &str, outcome: Result<&str, &NodeJobError>);
}

/// Selects the pods of one of Holdfast's components on one node.
fn pods_on_node(component: &str, node: &str) -> ListParams {
    ListParams::default().labels(&keys::label::selector(component)).fields(&format!("spec.nodeName={node}"))
}
