//! The labels, annotations and conditions on users' Pods, Nodes and DaemonSets.

use std::collections::BTreeMap;

use jiff::SignedDuration;
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::{Node, Pod};
use serde_json::{Value, json};

use super::api_server::ApiServer;
use super::fixtures::{Fixtures, assert_keeps, assert_round_trip, embedded_json, items, string};
use crate::admin::convert::record::Record;
use crate::control_plane::node::autonomy::Autonomy;
use crate::control_plane::node::autonomy::tolerations::{self, Protection};
use crate::control_plane::upgrade::rollout::read_report;
use crate::k8s::{NodeInfo, NodeRole, PodInfo};
use crate::upgrade_api::policy::{MaxUnavailable, Policy, Strategy};
use crate::upgrade_api::state::PodUpgradeState;
use crate::upgrade_api::{PodUpgrade, Suspension};

fn annotation<'a>(object: &'a Value, key: &str) -> &'a Value {
    &object["metadata"]["annotations"][key]
}

/// `None` also for a patch that deletes the condition.
fn condition<'a>(object: &'a Value, kind: &str) -> Option<&'a Value> {
    let conditions = items(&object["status"]["conditions"]);
    conditions.iter().find(|condition| condition["type"] == kind && condition.get("$patch").is_none())
}

fn pod_info(fixtures: &Fixtures, path: &str) -> PodInfo {
    PodInfo::from(&fixtures.parse::<Pod>(path))
}

fn node_info(fixtures: &Fixtures, name: &str) -> NodeInfo {
    NodeInfo::from(fixtures.parse::<Node>(&format!("cluster/nodes/{name}.json")))
}

pub async fn pod_upgrade_state_is_written_back_unchanged(fixtures: &Fixtures) {
    for path in fixtures.list("cluster/pods/upgrade") {
        let recorded = fixtures.json(&path);
        let pod = pod_info(fixtures, &path);
        let server = ApiServer::with_objects([recorded.clone()]);

        PodUpgradeState::from_pod(&pod).write(&server.client(), &pod, false).await.unwrap();
        let patch = server.last_write();

        for key in ["holdfast.dev/upgrade-request", "holdfast.dev/upgrade-target"] {
            let value = |pod: &Value| annotation(pod, key).as_str().map_or(Value::Null, |text| text.parse().unwrap());
            assert_keeps(&format!("{path}, {key}"), &value(&recorded), &value(&patch));
        }
        for kind in ["PodNeedUpgrade", "PodImageReady"] {
            let fields =
                |pod| condition(pod, kind).map(|found| ["status", "reason", "message"].map(|field| &found[field]));
            assert_eq!(fields(&patch), fields(&recorded), "{path}, {kind}");
        }
    }
}

pub async fn pods_are_shown_as_the_same_pod_upgrades(fixtures: &Fixtures) {
    for path in fixtures.list("api/pod-upgrades") {
        let pod: Pod = fixtures.parse(&path.replace("api/pod-upgrades", "cluster/pods/upgrade"));

        assert_keeps(&path, &fixtures.json(&path), &PodUpgrade::from(&pod));
    }
}

pub async fn image_pull_pod_is_recognized(fixtures: &Fixtures) {
    let path = "cluster/pods/image-pull.json";
    let metadata = &fixtures.json(path)["metadata"];

    let expected = json!([metadata["ownerReferences"][0]["uid"], metadata["labels"]["holdfast.dev/pull"]]);
    assert_eq!(json!(pod_info(fixtures, path).pulls_for), expected);
}

pub async fn original_tolerations_are_restored(fixtures: &Fixtures) {
    for (name, protection) in [("forever", Protection::Indefinite), ("72h", Protection::Seconds(72 * 3600))] {
        let pod = fixtures.json(&format!("cluster/pods/autonomy-{name}.json"));
        assert!(tolerations::next_patch(&pod, protection, false).is_none(), "{name}: the pod is patched needlessly");

        // With autonomy off, the pod gets back the five minutes that Kubernetes gave it.
        let patch = tolerations::next_patch(&pod, Protection::Off, false).expect("the annotation is ignored").body;
        for toleration in items(&patch["spec"]["tolerations"]) {
            assert_eq!(toleration["tolerationSeconds"], 300, "{name}: {toleration}");
        }
        assert_eq!(patch["metadata"]["annotations"], json!({"holdfast.dev/own-tolerations": null}));
    }
}

pub async fn node_roles_and_annotations_are_read(fixtures: &Fixtures) {
    let cloud = node_info(fixtures, "cloud");
    assert!(cloud.role.is_cloud() && NodeRole::has_cloud_label(&cloud.labels));
    assert!(!Autonomy::of(&cloud).is_on());

    let edge = node_info(fixtures, "edge-with-cache");
    assert!(edge.role.is_edge());
    assert_eq!(edge.original_kubelet_port, Some(10250));
    assert!(Autonomy::of(&edge).is_on());

    let edge = node_info(fixtures, "edge-suspended");
    assert_eq!(edge.time_zone.as_deref(), Some("Europe/Berlin"));
    assert_eq!(Autonomy::of(&edge), Autonomy::read(Some("true"), Some("72h")));

    assert!(node_info(fixtures, "shut-down").has_shutdown_taint());
}

pub async fn suspensions_still_apply(fixtures: &Fixtures) {
    let node = fixtures.json("cluster/nodes/edge-suspended.json");
    let recorded = embedded_json(annotation(&node, "holdfast.dev/suspended"));
    assert_round_trip::<BTreeMap<String, Suspension>>("holdfast.dev/suspended", &recorded);

    let pod = pod_info(fixtures, "cluster/pods/upgrade/suspended.json");
    let suspension = Suspension::find(&node_info(fixtures, "edge-suspended"), &pod).expect("the suspension is ignored");
    assert_keeps("default/till", &recorded["default/till"], &suspension);
}

pub async fn conversion_records_can_be_reverted(fixtures: &Fixtures) {
    for name in ["cloud", "edge-with-cache", "edge-suspended"] {
        let path = format!("cluster/nodes/{name}.json");
        let node: Node = fixtures.parse(&path);
        let recorded = embedded_json(annotation(&fixtures.json(&path), "holdfast.dev/converted"));

        let mut record = Record::of(&node).expect("the annotation is ignored");
        assert_keeps(&path, &recorded, &record);

        let changes = recorded["changes"].as_object().unwrap();
        let expected: BTreeMap<_, _> = changes.iter().map(|(key, change)| (key, &change["was"])).collect();
        let reverted: BTreeMap<_, _> = record.undo(&node).into_iter().collect();
        assert_eq!(json!(reverted), json!(expected), "{path}");
    }
}

pub async fn daemon_set_annotations_mean_the_same(fixtures: &Fixtures) {
    let policy = |name: &str| {
        let policy = Policy::of(&fixtures.parse(&format!("cluster/daemonsets/{name}.json")));
        assert!(policy.problems.is_empty(), "{name}: {:?}", policy.problems);
        policy
    };

    assert_eq!(policy("rollout/complete").strategy, Some(Strategy::Ota));
    assert_eq!(policy("ota-true").strategy, Some(Strategy::Ota));
    assert_eq!(policy("ota-false").strategy, None);

    let openyurt = policy("update-strategy");
    assert_eq!((openyurt.strategy, openyurt.max_unavailable), (Some(Strategy::Auto), MaxUnavailable::Percent(25)));

    let staged = policy("rollout/paused");
    assert_eq!((staged.strategy, staged.max_unavailable), (Some(Strategy::Auto), MaxUnavailable::Count(1)));
    assert!(staged.paused && staged.windows.is_some());

    let waves = staged.waves.unwrap();
    assert_eq!(waves.label, "ring");
    assert_eq!(waves.names, ["canary", "early"]);
    assert_eq!(waves.soak, SignedDuration::from_secs(3));
}

/// `holdfast rollout status` takes the generation from the start of the condition's message.
pub async fn rolled_out_conditions_are_read(fixtures: &Fixtures) {
    for path in fixtures.list("cluster/daemonsets/rollout") {
        let daemon_set = fixtures.json(&path);
        let recorded = condition(&daemon_set, "RolledOut").unwrap();

        let report = read_report(&fixtures.parse::<DaemonSet>(&path)).unwrap_or_else(|| panic!("{path} is unreadable"));
        assert_eq!(json!(report.outcome), recorded["reason"], "{path}");
        assert_eq!(report.outcome.is_rolled_out(), recorded["status"] == "True", "{path}");
        assert_eq!(format!("generation {}: {}", report.generation, report.message), string(&recorded["message"]));
    }
}
