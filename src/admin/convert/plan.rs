//! Decides what `convert` must do to each node. It makes no API calls.
//!
//! [`plan`] fills in the node sets that the operator left out, validates them, and compares each Node with the state
//! that it should have.

use k8s_openapi::api::core::v1::{Node, Taint};
use kube::ResourceExt;

use super::command::{CommandStep, InstalledCommand};
use super::record::{Edit, Record, current_value, has_autonomy};
use super::selection::{NodeNames, join, names_where};
use crate::edge::node_setup::{CacheOptions, CacheSetup, WorkingMode};
use crate::k8s::{NodeInfo, NodeRole};
use crate::keys::node::{
    AUTONOMY, AUTONOMY_DURATION, CLOUD, CONTROL_PLANE, EDGE, EDGE_TAINT, OPENYURT_NODE_POOL, SITE,
};

/// What the operator asked for. A node set is `None` if its flags were not given.
#[derive(Default)]
pub struct DesiredState {
    pub cloud: Option<NodeNames>,
    pub edge: Option<NodeNames>,
    pub autonomous: Option<NodeNames>,
    pub cache: CacheOptions,
    pub image: String,
    /// `None` leaves each edge node's taint as it is.
    pub edge_taint: Option<EdgeTaint>,
    /// The edge nodes' site. An empty name removes the label, and `None` leaves it as it is.
    pub site: Option<String>,
    /// The value of `--command-dir`.
    pub command_dir: Option<String>,
    /// The nodes whose kubelet is seen to use the kubelet proxy, whatever their records say.
    pub using_cache: NodeNames,
}

/// The values of `--edge-taint`.
#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum EdgeTaint {
    /// Only pods that tolerate the taint are scheduled onto edge nodes
    #[value(name = "NoSchedule", alias = "true")]
    NoSchedule,
    /// Other pods are scheduled there only if no other node fits; DaemonSets need no toleration
    #[value(name = "PreferNoSchedule")]
    PreferNoSchedule,
    /// Remove the taint
    #[value(name = "false")]
    Off,
}

#[derive(Debug, PartialEq)]
pub enum CacheStep {
    Install(CacheSetup),
    Remove(CacheSetup),
}

/// The work to do on one node.
#[derive(Debug)]
pub struct NodeTask {
    pub name: String,
    pub mode: WorkingMode,
    pub online: bool,
    /// Whether the prepare Job must succeed before the edits are made.
    pub needs_prepare_job: bool,
    pub edits: Vec<Edit>,
    pub cache: Option<CacheStep>,
    pub command: Option<CommandStep>,
}

impl NodeTask {
    pub fn is_noop(&self) -> bool {
        !self.needs_prepare_job && self.edits.is_empty() && self.cache.is_none() && self.command.is_none()
    }

    /// Adds this task to the node's record, and returns the edits to make.
    pub fn record_in(&self, node: &Node, record: &mut Record) -> Vec<Edit> {
        if self.needs_prepare_job {
            record.mode = Some(self.mode);
        }
        record.track(node, &self.edits);
        self.edits.clone()
    }

    pub fn describe(&self) -> String {
        let mut steps = Vec::new();

        if self.needs_prepare_job {
            let role = if self.mode == WorkingMode::Edge { "an edge node" } else { "a cloud node" };
            steps.push(format!("check it and make it {role}"));
        }

        let autonomy_edit = self.edits.iter().find(|(key, _)| [AUTONOMY, AUTONOMY_DURATION].contains(key));
        match autonomy_edit {
            Some((_, Some(_))) => steps.push("turn autonomy on".into()),
            Some((_, None)) => steps.push("turn autonomy off".into()),
            None => {}
        }

        match self.edits.iter().find(|(key, _)| *key == EDGE_TAINT) {
            Some((_, Some(effect))) => steps.push(format!("add the taint {EDGE_TAINT}:{effect}")),
            Some((_, None)) => steps.push(format!("remove the taint {EDGE_TAINT}")),
            None => {}
        }

        match self.edits.iter().find(|(key, _)| *key == SITE) {
            Some((_, Some(site))) => steps.push(format!("put it in the site {site}")),
            Some((_, None)) => steps.push("take it out of its site".into()),
            None => {}
        }

        match &self.cache {
            Some(CacheStep::Install(setup)) => {
                steps.push(format!(
                    "install the kubelet proxy {}, which restarts its kubelet and kube-proxy",
                    setup.image
                ));
            }
            Some(CacheStep::Remove(_)) => {
                steps.push("remove the kubelet proxy, which restarts its kubelet and kube-proxy".into())
            }
            None => {}
        }

        steps.extend(self.command.as_ref().map(CommandStep::describe));

        let needs_a_job = self.needs_prepare_job || self.cache.is_some();
        let remark = if needs_a_job && !self.online { " (offline, so it is left for a later run)" } else { "" };
        format!("{}: {}{remark}", self.name, steps.join("; "))
    }
}

/// The node sets of a [`DesiredState`], with the defaults filled in.
struct Assignment {
    cloud: NodeNames,
    edge: NodeNames,
    autonomous: NodeNames,
}

/// Returns a task for each node in scope, with the cloud nodes first, or else every problem with the request.
pub fn plan(desired: &DesiredState, nodes: &[Node]) -> Result<Vec<NodeTask>, Vec<String>> {
    let assignment = assign(desired, nodes);

    let problems = validate(desired, &assignment, nodes);
    if !problems.is_empty() {
        return Err(problems);
    }

    let mut tasks: Vec<_> = nodes.iter().filter_map(|node| plan_node(desired, &assignment, node)).collect();
    tasks.sort_by_key(|task| (task.mode == WorkingMode::Edge, task.name.clone()));
    Ok(tasks)
}

fn assign(desired: &DesiredState, nodes: &[Node]) -> Assignment {
    let all = names_where(nodes, |_| true);
    let earlier_cloud = names_where(nodes, |node| NodeRole::has_cloud_label(node.labels()));

    let cloud = match (&desired.cloud, &desired.edge) {
        (Some(cloud), _) => cloud.clone(),
        // On a first run that names only edge nodes, every other node without the edge label is a cloud node.
        (None, Some(edge)) if earlier_cloud.is_empty() => &(&all - edge) - &current_edge_nodes(nodes),
        (None, Some(edge)) => &earlier_cloud - edge,
        (None, None) => earlier_cloud,
    };
    let edge = desired.edge.clone().unwrap_or_else(|| &all - &cloud);
    let autonomous = desired.autonomous.clone().unwrap_or_else(|| edge.clone());

    Assignment { cloud, edge, autonomous }
}

pub fn current_edge_nodes(nodes: &[Node]) -> NodeNames {
    names_where(nodes, |node| NodeRole::from_labels(node.labels()).is_edge())
}

fn validate(desired: &DesiredState, assignment: &Assignment, nodes: &[Node]) -> Vec<String> {
    let Assignment { cloud, edge, autonomous } = assignment;
    let all = names_where(nodes, |_| true);

    let mut problems = Vec::new();
    let mut reject = |offenders: NodeNames, problem: &str| {
        if !offenders.is_empty() {
            problems.push(format!("{problem}: {}", join(&offenders, ", ")));
        }
    };

    let flags = [
        ("--cloud-nodes", &desired.cloud),
        ("--edge-nodes", &desired.edge),
        ("--autonomous-nodes", &desired.autonomous),
    ];
    for (flag, named) in flags {
        if let Some(named) = named {
            reject(named - &all, &format!("{flag} names no Node of this cluster"));
        }
    }

    reject(cloud & edge, "named both as a cloud node and as an edge node");

    let remaining_edge = &current_edge_nodes(nodes) - cloud;
    let edge_afterwards = edge | &remaining_edge;
    let existing_autonomous = autonomous & &all;
    reject(&existing_autonomous - &edge_afterwards, "only an edge node can be autonomous");

    let not_linux = names_where(nodes, |node| node.labels().get("kubernetes.io/os").is_some_and(|os| os != "linux"));
    reject(&not_linux & &(cloud | edge), "Holdfast runs only on Linux; use --edge-nodes to leave out these nodes");

    let has_unused_accounts =
        |node: &Node| desired.cache.has_unused_accounts(Record::of(node).unwrap_or_default().cache.as_ref());
    reject(&names_where(nodes, has_unused_accounts) & edge, "--offline-api needs --offline-reboot on these nodes");

    let server_candidates = &names_where(nodes, can_run_a_server) & &(cloud - edge);
    if server_candidates.is_empty() {
        problems.push("no cloud node is left for the servers; name a ready, schedulable one with --cloud-nodes".into());
    }
    problems
}

fn can_run_a_server(node: &Node) -> bool {
    // The servers tolerate the control-plane taint, and a cloud node loses the edge taint.
    let repels_servers = |taint: &Taint| {
        taint.effect != "PreferNoSchedule" && ![CONTROL_PLANE, EDGE_TAINT].contains(&taint.key.as_str())
    };

    let spec = node.spec.clone().unwrap_or_default();
    let is_cordoned = spec.unschedulable == Some(true);
    let is_tainted = spec.taints.iter().flatten().any(repels_servers);
    NodeInfo::from(node.clone()).ready && !is_cordoned && !is_tainted
}

/// Returns `None` for a node that the request does not concern.
fn plan_node(desired: &DesiredState, assignment: &Assignment, node: &Node) -> Option<NodeTask> {
    let name = node.name_any();
    let mode = if assignment.cloud.contains(&name) { WorkingMode::Cloud } else { WorkingMode::Edge };
    let gets_a_role = mode == WorkingMode::Cloud || assignment.edge.contains(&name);
    let wants_autonomy = assignment.autonomous.contains(&name);
    if !gets_a_role && !wants_autonomy {
        return None;
    }

    let online = NodeInfo::from(node.clone()).ready;
    let mut task =
        NodeTask { name, mode, online, needs_prepare_job: false, edits: Vec::new(), cache: None, command: None };

    // An existing edge node that is named only as autonomous keeps its labels and its kubelet proxy.
    if gets_a_role {
        let mut record = Record::of(node).unwrap_or_default();
        task.edits = label_edits(node, mode);
        task.needs_prepare_job = record.mode != Some(mode) || !task.edits.is_empty();
        task.edits.extend(taint_edit(node, mode, desired.edge_taint));
        task.edits.extend(site_edit(node, desired.site.as_deref()).filter(|_| mode == WorkingMode::Edge));

        // An offline node's pods are never ready, so its record is all that is known.
        let has_lost_cache = online && !desired.using_cache.contains(&task.name);
        record.cache_ready &= !has_lost_cache;
        task.command = command_step(desired, mode, &record).filter(|_| online);
        task.cache = cache_step(desired, mode, record);
    }
    task.edits.extend(autonomy_edits(node, wants_autonomy));
    Some(task)
}

fn label_edits(node: &Node, mode: WorkingMode) -> Vec<Edit> {
    let wanted = match mode {
        WorkingMode::Edge => [(EDGE, Some("true")), (CLOUD, None)],
        WorkingMode::Cloud => [(EDGE, Some("false")), (CLOUD, Some("true"))],
    };

    let differing = wanted.into_iter().filter(|(key, value)| current_value(node, key) != *value);
    differing.map(|(key, value)| (key, value.map(str::to_owned))).collect()
}

fn taint_edit(node: &Node, mode: WorkingMode, wanted: Option<EdgeTaint>) -> Option<Edit> {
    let effect = match if mode == WorkingMode::Edge { wanted? } else { EdgeTaint::Off } {
        EdgeTaint::NoSchedule => Some("NoSchedule"),
        EdgeTaint::PreferNoSchedule => Some("PreferNoSchedule"),
        EdgeTaint::Off => None,
    };
    (current_value(node, EDGE_TAINT) != effect).then(|| (EDGE_TAINT, effect.map(str::to_owned)))
}

fn site_edit(node: &Node, wanted: Option<&str>) -> Option<Edit> {
    let current = current_value(node, SITE);
    let node_pool = node.labels().get(OPENYURT_NODE_POOL).map(String::as_str);

    let site = wanted.or(current).or(node_pool)?;
    let site = Some(site).filter(|site| !site.is_empty() || wanted.is_none());
    (site != current).then(|| (SITE, site.map(str::to_owned)))
}

fn autonomy_edits(node: &Node, wants_autonomy: bool) -> Vec<Edit> {
    if has_autonomy(node) == wants_autonomy {
        return Vec::new();
    }
    if wants_autonomy {
        return vec![(AUTONOMY, Some("true".into()))];
    }

    let present = [AUTONOMY, AUTONOMY_DURATION].into_iter().filter(|key| current_value(node, key).is_some());
    present.map(|key| (key, None)).collect()
}

fn command_step(desired: &DesiredState, mode: WorkingMode, record: &Record) -> Option<CommandStep> {
    let previous = record.command.clone();
    let for_edge = InstalledCommand::wanted(desired.command_dir.as_deref(), previous.as_ref(), &desired.image);
    let wanted = (mode == WorkingMode::Edge).then_some(for_edge);
    (wanted != previous).then_some(CommandStep { previous, wanted })
}

fn cache_step(desired: &DesiredState, mode: WorkingMode, record: Record) -> Option<CacheStep> {
    let wanted = match mode {
        WorkingMode::Edge => desired.cache.setup(record.cache.as_ref(), &desired.image),
        WorkingMode::Cloud => None,
    };
    let Some(wanted) = wanted else { return record.cache.map(CacheStep::Remove) };

    let is_installed = record.cache_ready && record.cache.as_ref() == Some(&wanted);
    if is_installed { None } else { Some(CacheStep::Install(wanted)) }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::super::record::build_patch;
    use super::*;

    const NODE_NAMES: [&str; 4] = ["a", "b", "c", "d"];

    fn ready_node(name: &str) -> Node {
        let metadata = json!({"name": name, "labels": {}, "annotations": {}});
        let status = json!({"conditions": [{"type": "Ready", "status": "True"}]});
        serde_json::from_value(json!({"metadata": metadata, "spec": {}, "status": status})).unwrap()
    }

    fn names(text: &str) -> Option<NodeNames> {
        Some(crate::parse::split_list(text).map(Into::into).collect())
    }

    /// Does to `node` what `record::update` does in a cluster.
    fn update(node: &mut Node, change: impl Fn(&Node, &mut Record) -> Vec<Edit>) {
        let mut object = json!(node);
        json_patch::merge(&mut object, &build_patch(node, &change));
        *node = serde_json::from_value(object).unwrap();
    }

    fn random_node(name: &str, rng: &mut fastrand::Rng) -> Node {
        let mut node = ready_node(name);
        node.labels_mut().extend(rng.bool().then(|| (EDGE.into(), rng.bool().to_string())));
        node.labels_mut().extend(
            rng.choice([None, Some(SITE), Some(OPENYURT_NODE_POOL)]).flatten().map(|key| (key.into(), "old".into())),
        );
        node.annotations_mut().extend(rng.bool().then(|| (AUTONOMY.into(), rng.bool().to_string())));
        node.annotations_mut().extend(rng.bool().then(|| (AUTONOMY_DURATION.into(), "1h".into())));
        node
    }

    fn random_names(rng: &mut fastrand::Rng) -> Option<NodeNames> {
        rng.bool().then(|| NODE_NAMES.into_iter().filter(|_| rng.u8(..3) == 0).map(Into::into).collect())
    }

    #[test]
    fn every_problem_is_reported_at_once() {
        let desired =
            DesiredState { cloud: names("a, x,"), edge: names("a a b"), autonomous: names("c"), ..Default::default() };

        let problems = plan(&desired, &["a", "b", "c"].map(ready_node)).unwrap_err();

        let last_words: Vec<_> = problems.iter().map(|problem| problem.rsplit(' ').next().unwrap()).collect();
        assert_eq!(last_words, ["x", "a", "c", "--cloud-nodes"], "{problems:?}");
    }

    #[test]
    fn any_series_of_conversions_converges_and_reverts_to_the_original_metadata() {
        for seed in 0..500 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut nodes = NODE_NAMES.map(|name| random_node(name, &mut rng));
            let originals = nodes.clone();

            for _ in 0..4 {
                let desired = DesiredState {
                    cloud: random_names(&mut rng),
                    edge: random_names(&mut rng),
                    autonomous: random_names(&mut rng),
                    edge_taint: rng.choice([None, Some(EdgeTaint::NoSchedule), Some(EdgeTaint::Off)]).flatten(),
                    site: rng.choice([None, Some("east"), Some("west")]).flatten().map(Into::into),
                    ..Default::default()
                };
                let Ok(tasks) = plan(&desired, &nodes) else { continue };

                for task in tasks {
                    let node = nodes.iter_mut().find(|node| node.name_any() == task.name).unwrap();
                    update(node, |node, record| {
                        if let Some(step) = &task.command {
                            record.command.clone_from(&step.wanted);
                        }
                        task.record_in(node, record)
                    });
                }
                assert!(plan(&desired, &nodes).unwrap().iter().all(NodeTask::is_noop), "seed {seed}");
            }

            for (node, original) in nodes.iter_mut().zip(&originals) {
                update(node, |node, record| record.undo(node));
                node.annotations_mut().remove(crate::keys::node::CONVERTED);
                assert_eq!(node, original, "seed {seed}");
            }
        }
    }

    #[test]
    fn site_is_the_flags_or_else_the_labels_or_else_the_node_pools() {
        for (labels, flag, expected) in [
            (vec![OPENYURT_NODE_POOL], None, Some(Some(OPENYURT_NODE_POOL))),
            (vec![OPENYURT_NODE_POOL, SITE], None, None),
            (vec![OPENYURT_NODE_POOL, SITE], Some("east"), Some(Some("east"))),
            (vec![SITE], Some(""), Some(None)),
            (vec![], Some(""), None),
            (vec![], None, None),
        ] {
            let mut node = ready_node("a");
            node.labels_mut().extend(labels.iter().map(|key| ((*key).to_owned(), (*key).to_owned())));

            let edit = site_edit(&node, flag);
            assert_eq!(edit.as_ref().map(|(_, site)| site.as_deref()), expected, "{labels:?} {flag:?}");
        }
    }

    #[test]
    fn value_that_the_user_changed_afterwards_is_not_reverted() {
        let mut node = ready_node("a");
        let edits = vec![(EDGE, Some("true".into())), (AUTONOMY, Some("true".into()))];
        update(&mut node, |node, record| {
            record.track(node, &edits);
            edits.clone()
        });

        node.annotations_mut().insert(AUTONOMY.into(), "false".into());

        assert_eq!(Record::of(&node).unwrap().undo(&node), [(EDGE, None)]);
    }
}
