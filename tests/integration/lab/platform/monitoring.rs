//! The alerts and the dashboard, with a real Prometheus.

use super::installed;
use crate::harness::*;

fn shipped(file: &str) -> Value {
    let path = format!("{}/manifests/monitoring/{file}", env!("CARGO_MANIFEST_DIR"));
    serde_saphyr::from_str(&std::fs::read_to_string(path).unwrap()).unwrap()
}

/// The job that the Prometheus Operator makes of the ServiceMonitor. Debian's Prometheus cannot discover targets
/// itself.
fn job() -> Value {
    let spec = &shipped("service-monitor.yaml")["spec"];
    let labels: Vec<_> = spec["selector"]["matchLabels"]
        .as_object()
        .unwrap()
        .iter()
        .map(|(key, value)| format!("{key}={}", text(value)))
        .collect();
    let endpoints = items(&sh(format!("kubectl get endpoints -A -l {} -o json", labels.join(","))).json()).remove(0);
    let [addresses, ports] = ["addresses", "ports"].map(|list| endpoints["subsets"][0][list].as_array().unwrap());
    let port = &ports.iter().find(|port| port["name"] == spec["endpoints"][0]["port"]).unwrap()["port"];
    let targets = addresses.iter().map(|address| {
        let labels = json!({"namespace": endpoints["metadata"]["namespace"], "pod": address["targetRef"]["name"]});
        json!({"targets": [format!("{}:{port}", text(&address["ip"]))], "labels": labels})
    });
    let honor_labels = &spec["endpoints"][0]["honorLabels"];
    json!({"job_name": name(&endpoints), "honor_labels": honor_labels, "static_configs": targets.collect::<Vec<_>>()})
}

fn series(query: &str) -> Vec<Value> {
    let answer = sh("curl -sSf http://127.0.0.1:9090/api/v1/query --data-urlencode query@-").stdin(query).json();
    array(&answer["data"]["result"]).to_vec()
}

#[test]
fn alerts_fire_on_their_causes_and_every_query_finds_its_series() {
    let env = installed(TestEnv::with_nodes(1));
    let rules = shipped("alerts.yaml")["spec"].take();
    let config = json!({"global": {"scrape_interval": "1s"}, "rule_files": ["rules.json"], "scrape_configs": [job()]});
    std::fs::write(env.directory.join("rules.json"), rules.to_string()).unwrap();
    std::fs::write(env.directory.join("prometheus.json"), config.to_string()).unwrap();
    env.sh("cd $HERE
        cp $ROOT/tests/cases/alerts.yaml .
        promtool test rules alerts.yaml
        promtool check config prometheus.json")
        .ok();
    let _prometheus = env
        .sh("cd $HERE
            prometheus --config.file prometheus.json --storage.tsdb.path data --web.listen-address 127.0.0.1:9090")
        .spawn();

    sh("curl -sSf http://127.0.0.1:9090/-/ready").wait_until_ok();
    let till = DaemonSet::start(&env, json!({STRATEGY: "auto"}));
    till.set_image("box:2");
    till.wait_for_image(&env.nodes[0], "box:2");
    wait_for(
        || series(&format!(r#"holdfast_rollout_complete{{namespace="{}"}}"#, env.namespace)),
        |found| found.len() == 1,
    );
    for panel in shipped("dashboard.json")["panels"].as_array().unwrap() {
        let query = text(&panel["targets"][0]["expr"]);
        // These servers export no series for each node, so Prometheus only checks that query.
        let is_per_node = query.contains("holdfast_node_");
        wait_for(|| (&query, series(&query)), |(_, found)| found.is_empty() == is_per_node);
    }
    for query in rules["groups"][0]["rules"].as_array().unwrap().iter().map(|rule| text(&rule["expr"])) {
        assert_eq!(series(&query), [Value::Null; 0], "{query}");
        let names =
            query.split(|c: char| !c.is_ascii_lowercase() && c != '_').filter(|word| word.starts_with("holdfast_"));
        // Only a server with a machine provider has those.
        names
            .filter(|name| !name.starts_with("holdfast_machine_"))
            .for_each(|name| assert!(!series(name).is_empty(), "{name}"));
    }

    let scrapes: Vec<_> = Server::all().iter().map(Server::scrape).collect();
    for scrape in &scrapes {
        sh("promtool check metrics").stdin(format!("{}\n", scrape.text())).ok();
    }
    let needs_a_flag = |name: &str| name.starts_with("holdfast_machine_") || name == "holdfast_tunnel_node_connected";
    Scrape::join(scrapes).assert_has_released_metrics("server", |name| !needs_a_flag(name));
}
