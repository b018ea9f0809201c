//! The faults that come from a bad object or a bad request, not from a failed process or link.
//!
//! Where Holdfast should repair or withstand the damage in a way that the workload would not notice, a check says so.

use std::thread::{scope, sleep};
use std::time::{Duration, Instant};

use super::{Checks, eventually};
use crate::bad_client::{Endpoint, labelled_object, review_request};
use crate::harness::policy::deny;
use crate::harness::*;

const SYSTEM_API: &str = "/api/v1/namespaces/holdfast-system";
const CONCURRENT_LARGE_REVIEWS: usize = 20;

/// Adds a Node with a time in the year 9999, and checks that a replica which starts meanwhile becomes ready.
pub fn add_unreadable_node(replace_replica: impl FnOnce(), checks: &mut Checks) {
    let condition = json!({"type": "Odd", "status": "True", "lastTransitionTime": "9999-12-31T23:59:59Z"});
    let _node = fake_node(json!({"metadata": {"name": "stolen"}, "status": {"conditions": [condition]}}));
    let list_servers = || list(&format!("{SYSTEM_API}/pods?labelSelector=app.kubernetes.io/component=server"));
    let earlier: Vec<_> = list_servers().iter().map(name).collect();

    replace_replica();
    let is_new_and_ready = |pod: &Value| !earlier.contains(&name(pod)) && is_ready(pod);
    checks.record(eventually(|| list_servers().iter().any(is_new_and_ready)), || "no new replica is ready".into());
}

pub fn damage_ca(checks: &mut Checks) {
    let path = format!("{SYSTEM_API}/secrets/holdfast-ca");
    let good = read(&path)["data"].take();
    merge_patch(&path, &json!({"stringData": {"ca.key": "junk"}}));
    checks.record(eventually(|| read(&path)["data"] == good), || "the CA stays damaged".into());
}

pub fn delete_settings(duration: Duration, checks: &mut Checks) {
    let published = || read(&format!("{SYSTEM_API}/configmaps/holdfast-connection"))["data"]["tunnel-address"].take();
    let before = published();
    call("DELETE", &format!("{SYSTEM_API}/configmaps/holdfast-settings"), "").is(200, "");
    sleep(duration);

    let after = published();
    checks.record(after == before, || format!("the tunnel address {before} became {after}"));
    sh("holdfast install").wait_until_ok();
}

/// The workload checks that the rollouts still keep their budget and finish.
pub fn truncate_rollout_states() {
    for config_map in list(&format!("{SYSTEM_API}/configmaps?labelSelector=holdfast.dev/ledger")) {
        let path = format!("{SYSTEM_API}/configmaps/{}", name(&config_map));
        merge_patch(&path, &json!({"data": {"ledger.json": r#"{"turns":{"ed"#}}));
    }
}

/// Rejects the servers' writes to the pods on `node`.
pub fn reject_pod_writes(env: &TestEnv, node: &Node, duration: Duration) {
    let when = format!("request.userInfo.username == '{SERVER_ACCOUNT}' && oldObject.spec.nodeName == '{node}'");
    let _denial = deny(env, &["UPDATE", "DELETE"], &["pods", "pods/status"], &when);
    sleep(duration);
}

pub fn flood_webhook(replica: &Server, duration: Duration, checks: &mut Checks) {
    let (endpoint, restarts) = (Endpoint::replica(replica), replica.restarts());
    let request = review_request("/mutate/returning-services", &labelled_object(200_000));
    let end = Instant::now() + duration;
    let send_until_end = || {
        while Instant::now() < end {
            // The server may refuse the review, or close the connection.
            let _ = endpoint.send(&request).and_then(|mut connection| connection.read_response());
        }
    };
    scope(|scope| (0..CONCURRENT_LARGE_REVIEWS).for_each(|_| drop(scope.spawn(send_until_end))));

    checks.record(replica.restarts() == restarts, || format!("a flood of reviews killed {}", replica.name));
}
