//! Edge nodes with a wrong clock or a full disk.

mod guard;

use std::path::{Path, PathBuf};

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;

use crate::harness::*;

/// A small file system in the test's directory, which is unmounted when the test ends.
struct SmallDisk(PathBuf);

impl SmallDisk {
    fn mount(env: &TestEnv, path: &Path) -> Self {
        sh(format!("mkdir -p {0}; mount -t tmpfs -o size=1m tmpfs {0}", path.display())).ok();
        env.afterwards(format!("umount --lazy {}", path.display()));
        Self(path.into())
    }

    fn fill(&self) {
        sh(format!("cat /dev/zero >>{}/filler", self.0.display())).fails_with("No space left");
    }

    fn free(&self) {
        std::fs::remove_file(self.0.join("filler")).unwrap();
    }
}

/// Starts an agent whose process alone sees a clock that is off by `offset`, such as `-2d`.
fn start_agent_with_clock(env: &TestEnv, offset: &str, flags: &str) -> Background {
    let library = "/usr/$LIB/faketime/libfaketimeMT.so.1";
    start_agent_with(env, &format!("env LD_PRELOAD='{library}' FAKETIME={offset} DONT_FAKE_MONOTONIC=1"), flags)
}

/// The findings of one of `doctor`'s checks, each as `STATUS: MESSAGE; FIX` on a line.
fn findings(check: &str) -> String {
    let findings = doctor::findings();
    let of_check = findings.iter().filter(|finding| finding["check"] == check);
    of_check
        .map(|finding| format!("{}: {}; {}\n", text(&finding["status"]), finding["message"], finding["cure"]))
        .collect()
}

#[test]
fn agent_connects_with_a_slow_clock_and_blames_a_fast_one() {
    let env = TestEnv::with_nodes(0);
    let _node = edge_node("drifter");
    let flags = flags_as_node("drifter");

    // The servers' certificates were issued a moment ago.
    for (offset, days, expected) in [
        ("-2d", -2, "\"connected\""),
        ("-20y", -7300, "\"connected\""),
        ("+2d", 2, "\"connected\""),
        ("+1y", 365, "set the clock"),
    ] {
        let mut agent = start_agent_with_clock(&env, offset, &flags);
        let log = agent.wait_for_log(expected);
        agent.terminate();

        let first_line: Value = serde_json::from_str(log.lines().next().unwrap()).unwrap();
        let logged_at: Timestamp = text(&first_line["timestamp"]).parse().unwrap();
        assert_eq!((logged_at.duration_since(Timestamp::now()).as_secs_f64() / 86400.0).round(), f64::from(days));
    }
}

#[test]
fn doctor_names_a_wrong_clock_without_a_session() {
    let env = TestEnv::with_nodes(0);
    let _node = edge_node("clockless");
    env.afterwards("kubectl -n kube-node-lease delete lease clockless --ignore-not-found");
    let leases = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases";
    create(leases, &json!({"metadata": {"name": "clockless"}, "spec": {"holderIdentity": "clockless"}}));

    let findings_after_heartbeat = |renew_time: Value| {
        merge_patch(&format!("{leases}/clockless?fieldManager=kubelet"), &json!({"spec": {"renewTime": renew_time}}));
        let ready = json!({"type": "Ready", "status": "True", "lastHeartbeatTime": Timestamp::now()});
        merge_patch("/api/v1/nodes/clockless/status", &json!({"status": {"conditions": [ready]}}));
        findings("clocks")
    };
    let off_by = |hours| json!(MicroTime(Timestamp::now() + SignedDuration::from_hours(hours)));

    let said = wait_for_text(|| findings_after_heartbeat(off_by(-48)), "not connected: clockless (2d behind)");
    assert!(said.starts_with("failed") && said.contains("set the clock"), "{said}");
    wait_for_text(|| findings_after_heartbeat(off_by(24 * 365)), "clockless (365d ahead");
    assert_has(&findings_after_heartbeat(json!("9999-12-31T23:59:59.000000Z")), "clockless");
    assert!(findings_after_heartbeat(off_by(0)).starts_with("ok"));
}

#[test]
fn agent_saves_its_pod_list_once_a_full_disk_is_freed() {
    let env = TestEnv::with_nodes(0);
    let _node = edge_node("hoarder");
    let disk = SmallDisk::mount(&env, &env.directory.join("state"));
    let saved_list = || env.sh("cat $HERE/state/pods.json");
    let agent = start_agent(&env, &flags_as_node("hoarder"));
    saved_list().wait_until_ok();

    disk.fill();
    // It tolerates every taint, so that the node's state causes no further list.
    let spec = json!({
        "nodeName": "hoarder",
        "tolerations": [{"operator": "Exists"}],
        "containers": [{"name": "main", "image": "lab.local/box:2"}],
    });
    create(&env.path("/api/v1", "pods"), &json!({"metadata": {"name": "till"}, "spec": spec}));
    agent.wait_for_log("cannot save the list of pods");
    assert_lacks(&saved_list().ok(), "box:2");
    let said = wait_for_text(|| findings("disks"), "hoarder (the agent cannot write");
    assert!(said.starts_with("failed") && said.contains("No space left") && said.contains("free disk space"), "{said}");

    disk.free();
    saved_list().wait_for_output("box:2");
    wait_for(|| findings("disks"), |said| said.starts_with("ok"));
}
