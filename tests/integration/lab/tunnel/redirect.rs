//! The gateway DaemonSet, which runs on the cloud node beside the static pod of the other tests.

use super::fixture::{start_pod, with_tunnel};
use super::routing::create_node;
use crate::harness::*;

fn rules() -> Shell {
    Node::worker().sh("nft list table inet holdfast_gateway")
}

#[test]
fn edge_node_cannot_have_a_cloud_pods_address_or_another_port_redirected() {
    let env = with_tunnel(|| TestEnv::with_nodes(0));
    start_pod(&env, &Node::worker());
    let pod_ip = text(&wait_for(|| env.pod("worker-1")["status"]["podIP"].take(), Value::is_string));

    let _node = create_node("claimant", &[pod_ip.clone(), "192.168.7.8".into()]);
    let port = json!({"status": {"daemonEndpoints": {"kubeletEndpoint": {"Port": 22}}}});
    merge_patch("/api/v1/nodes/claimant/status", &port);
    let table = rules().wait_for_output("192.168.7.8");
    let redirect = table.lines().find(|line| line.contains("dnat ip to")).unwrap();
    assert_has(redirect, "tcp dport { 9100, 10250 }");
    assert_lacks(redirect, &format!("{pod_ip},"));

    // Nor can a server have an address redirected that no edge node has.
    let forged = json!({"data": {"addresses": "192.168.7.8\n192.168.7.9\n"}});
    merge_patch("/api/v1/namespaces/holdfast-system/configmaps/holdfast-edge-addresses", &forged);
    assert_lacks(&rules().wait_for_output("192.168.7.8"), "192.168.7.9");
}

#[test]
fn gateway_works_on_a_kernel_that_cannot_tie_a_table_to_a_process() {
    let env = with_tunnel(TestEnv::exclusive);
    // This nft fails on the flag, as the real one does before Linux 5.12.
    env.sh(
        "printf '#!/bin/sh\\nsed -u s/owner/unknown/ | %s \"$@\"\\n' $(command -v nft) >$HERE/nft; chmod +x $HERE/nft",
    )
    .ok();

    let mut gateway = env.sh("PATH=$HERE:$PATH exec holdfast gateway --port-record").spawn();
    gateway.wait_for_log("this kernel cannot delete the nftables table");
    assert_lacks(&sh("nft list table inet holdfast").wait_for_output("10.77.0.11"), "owner");
    gateway.terminate();
    assert_eq!(sh("nft list tables").ok(), "");
}

#[test]
fn gateway_takes_over_a_table_that_was_left_behind_and_restores_one_that_it_loses() {
    let env = with_tunnel(TestEnv::exclusive);
    sh("nft add table inet holdfast").ok();
    let owned_table = || sh("nft list table inet holdfast | grep -A 99 'flags owner'").wait_for_output("10.77.0.11");

    let mut gateway = env.sh("echo $$ >$HERE/pid; exec holdfast gateway --port-record").spawn();
    owned_table();
    env.sh("nft=$(pgrep -P $(cat $HERE/pid)); kill $nft; tail --pid $nft -f /dev/null").ok();
    owned_table();
    gateway.terminate();
    assert_eq!(sh("nft list tables").ok(), "");
}
