//! The offline site under faults, with the other mode of kube-proxy, and beside a node of the last release.

use std::thread::sleep;
use std::time::Duration;

use crate::harness::kubeadm::{convert, on};
use crate::harness::shop::{self, BACK, FRONT, Sales, in_container, lab};
use crate::harness::*;
use crate::lab::kubeadm::site::{keeps_serving_through_outages, start_upstream_dns};

#[test]
fn site_keeps_serving_in_nftables_mode() {
    keeps_serving_through_outages();
    assert_has(&on(FRONT, "nft list tables").ok(), "kube-proxy");
}

#[test]
fn site_keeps_serving_with_a_broken_cache_and_a_link_that_flaps() {
    let env = shop::start();
    shop::convert_site("").ok();
    let sales = Sales::once_selling();

    // Online, the cluster takes a node whose proxy is gone for dead. Its neighbour knows better.
    for node in [BACK, FRONT] {
        on(node, "mv /etc/kubernetes/manifests/holdfast-cache.yaml /root").ok();
        wait_until(|| !Node(node.into()).is_ready());
        sales.assert_none_failed();
        on(node, "mv /root/holdfast-cache.yaml /etc/kubernetes/manifests").ok();
        wait_for(|| shop::proxy_status(node)["neighbours"].take(), |all| all[0]["contact"] == "reporting");
    }
    env.sh("kubectl wait --for condition=Ready nodes --all --timeout 2m").ok();

    for seconds in [2, 5, 3, 9, 2, 18, 4] {
        lab("cut s1");
        sleep(Duration::from_secs(seconds));
        lab("heal s1");
        sleep(Duration::from_secs(3));
    }
    env.sh("kubectl create service clusterip later --tcp 80").ok();
    shop::wait_until_refused("later");
    sales.assert_none_failed();

    // Offline, a proxy that is killed comes back with all that it knew.
    lab("cut s1");
    for node in [FRONT, BACK] {
        shop::wait_for_link(node, false);
        on(node, "pkill -9 -f '^holdfast cache'").ok();
    }
    [FRONT, BACK].into_iter().for_each(|node| shop::wait_for_link(node, false));
    sales.assert_none_failed();
    in_container(BACK, "db", "touch /tmp/closed").ok();
    shop::wait_until_refused("db");
}

#[test]
fn site_comes_back_offline_after_a_clean_shutdown_and_with_no_name_server() {
    let _upstream_dns = start_upstream_dns();
    let env = shop::start();
    // The proxy is a critical pod. It must outlast the others by some seconds, or it would not see them fail.
    let graceful = "s/^shutdownGracePeriod:.*/shutdownGracePeriod: 12s/; s/^shutdownGracePeriodCriticalPods:.*/shutdownGracePeriodCriticalPods: 2s/";
    on(BACK, &format!("sed -i '{graceful}' /var/lib/kubelet/config.yaml; systemctl start systemd-logind")).ok();
    shop::convert_site("").ok();
    Sales::once_selling();

    // This is what logind tells the kubelet when a UPS shuts the host down.
    on(BACK, "systemd-inhibit --list").wait_for_output("kubelet");
    on(BACK, "busctl emit /org/freedesktop/login1 org.freedesktop.login1.Manager PrepareForShutdown b true").ok();
    shop::wait_until_refused("db");
    on(BACK, "journalctl -u kubelet").wait_for_output("the pod is to start again when it boots");
    on(BACK, "! pgrep -x kube-proxy").wait_until_ok();
    assert_eq!(env.sh("kubectl get pods -l app=db -o 'jsonpath={.items[*].status.phase}'").ok(), "Running");

    // DHCP has not filled in resolv.conf.
    lab("cut s1");
    on(FRONT, ": >/etc/resolv.conf").ok();
    lab(&format!("reboot {BACK}; lab reboot {FRONT}"));
    Sales::once_selling();

    lab("heal s1");
    in_container(FRONT, "till", "nslookup -type=a upstream.test.").wait_for_output("192.0.2.2");
}

#[test]
fn node_of_the_last_release_serves_its_neighbour_and_upgrades_in_place() {
    let env = shop::start();
    sh(format!("mkdir -p {{{FRONT},{BACK}}}/etc/kubernetes/manifests")).ok();
    sh("$LAB_RELEASE_BINARY convert --yes --image $LAB_RELEASE_IMAGE --cloud-nodes cp-1 --offline-reboot").ok();
    let stored_config_map = || on(BACK, "stat -c '%i %n' /var/lib/holdfast-cache/objects/configmaps-*/prices.*").ok();
    let before = stored_config_map();

    env.sh(format!("kubectl label node {BACK} apps.openyurt.io/nodepool=shop holdfast.dev/site=shop")).ok();
    convert(&format!("--edge-nodes {FRONT} --site Shop")).ok();
    doctor::wait_for_findings(&[("outages warning", &format!("no Services and no DNS: {BACK}"), "holdfast convert")]);
    wait_for(|| shop::proxy_status(FRONT)["neighbours"].take(), |all| all[0]["contact"] == "notReporting");
    let sales = Sales::once_selling();

    lab("cut s1");
    shop::wait_for_link(FRONT, false);
    sales.assert_none_failed();
    // Its pods have new addresses now, and it cannot say which.
    lab(&format!("reboot {BACK}"));
    shop::wait_until_refused("db");
    lab("heal s1");
    Sales::once_selling();

    convert("").wait_until_ok();
    assert_eq!(stored_config_map(), before);
    lab(&format!("cut s1; lab reboot {BACK}; lab reboot {FRONT}"));
    Sales::once_selling();
}
