//! A kubelet proxy that runs as a plain process on a simulated node. The test plays its kubelet and its pods, with curl.
//!
//! The proxy reaches kube-apiserver at a port of its own, so that its link can be cut while the node stays ready.

use std::path::PathBuf;

use super::{Background, Cleanup, Node, Reply, Shell, TestEnv, Value, create, json, sh, text, wait_for};

pub const POD_API: &str = "https://169.254.72.70:10273";
const LINK_PORT: u16 = 16443;

pub struct KubeletProxy {
    pub node: Node,
    /// It has the directories `objects`, `run` and `tls`, and what pods trust as `ca.crt`.
    pub directory: PathBuf,
    process: Option<Background>,
    _link: Cleanup,
}

impl KubeletProxy {
    pub fn start(env: &TestEnv, node: &Node) -> Self {
        let directory = env.directory.join(&node.0);
        sh("mkdir -p $DIR/{run,tls}; cp $PKI/ca.crt $DIR/tls; for part in crt key; do cp $PKI/apiserver.$part $DIR/tls/tls.$part; done")
            .env("DIR", &directory)
            .ok();
        let chains = format!(
            "chain port {{ type nat hook output priority -100; tcp dport {LINK_PORT} dnat to 10.77.0.1:6443; }};
            chain cut {{ type filter hook output priority 0; }};"
        );
        node.sh(&format!("nft 'table ip link {{ {chains} }}'")).ok();

        let link = Cleanup(format!("nsenter --net=/run/netns/lab-{node} nft delete table ip link"));
        let mut proxy = Self { node: node.clone(), directory, process: None, _link: link };
        proxy.restart("");
        proxy
    }

    /// Kills the process, and starts another. `wrapper` is a command that runs it, such as `faketime`.
    pub fn restart(&mut self, wrapper: &str) {
        self.kill();
        let (node, site_file) = (&self.node, self.node.file("/var/lib/holdfast/site.json"));
        let command = format!(
            "exec nsenter --net=/run/netns/lab-{node} {wrapper} holdfast cache \
            --server https://10.77.0.1:{LINK_PORT} --kubelet-certificate $PKI/{node}.crt,$PKI/{node}.key \
            --tls-dir $DIR/tls --objects-dir $DIR/objects --runtime-dir $DIR/run --site-file {} \
            --pod-api-address 169.254.72.70:10273 --offline-api {namespace}/system,{namespace}/second",
            site_file.display(),
            namespace = self.namespace(),
        );
        self.process = Some(sh(command).env("DIR", &self.directory).spawn());
        self.wait_for_log("kubelet proxy started");
    }

    pub fn kill(&mut self) {
        self.process = None;
        self.node.sh("curl -sS 127.0.0.1:10270").wait_for_failure("Failed to connect");
    }

    #[track_caller]
    pub fn wait_for_log(&self, part: &str) {
        self.process.as_ref().unwrap().wait_for_log(part);
    }

    /// The test's namespace, whose service accounts `system` and `second` are treated like kube-proxy's.
    fn namespace(&self) -> String {
        self.directory.parent().unwrap().file_name().unwrap().display().to_string()
    }

    pub fn status(&self) -> Value {
        self.node.sh("curl -fsS 127.0.0.1:10270/status").json()
    }

    /// Cuts or restores the link, and returns once the proxy has noticed.
    pub fn set_link(&self, is_up: bool) {
        let cut =
            format!("add rule ip link cut meta l4proto tcp ct original proto-dst {LINK_PORT} reject with tcp reset");
        self.node.sh(&format!("nft {}", if is_up { "flush chain ip link cut" } else { &cut })).ok();

        let outage_after_a_request = || {
            self.as_kubelet("GET", "/version", &Value::Null);
            self.status()["outage"].take()
        };
        wait_for(outage_after_a_request, |outage| outage.is_null() == is_up);
    }

    pub fn as_kubelet(&self, method: &str, path: &str, body: &Value) -> Reply {
        let kind = if method == "PATCH" { "strategic-merge-patch+json" } else { "json" };
        let data = if body.is_null() { "" } else { "--data-binary @-" };
        self.curl_as_kubelet(&format!("-X {method} -H Content-Type:application/{kind} {data}"), path)
            .stdin(body)
            .reply()
    }

    /// `flags` come before the URL.
    pub fn curl_as_kubelet(&self, flags: &str, path: &str) -> Shell {
        let node = &self.node;
        node.sh(&format!(
            "curl -sSNk --cert $PKI/{node}.crt --key $PKI/{node}.key {flags} 'https://127.0.0.1:10269{path}'"
        ))
    }

    /// Retries as a kubelet would, because a proxy with an empty cache answers 503 while a busy kube-apiserver is slow.
    pub fn read_as_kubelet(&self, path: &str) -> Reply {
        wait_for(|| self.as_kubelet("GET", path, &Value::Null), |reply| reply.code != 503)
    }

    /// Does what a kubelet's list or watch would do, and returns the pods as the kubelet sees them.
    pub fn list_pods(&self) -> Value {
        let path = format!("/api/v1/pods?fieldSelector=spec.nodeName={}", self.node);
        self.read_as_kubelet(&path).is(200, "PodList")
    }

    /// Creates a pod of this service account, which may also get tokens for the audience `vault`. Returns the pod.
    pub fn add_pod(&self, env: &TestEnv, account: &str, labels: Value) -> Value {
        if super::find(&env.path("/api/v1", &format!("serviceaccounts/{account}"))).is_none() {
            create(&env.path("/api/v1", "serviceaccounts"), &json!({"metadata": {"name": account}}));
        }
        let containers = json!([{"name": "main", "image": "lab.local/box:1"}]);
        let for_vault = json!({"serviceAccountToken": {"path": "token", "audience": "vault"}});
        let volumes = json!([{"name": "vault", "projected": {"sources": [for_vault]}}]);
        let spec = json!({"nodeName": self.node.0, "serviceAccountName": account, "containers": containers, "volumes": volumes});
        let metadata = json!({"generateName": format!("{account}-"), "labels": labels});
        let pod = create(&env.path("/api/v1", "pods"), &json!({"metadata": metadata, "spec": spec}));

        self.list_pods();
        let root_ca = || self.as_kubelet("GET", &env.path("/api/v1", "configmaps/kube-root-ca.crt"), &Value::Null);
        let bundle = wait_for(root_ca, |reply| reply.code == 200).body["data"]["ca.crt"].take();
        std::fs::write(self.directory.join("ca.crt"), text(&bundle)).unwrap();
        pod
    }

    /// Requests a token for the pod, as its kubelet would. `spec` has further fields of the request.
    pub fn issue_token(&self, pod: &Value, mut spec: Value) -> String {
        let (metadata, account) = (&pod["metadata"], text(&pod["spec"]["serviceAccountName"]));
        spec["boundObjectRef"] =
            json!({"apiVersion": "v1", "kind": "Pod", "name": metadata["name"], "uid": metadata["uid"]});

        let path = format!("/api/v1/namespaces/{}/serviceaccounts/{account}/token", self.namespace());
        let issued = wait_for(|| self.as_kubelet("POST", &path, &json!({"spec": spec})), |reply| reply.code == 201);
        text(&issued.body["status"]["token"])
    }

    /// Writes the pod's status as its kubelet would.
    pub fn report(&self, pod: &Value, address: &str, is_ready: bool) {
        let path = format!("/api/v1/namespaces/{}/pods/{}", self.namespace(), super::name(pod));
        self.read_as_kubelet(&path).is(200, "Pod");

        let ready = json!({"type": "Ready", "status": if is_ready { "True" } else { "False" }});
        let status = json!({"podIP": address, "podIPs": [{"ip": address}], "conditions": [ready]});
        let patch = json!({"metadata": {"uid": pod["metadata"]["uid"]}, "status": status});
        self.as_kubelet("PATCH", &format!("{path}/status"), &patch);
    }

    /// curl, as a pod on the host's network. `flags` come before the URL.
    pub fn curl(&self, token: &str, flags: &str, path: &str) -> Shell {
        let curl = format!("curl -sSN --cacert $CA -H \"Authorization: Bearer $TOKEN\" {flags} '{POD_API}{path}'");
        self.node.sh(&curl).env("CA", self.directory.join("ca.crt")).env("TOKEN", token)
    }

    pub fn get(&self, token: &str, path: &str) -> Reply {
        self.curl(token, "", path).reply()
    }

    /// kubectl, as a pod on the host's network, with no discovery cache.
    pub fn kubectl(&self, token: &str, arguments: &str) -> Shell {
        let flags =
            format!("--kubeconfig /dev/null --cache-dir $(mktemp -d -p $DIR) -n {} -s {POD_API}", self.namespace());
        let kubectl = format!("kubectl {flags} --certificate-authority $DIR/ca.crt --token $TOKEN {arguments}");
        self.node.sh(&kubectl).env("DIR", &self.directory).env("TOKEN", token)
    }
}
