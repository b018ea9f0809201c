//! The webhooks beside nginx, which reads the same requests and returns a fixed reply.

use crate::figure::Target::AtLeast;
use crate::figure::{Figure, interleave};
use crate::harness::*;
use crate::outside::{self, Replica};

const NGINX: &str = r#"
daemon off; master_process off; pid nginx.pid;
events {}
http {
  access_log off; keepalive_requests 1000000000;
  server {
    listen 127.0.0.1:8444 ssl;
    ssl_protocols TLSv1.3; ssl_certificate pki/apiserver.crt; ssl_certificate_key pki/apiserver.key;
    default_type application/json;
    return 200 '{"apiVersion":"admission.k8s.io/v1","kind":"AdmissionReview","response":{"uid":"0","allowed":true}}';
  }
}"#;

pub fn service(port_name: &str) -> Value {
    let ports = json!([{"name": port_name, "port": 80, "targetPort": 8080}, {"name": "metrics", "port": 9090}]);
    let spec = json!({"type": "NodePort", "selector": {"app": "web"}, "ports": ports});
    json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": "web", "labels": {"app": "web"}}, "spec": spec})
}

/// As kube-apiserver sends it, about the object as it has stored it.
fn review(object: Value, group: &str, change: impl Fn(&mut Value)) -> String {
    let old = sh("kubectl apply -o json --show-managed-fields -f -").stdin(object).json();
    let mut new = old.clone();
    change(&mut new);
    let kind = json!({"group": group, "version": "v1", "kind": old["kind"]});
    let resource = json!({"group": group, "version": "v1", "resource": text(&old["kind"]).to_lowercase() + "s"});
    let request = json!({
        "uid": old["metadata"]["uid"], "name": name(&old), "namespace": "default", "operation": "UPDATE",
        "kind": kind, "requestKind": kind, "resource": resource, "requestResource": resource,
        "userInfo": {"username": "admin", "groups": ["system:masters", "system:authenticated"]},
        "object": new, "oldObject": old, "dryRun": false,
        "options": {"kind": "UpdateOptions", "apiVersion": "meta.k8s.io/v1", "fieldManager": "kubectl-replace"},
    });
    json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": request}).to_string()
}

pub fn measure() -> Vec<Figure> {
    let rename =
        |service: &mut Value| service["spec"]["ports"][0] = json!({"name": "web", "port": 80, "protocol": "TCP"});
    let widen = |set: &mut Value| set["metadata"]["annotations"][BUDGET] = "20%".into();
    let set = Set::manifest(&[], json!({STRATEGY: "auto", BUDGET: "10%"}));
    let reviews = [
        ("Service", "/mutate/services", review(service("http"), "", rename), "\"patch\":"),
        ("DaemonSet", "/validate/daemonsets", review(set, "apps", widen), "\"allowed\":true"),
    ];
    outside::install();
    // Each has one core, and wrk has another.
    let _server = Replica::start("taskset -c 0", "");
    std::fs::write(lab_dir().join("nginx.conf"), NGINX).unwrap();
    let _nginx = sh("exec taskset -c 0 nginx -p $PWD -c nginx.conf -e stderr").spawn();

    let compare = |(kind, path, body, answer): (&str, &str, String, &str)| {
        let script =
            format!("wrk.method = 'POST'; wrk.headers['Content-Type'] = 'application/json'; wrk.body = [=[{body}]=]");
        std::fs::write(lab_dir().join("review.lua"), script).unwrap();
        let post = format!("curl -sk -H Content-Type:application/json --data-binary @- https://127.0.0.1:8443{path}");
        assert_has(&sh(post).stdin(&body).ok(), answer);
        let rates = interleave(5, &[8443, 8444], |port| {
            let said = sh(format!("taskset -c 1 wrk -t1 -c16 -d2s -s review.lua https://127.0.0.1:{port}{path}")).ok();
            assert!(!said.contains("Non-2xx") && !said.contains("errors"), "{said}");
            said.lines().find_map(|line| line.strip_prefix("Requests/sec:")?.trim().parse().ok()).unwrap()
        });
        let sides: Vec<_> = ["Holdfast", "nginx"].into_iter().zip(rates).collect();
        let unit = format!("reviews of {} bytes a second", body.len());
        Figure::ratio(&format!("admission: {kind} reviews, over nginx's"), AtLeast(0.7), &unit, &sides)
    };
    reviews.map(compare).into()
}
