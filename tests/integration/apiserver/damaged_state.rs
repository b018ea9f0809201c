//! Holdfast's own Secret, settings and policies are damaged or deleted.

use crate::harness::doctor::wait_for_findings;
use crate::harness::*;

const CA: &str = "/api/v1/namespaces/holdfast-system/secrets/holdfast-ca";
const SETTINGS: &str = "/api/v1/namespaces/holdfast-system/configmaps/holdfast-settings";

fn published_address() -> String {
    text(&read("/api/v1/namespaces/holdfast-system/configmaps/holdfast-connection")["data"]["tunnel-address"])
}

#[test]
fn damaged_ca_is_restored_by_a_running_server_and_otherwise_named_by_doctor() {
    let _env = TestEnv::exclusive();
    let good = read(CA)["data"].take();
    let other_key = rcgen::KeyPair::generate().unwrap().serialize_pem();
    for (key, junk) in [("ca.crt", "junk"), ("ca.key", "junk"), ("ca.key", &other_key), ("links.crt", "junk")] {
        merge_patch(CA, &json!({"stringData": {key: junk}}));
        wait_for(|| read(CA)["data"].take(), |data| *data == good);
    }

    let control = simulated::replicas().take_over();
    control.stop();
    let _restore = Cleanup(format!("{SYSTEM} patch secret holdfast-ca -p '{}'", json!({"data": good})));
    merge_patch(CA, &json!({"stringData": {"ca.key": "junk"}}));
    wait_for_findings(&[("certificates failed", "holdfast-ca is damaged: ca.key", "delete it")]);
}

#[test]
fn agents_keep_their_address_while_the_settings_are_invalid_or_deleted_and_install_restores_them() {
    let _env = TestEnv::exclusive();
    let (original, address) = (read(SETTINGS)["data"].take(), published_address());
    let _restore = Cleanup(format!("holdfast install --tunnel-address {}", text(&original["tunnel-address"])));

    merge_patch(SETTINGS, &json!({"data": {"tunnel-address": "not an:address"}}));
    wait_for_findings(&[("settings failed", "is invalid: --tunnel-address", "holdfast install")]);
    call("DELETE", SETTINGS, "").is(200, "");
    sh("kubectl delete validatingadmissionpolicybinding holdfast-kubelets").ok();
    let control = simulated::replicas().take_over();
    control.restart("");
    Server::leader();
    wait_for_findings(&[
        ("settings failed", &format!("is missing; the agents keep the address {address}"), "which has a copy"),
        ("policies failed", "holdfast-kubelets", "holdfast install"),
    ]);

    // An installation by Helm or by an earlier release has no copy.
    let role = "/apis/rbac.authorization.k8s.io/v1/clusterroles/holdfast-server";
    let copy = read(role)["metadata"]["annotations"].take();
    merge_patch(role, &json!({"metadata": {"annotations": null}}));
    let refusal = sh("holdfast install --image other").try_run();
    merge_patch(role, &json!({"metadata": {"annotations": copy}}));
    assert_has(&refusal.unwrap_err().stderr, &format!("including --tunnel-address {address}"));

    sh("holdfast install").ok();
    let mut expected = original;
    expected["tunnel-address"] = address.as_str().into();
    assert_eq!((read(SETTINGS)["data"].take(), published_address()), (expected, address));
    wait_for_findings(&[("settings ok", "", ""), ("policies ok", "", "")]);
}
