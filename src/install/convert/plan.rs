//! From what is asked and the Nodes as they are, to what must be done to each. Pure.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;

use super::record::{Edit, Record, value};
use crate::cluster::NodeFacts;
use crate::keys::node::{AUTONOMY, AUTONOMY_DURATION, CLOUD, EDGE};
use crate::node::autonomy::Autonomy;
use crate::servant::{CacheChoices, CacheSetup, Mode};

pub type Names = BTreeSet<String>;

/// `None` where the operator named none.
#[derive(Default)]
pub struct Wish {
    pub cloud: Option<Names>,
    pub edge: Option<Names>,
    pub autonomous: Option<Names>,
    pub cache: CacheChoices,
    pub image: String,
}

#[derive(Debug, PartialEq)]
pub enum CacheStep {
    Install(CacheSetup),
    Remove(CacheSetup),
}

#[derive(Debug)]
pub struct Task {
    pub name: String,
    pub mode: Mode,
    pub online: bool,
    /// Whether its Job must succeed before the edits.
    pub check: bool,
    pub edits: Vec<Edit>,
    pub cache: Option<CacheStep>,
}

impl Task {
    pub fn is_idle(&self) -> bool {
        !self.check && self.edits.is_empty() && self.cache.is_none()
    }

    pub fn describe(&self) -> String {
        let mut steps = Vec::new();
        if self.check {
            steps.push(format!(
                "check it and make it {} node",
                if self.mode == Mode::Edge { "an edge" } else { "a cloud" }
            ));
        }
        if let Some((_, on)) = self.edits.iter().find(|(key, _)| [AUTONOMY, AUTONOMY_DURATION].contains(key)) {
            steps.push(format!("turn autonomy {}", if on.is_some() { "on" } else { "off" }));
        }
        steps.extend(self.cache.as_ref().map(|step| match step {
            CacheStep::Install(setup) => {
                format!("put the cache {} in front of its kubelet, which restarts", setup.image)
            }
            CacheStep::Remove(_) => "remove the cache, which restarts its kubelet".into(),
        }));
        let waits = if self.online || (!self.check && self.cache.is_none()) {
            ""
        } else {
            " (offline, so it is left for a later run)"
        };
        format!("{}: {}{waits}", self.name, steps.join("; "))
    }
}

pub fn is_pinned(node: &Node) -> bool {
    value(node, CLOUD) == Some("true")
}

fn can_run_a_server(node: &Node) -> bool {
    let spec = node.spec.clone().unwrap_or_default();
    let bars = |taint: &k8s_openapi::api::core::v1::Taint| {
        taint.effect != "PreferNoSchedule" && taint.key != "node-role.kubernetes.io/control-plane"
    };
    NodeFacts::from(node.clone()).ready && spec.unschedulable != Some(true) && !spec.taints.iter().flatten().any(bars)
}

/// A task for each node in scope, cloud nodes first; or every problem.
pub fn plan(wish: &Wish, nodes: &[Node]) -> Result<Vec<Task>, Vec<String>> {
    let names =
        |test: &dyn Fn(&Node) -> bool| nodes.iter().filter(|node| test(node)).map(Node::name_any).collect::<Names>();
    let (all, labelled) = (names(&|_| true), names(&|node| value(node, EDGE) == Some("true")));
    let cloud = match (&wish.cloud, &wish.edge, names(&is_pinned)) {
        (Some(cloud), ..) => cloud.clone(),
        (None, Some(edge), pinned) if pinned.is_empty() => &(&all - edge) - &labelled,
        (None, edge, pinned) => &pinned - edge.as_ref().unwrap_or(&Names::new()),
    };
    let edge = wish.edge.clone().unwrap_or(&all - &cloud);
    let autonomous = wish.autonomous.as_ref().unwrap_or(&edge);

    let mut problems = Vec::new();
    let mut report = |names: Names, problem: &str| {
        problems.extend((!names.is_empty()).then(|| format!("{problem}: {}", Vec::from_iter(names).join(", "))));
    };
    for (flag, named) in [("cloud", &wish.cloud), ("edge", &wish.edge), ("autonomous", &wish.autonomous)] {
        report(
            named.as_ref().map(|named| named - &all).unwrap_or_default(),
            &format!("--{flag}-nodes names no Node of this cluster"),
        );
    }
    report(&cloud & &edge, "named both as a cloud node and as an edge node");
    report(&(&(autonomous & &all) - &edge) - &(&labelled - &cloud), "only an edge node can be autonomous");
    let foreign = names(&|node| node.labels().get("kubernetes.io/os").is_some_and(|os| os != "linux"));
    report(&foreign & &(&cloud | &edge), "Holdfast runs on Linux only; leave out, by naming --edge-nodes");
    if (&names(&can_run_a_server) & &cloud).is_subset(&edge) {
        problems.push(
            "no cloud node is left for the servers; name one that is ready and takes pods with --cloud-nodes".into(),
        );
    }
    if !problems.is_empty() {
        return Err(problems);
    }

    let tasks = nodes.iter().filter_map(|node| {
        let name = node.name_any();
        let (mode, in_scope) =
            if cloud.contains(&name) { (Mode::Cloud, true) } else { (Mode::Edge, edge.contains(&name)) };
        (in_scope || autonomous.contains(&name)).then(|| task(wish, node, mode, in_scope, autonomous.contains(&name)))
    });
    let mut tasks: Vec<_> = tasks.collect();
    tasks.sort_by_key(|task| (task.mode == Mode::Edge, task.name.clone()));
    Ok(tasks)
}

fn task(wish: &Wish, node: &Node, mode: Mode, in_scope: bool, autonomous: bool) -> Task {
    let (record, is_edge) = (Record::of(node).unwrap_or_default(), mode == Mode::Edge);
    let mut edits = vec![(EDGE, Some(is_edge.to_string())), (CLOUD, (!is_edge).then(|| "true".into()))];
    edits.retain(|(key, wanted)| in_scope && value(node, key) != wanted.as_deref());
    let check = in_scope && (record.mode != Some(mode) || !edits.is_empty());
    match (Autonomy::read(value(node, AUTONOMY), value(node, AUTONOMY_DURATION)).is_on(), autonomous) {
        (false, true) => edits.push((AUTONOMY, Some("true".into()))),
        (true, false) => edits.extend(
            [AUTONOMY, AUTONOMY_DURATION].into_iter().filter(|key| value(node, key).is_some()).map(|key| (key, None)),
        ),
        _ => {}
    }
    let wanted = wish.cache.setup(record.cache.as_ref(), &wish.image).filter(|_| is_edge);
    let cache = match wanted {
        Some(setup) => {
            (record.cache.as_ref() != Some(&setup) || !record.cache_ready).then_some(CacheStep::Install(setup))
        }
        None => record.cache.map(CacheStep::Remove),
    };
    Task {
        name: node.name_any(),
        mode,
        online: NodeFacts::from(node.clone()).ready,
        check,
        edits,
        cache: cache.filter(|_| in_scope),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::super::record::patch;
    use super::*;

    fn node(name: &str) -> Node {
        let status = json!({"conditions": [{"type": "Ready", "status": "True"}]});
        serde_json::from_value(json!({"metadata": {"name": name, "labels": {}, "annotations": {}}, "status": status}))
            .unwrap()
    }

    fn names(text: &str) -> Option<Names> {
        Some(crate::keys::items(text).map(Into::into).collect())
    }

    fn change(node: &mut Node, change: impl Fn(&Node, &mut Record) -> Vec<Edit>) {
        let mut object = json!(node);
        json_patch::merge(&mut object, &patch(node, &change));
        *node = serde_json::from_value(object).unwrap();
    }

    #[test]
    fn every_problem_is_reported_at_once() {
        let wish = Wish { cloud: names("a, x,"), edge: names("a a b"), autonomous: names("c"), ..Default::default() };
        let problems = plan(&wish, &["a", "b", "c"].map(node)).unwrap_err();
        let ends: Vec<_> = problems.iter().map(|problem| problem.rsplit(' ').next().unwrap()).collect();
        assert_eq!(ends, ["x", "a", "c", "--cloud-nodes"], "{problems:?}");
    }

    #[test]
    fn any_series_of_conversions_settles_and_is_taken_back_to_what_the_user_had_set() {
        for seed in 0..500 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut nodes = ["a", "b", "c", "d"].map(node);
            for node in &mut nodes {
                node.labels_mut().extend(rng.bool().then(|| (EDGE.into(), rng.bool().to_string())));
                node.annotations_mut().extend(rng.bool().then(|| (AUTONOMY.into(), rng.bool().to_string())));
                node.annotations_mut().extend(rng.bool().then(|| (AUTONOMY_DURATION.into(), "1h".into())));
            }
            let original = nodes.clone();
            for _ in 0..4 {
                let mut some = || {
                    rng.bool().then(|| {
                        ["a", "b", "c", "d"].into_iter().filter(|_| rng.u8(..3) == 0).map(Into::into).collect()
                    })
                };
                let wish = Wish { cloud: some(), edge: some(), autonomous: some(), ..Default::default() };
                let Ok(tasks) = plan(&wish, &nodes) else { continue };
                for task in tasks {
                    change(nodes.iter_mut().find(|node| node.name_any() == task.name).unwrap(), |node, record| {
                        record.mode = task.check.then_some(task.mode).or(record.mode);
                        record.note(node, &task.edits)
                    });
                }
                assert!(plan(&wish, &nodes).unwrap().iter().all(Task::is_idle), "seed {seed}");
            }
            for (node, original) in nodes.iter_mut().zip(&original) {
                change(node, |node, record| record.take_back(node));
                node.annotations_mut().remove(crate::keys::node::CONVERTED);
                assert_eq!(node.metadata, original.metadata, "seed {seed}");
            }
        }
    }

    #[test]
    fn what_the_user_changed_afterwards_is_not_taken_back() {
        let mut node = node("a");
        change(&mut node, |node, record| {
            record.note(node, &[(EDGE, Some("true".into())), (AUTONOMY, Some("true".into()))])
        });
        node.annotations_mut().insert(AUTONOMY.into(), "false".into());
        assert_eq!(Record::of(&node).unwrap().take_back(&node), [(EDGE, None)]);
    }
}
