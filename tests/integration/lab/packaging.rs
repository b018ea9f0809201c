//! The program as people get it: from `cargo install`, and cross-built for arm64.
//!
//! `hack/test packaging` builds all three first, since the lab has no route to a registry.

use crate::harness::kubeadm::{add_hosts, start_web_pod};
use crate::harness::*;

/// Converts a new node with a program that is run from a directory outside the checkout.
fn convert_with(env: &TestEnv, program: &str, node: &str) {
    add_hosts(&[node]);
    start_web_pod(env, node);
    let flags = format!("--yes --image {} --cloud-nodes cp-1 --edge-nodes {node}", image());

    assert_has(&env.sh(format!("cd $HERE; {program} convert {flags}")).ok(), "an edge node, connected");
    env.sh(format!("kubectl logs {node}")).wait_for_output(&format!("on {node}"));
    env.sh(format!("cd $HERE; {program} revert --yes; {program} uninstall --yes")).ok();
}

#[test]
fn programs_from_a_git_url_from_the_package_and_for_arm64_each_convert_a_cluster() {
    let env = TestEnv::with_nodes(0);
    convert_with(&env, "$ROOT/target/installed/from-git/bin/holdfast", "s1-1");
    convert_with(&env, "$ROOT/target/installed/from-package/bin/holdfast", "s2-1");
    convert_with(&env, "qemu-aarch64 -L /usr/aarch64-linux-gnu $LAB_ARM64_BINARY", "s3-1");
}
