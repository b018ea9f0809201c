//! A site of two nodes that keeps its Services and its DNS through a cut link and power cuts.

use crate::harness::kubeadm::on;
use crate::harness::shop::{self, BACK, FRONT, Sales, in_container, lab};
use crate::harness::*;

/// A name server for the hosts, which only a site with a link can reach.
pub fn start_upstream_dns() -> Background {
    let corefile = ".:53 {\nbind 10.78.0.1\nhosts {\n192.0.2.2 upstream.test\n}\n}";
    std::fs::write(lab_dir().join("Corefile"), corefile).unwrap();
    sh("exec $LAB_TOOLS/coredns/bin/coredns -conf Corefile").spawn()
}

/// Waits until twenty calls in a row from the till succeed, and are answered by exactly these nodes.
#[track_caller]
fn wait_for_backends(service: &str, nodes: &[&str]) {
    let calls =
        format!("for i in $(seq 20); do timeout 1 wget -qO- {service}; done >/tmp/answers; sort -u /tmp/answers");
    wait_for(|| in_container(FRONT, "till", &calls).wait_until_ok(), |answers| *answers == nodes.join("\n"));
}

fn keep_calling(url: &str) -> Background {
    on(FRONT, &format!("curl -fsS -m 2 {url}")).wait_until_ok();
    on(FRONT, &format!("while sleep 0.1; do curl -fsS -m 2 {url} || echo failed; done")).spawn()
}

fn address_of_db() -> String {
    in_container(BACK, "db", "ip -4 -o addr show eth0 | grep -oE 10.244[.0-9]+ | head -n1").wait_until_ok()
}

#[track_caller]
fn assert_every_kind_of_service_works(env: &TestEnv) {
    let domain = format!("{}.svc.cluster.local", env.namespace);
    wait_for_backends("in-site", &[FRONT, BACK]);
    wait_for_backends("on-node", &[FRONT]);
    wait_for_backends("192.168.101.12:30080", &[FRONT, BACK]);
    in_container(FRONT, "till", "nslookup -type=a udp.test. in-site").wait_for_output("192.0.2.1");
    in_container(FRONT, "till", &format!("nslookup -type=a headless.{domain}")).wait_for_output(&address_of_db());
    in_container(FRONT, "reader", "timeout 2 wget -qO- db/tea").wait_for_output("tea");
    in_container(FRONT, "reader", "cat /tmp/list").wait_for_output("configmap/prices");
}

fn doctor_names_what_would_not_come_back(env: &TestEnv) {
    let pod = |name: &str, node: &str| {
        json!({"metadata": {"name": name, "labels": {"app": name}}, "spec": {
            "nodeName": node,
            "terminationGracePeriodSeconds": 0,
            "containers": [{"name": "main", "image": "lab.local/box:1", "imagePullPolicy": "Always"}],
        }})
    };
    create(&env.path("/api/v1", "pods"), &pod("kiosk", FRONT));
    create(&env.path("/api/v1", "pods"), &pod("billing", "cp-1"));
    env.sh("kubectl expose pod billing --port 80").ok();

    let kiosk = format!("Always: {}/kiosk", env.namespace);
    doctor::wait_for_findings(&[
        ("outages warning", &kiosk, "IfNotPresent"),
        ("outages warning", "/billing (site shop)", "run one of their pods"),
        ("outages warning", "/only-dns", "app.kubernetes.io/component=dns"),
        ("outages warning", "/till", "holdfast.dev/offline-api=true"),
    ]);
    env.sh("kubectl delete pods kiosk billing; kubectl delete service billing").ok();
}

pub fn keeps_serving_through_outages() {
    let _upstream_dns = start_upstream_dns();
    let env = shop::start();
    env.sh("lab image kubectl:1 $(command -v kubectl); kubectl apply -f $ROOT/tests/cases/site.yaml").ok();
    env.sh("kubectl wait --for condition=Ready pods --all --timeout 2m").ok();

    // The lab's network plugin enforces no policy.
    let to_dns = json!([{"to": [{"namespaceSelector": {}, "podSelector": {"matchLabels": {"k8s-app": "kube-dns"}}}]}]);
    let policy = json!({"metadata": {"name": "only-dns"}, "spec": {"podSelector": {}, "egress": to_dns}});
    create(&env.path("/apis/networking.k8s.io/v1", "networkpolicies"), &policy);
    assert_has(
        &shop::convert_site("--dry-run 2>&1").ok(),
        "/only-dns allows the cluster's DNS pods but not a node's own",
    );

    // kube-proxy moves over while a Service is being called.
    let address_of = |service: &str| text(&env.get(&format!("service {service}"))["spec"]["clusterIP"]);
    let db = format!("http://{}/tea", address_of("db"));
    let calls_by_address = keep_calling(&db);
    assert_has(&shop::convert_site("").ok(), "put it in the site shop");
    let sales = Sales::once_selling();
    assert_lacks(&calls_by_address.log(), "failed");
    drop(calls_by_address);

    assert_has(&shop::convert_site("").ok(), "Nothing to change");
    assert_lacks(&sh("kubectl -n kube-system get endpointslices -o json").ok(), "holdfast-dns");
    assert_every_kind_of_service_works(&env);
    in_container(FRONT, "till", "nslookup -type=a upstream.test.").wait_for_output("192.0.2.2");
    wait_for(|| sh("holdfast nodes").ok(), |table| table.matches("shop   complete").count() == 2);
    doctor_names_what_would_not_come_back(&env);

    // The command needs nothing of the host but a shell.
    sh(format!("mkdir -p bare/{{bin,usr}}; cp /bin/busybox bare/bin/sh; cp -a {FRONT}/usr/local bare/usr")).ok();
    assert_has(&sh("chroot bare /usr/local/bin/holdfast --version").ok(), "holdfast");

    lab("cut s1");
    wait_for_backends("everywhere", &[FRONT, BACK]);
    sales.assert_none_failed();

    // Each node boots while the other is up, and every pod gets a new address.
    let old_address = address_of_db();
    lab(&format!("reboot {FRONT}"));
    Sales::once_selling();
    lab(&format!("power-off {BACK}"));
    shop::wait_until_refused(&db);
    wait_for_backends("in-site", &[FRONT]);
    lab(&format!("boot {BACK}"));
    Sales::once_selling();
    assert_ne!(address_of_db(), old_address);
    assert_every_kind_of_service_works(&env);

    in_container(BACK, "db", "touch /tmp/closed").ok();
    shop::wait_until_refused(&db);
    in_container(BACK, "db", "rm /tmp/closed").ok();

    // Both boot, the till's node first.
    lab(&format!("power-off {BACK}; lab reboot {FRONT}"));
    wait_for_backends("in-site", &[FRONT]);
    lab(&format!("boot {BACK}"));
    assert_every_kind_of_service_works(&env);

    let sales = Sales::once_selling();
    let containers = [FRONT, BACK].map(shop::containers);
    let status = on(FRONT, "holdfast local status").ok();
    for part in ["down since 20", "ready", "shop", "s1-2 (192.168.101.12) answers", "in 364 days"] {
        assert_has(&status, part);
    }
    assert_has(&on(BACK, "holdfast local pods | grep ' db-'").ok(), &format!("yes     {}", address_of_db()));
    assert_eq!(on(FRONT, "holdfast local logs till --tail 1").ok(), "sold tea 2.50");

    lab("heal s1");
    let slice_has = |address: &str| {
        let query = r#"jsonpath={.items[*].endpoints[?(@.conditions.ready==true)].addresses}"#;
        env.sh(format!("kubectl get endpointslices -l kubernetes.io/service-name=db -o '{query}'"))
            .wait_for_output(address)
    };
    slice_has(&address_of_db());
    env.sh("kubectl wait --for condition=Ready pods,nodes --all --timeout 2m").ok();
    in_container(FRONT, "till", "nslookup -type=a upstream.test.").wait_for_output("192.0.2.2");
    sales.assert_none_failed();
    assert_eq!([FRONT, BACK].map(shop::containers), containers, "no container has restarted");

    // kube-proxy moves back, and follows the cluster again.
    let calls_by_address = keep_calling(&address_of("on-node"));
    sh(format!("holdfast revert --yes --nodes {FRONT},{BACK}")).ok();
    env.sh("kubectl create service clusterip later --tcp 80").ok();
    on(FRONT, &format!("curl -v -m 2 {}", address_of("later"))).wait_for_failure("Connection refused");
    assert_lacks(&calls_by_address.log(), "failed");
    let leftovers = on(FRONT, "ip address; ls /run /usr/local/{bin,lib}; pgrep -af bin/kube-prox[y]").ok();
    assert_lacks(&leftovers, "169.254.72.70");
    assert_lacks(&leftovers, "holdfast");
    sh("kubectl -n kube-system get daemonset holdfast-dns").fails_with("not found");
}

#[test]
fn site_keeps_serving_through_outages() {
    keeps_serving_through_outages();
}
