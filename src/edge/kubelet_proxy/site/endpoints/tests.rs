//! Tests of what a node makes of a slice. The node is `here`, its neighbour is `next`, and `far` is in another site.

use super::*;

fn endpoint(pod: &str, node: &str, address: &str) -> Value {
    json!({
        "addresses": [address],
        "conditions": {"ready": true, "serving": true, "terminating": false},
        "nodeName": node,
        "targetRef": {"kind": "Pod", "uid": pod},
    })
}

fn slice(endpoints: &[Value]) -> Value {
    let metadata = json!({"namespace": "shop", "labels": {SERVICE_NAME_LABEL: "db"}});
    json!({"metadata": metadata, "addressType": "IPv4", "endpoints": endpoints})
}

fn one_pod_on_each_node() -> Value {
    slice(&[endpoint("a", "here", "10.0.1.2"), endpoint("b", "next", "10.0.2.2"), endpoint("c", "far", "10.0.3.2")])
}

fn states(pods: &[(&str, &str, bool)]) -> Arc<PodStates> {
    let state = |address: &str, ready| PodState { addresses: vec![address.parse().unwrap()], ready };
    Arc::new(pods.iter().map(|(uid, address, ready)| ((*uid).into(), state(address, *ready))).collect())
}

fn view(is_online: bool, here: Source, next: Source) -> SiteView {
    let member = |source: Source| Member { online: source.clone(), offline: source };
    let members = [("here".into(), member(here)), ("next".into(), member(next))].into();
    SiteView { node: "here".into(), is_online, members, ..Default::default() }
}

fn with_policy(mut view: SiteView, policy: ServicePolicy) -> SiteView {
    Arc::make_mut(&mut view.services).set("shop/db", policy);
    view
}

fn ready_addresses(view: &SiteView, mut slice: Value) -> Vec<String> {
    view.rewrite(&mut slice, true);
    let ready =
        slice["endpoints"].as_array().unwrap().iter().filter(|endpoint| endpoint["conditions"]["ready"] == true);
    ready.map(|endpoint| endpoint["addresses"][0].as_str().unwrap().to_owned()).collect()
}

#[test]
fn each_node_of_the_site_is_believed_about_its_own_pods_and_offline_no_other_site_is_used() {
    let here = Source::Report(states(&[("a", "10.0.1.7", true)]));
    let next = Source::Report(states(&[("b", "10.0.2.7", true)]));
    let [online, offline] = [true, false].map(|is_online| view(is_online, here.clone(), next.clone()));

    assert_eq!(ready_addresses(&online, one_pod_on_each_node()), ["10.0.1.7", "10.0.2.7", "10.0.3.2"]);
    assert_eq!(ready_addresses(&offline, one_pod_on_each_node()), ["10.0.1.7", "10.0.2.7"]);

    let mut from_disk = one_pod_on_each_node();
    online.rewrite(&mut from_disk, false);
    assert_eq!(from_disk["endpoints"].as_array().unwrap().len(), 2);

    let site_only = with_policy(online, ServicePolicy { stays_in_site: true, ..Default::default() });
    assert_eq!(ready_addresses(&site_only, one_pod_on_each_node()), ["10.0.1.7", "10.0.2.7"]);
}

#[test]
fn pod_that_has_not_run_since_the_boot_loses_its_address_even_if_unready_addresses_are_published() {
    let rebooted = view(false, Source::Report(states(&[("other", "10.0.1.2", true)])), Source::Nothing);
    let publishing = ServicePolicy { publishes_not_ready: true, ..Default::default() };
    assert!(ready_addresses(&with_policy(rebooted, publishing), one_pod_on_each_node()).is_empty());

    let unready = view(false, Source::Report(states(&[("a", "10.0.1.7", false)])), Source::Nothing);
    assert!(ready_addresses(&unready, one_pod_on_each_node()).is_empty());
    assert_eq!(ready_addresses(&with_policy(unready, publishing), one_pod_on_each_node()), ["10.0.1.7"]);
}

#[test]
fn slice_that_is_true_already_stays_as_it_is() {
    let view = view(true, Source::Report(states(&[("a", "10.0.1.2", true)])), Source::EarlierReport(states(&[])));
    let mut rewritten = one_pod_on_each_node();
    view.rewrite(&mut rewritten, true);
    assert_eq!(rewritten, one_pod_on_each_node());
}

#[test]
fn terminating_pod_keeps_serving_and_an_endpoint_without_a_node_is_kept() {
    let mut terminating = endpoint("a", "here", "10.0.1.2");
    terminating["conditions"] = json!({"ready": false, "serving": false, "terminating": true});
    let printer = json!({"addresses": ["192.168.1.9"]});
    let mut slice = slice(&[terminating, printer.clone()]);

    view(false, Source::Report(states(&[("a", "10.0.1.2", true)])), Source::Slice).rewrite(&mut slice, true);
    assert_eq!(slice["endpoints"][0]["conditions"], json!({"ready": false, "serving": true, "terminating": true}));
    assert_eq!(slice["endpoints"][1], printer);
}

#[test]
fn hostile_neighbour_changes_only_its_own_endpoints_and_never_to_a_local_or_special_address() {
    let claims = ["10.0.1.7", "127.0.0.1", "169.254.0.9", "0.0.0.0", "224.0.0.1", "fd00::1", "10.0.2.9"];
    for seed in 0..200 {
        let mut random = fastrand::Rng::with_seed(seed);
        let report = ["a", "b", "c", "d"].map(|pod| (pod, random.choice(claims).unwrap(), random.u8(..4) > 0));
        let view = view(true, Source::Report(states(&[("a", "10.0.1.7", true)])), Source::Report(states(&report)));

        let mut expected = vec!["10.0.1.7", "10.0.3.2"];
        if report[1] == ("b", "10.0.2.9", true) {
            expected.insert(1, "10.0.2.9");
        }
        assert_eq!(ready_addresses(&view, one_pod_on_each_node()), expected, "seed {seed}");
    }
}

#[test]
fn dns_service_leads_only_to_the_local_pod_while_that_is_ready() {
    let mut dns = slice(&[endpoint("c", "far", "10.0.3.2")]);
    dns["metadata"] = json!({"namespace": "kube-system", "labels": {"k8s-app": "kube-dns"}});
    let mut view = view(true, Source::Slice, Source::Slice);
    assert_eq!(ready_addresses(&view, dns.clone()), ["10.0.3.2"]);

    let ports = vec![json!({"name": "dns", "port": 53, "protocol": "UDP"})];
    let addresses = vec!["10.0.1.9".parse().unwrap()];
    view.dns_pods = vec![DnsPod { name: "dns".into(), uid: "d".into(), addresses, ports: ports.clone() }];
    assert_eq!(ready_addresses(&view, dns.clone()), ["10.0.1.9"]);

    let mut of_a_tenant = dns.clone();
    of_a_tenant["metadata"]["namespace"] = "shop".into();
    assert_eq!(ready_addresses(&view, of_a_tenant), ["10.0.3.2"]);

    view.rewrite(&mut dns, true);
    assert_eq!(dns["ports"], json!(ports));
}

#[test]
fn slice_is_skipped_only_if_the_new_view_would_rewrite_it_alike() {
    let slices = [one_pod_on_each_node(), slice(&[endpoint("c", "far", "10.0.3.2")])];
    let mut skipped = 0;
    for seed in 0..200 {
        let mut random = fastrand::Rng::with_seed(seed);
        let [earlier, later] = [(); 2].map(|()| {
            let mut view =
                view(random.bool(), Source::Report(states(&[("a", "10.0.1.7", random.bool())])), Source::Slice);
            view.members.extend(random.bool().then(|| ("far".into(), view.members[&view.node].clone())));
            with_policy(view, ServicePolicy { stays_in_site: random.bool(), ..Default::default() })
        });

        for slice in slices.iter().filter(|slice| !later.may_change_since(&earlier)(slice.to_string().as_bytes())) {
            assert_eq!(ready_addresses(&later, slice.clone()), ready_addresses(&earlier, slice.clone()), "seed {seed}");
            skipped += 1;
        }
    }
    assert!(skipped > 0);
}
