//! The shop of `docs/shop.yaml` on the kubeadm lab, and ways to look into it that work while its site is offline.

use super::kubeadm::{add_hosts, convert, on};
use super::{Shell, TestEnv, Value, sh, wait_for};

/// The node of the till, and that of its database.
pub const FRONT: &str = "s1-1";
pub const BACK: &str = "s1-2";

/// Starts the shop on an ordinary cluster. Its site cannot reach the cluster's DNS pods until it is converted.
pub fn start() -> TestEnv {
    add_hosts(&[FRONT]);
    add_hosts(&[BACK]);
    let env = TestEnv::with_nodes(0);
    env.sh(
        "kubectl apply -f $ROOT/docs/shop.yaml; kubectl wait --for condition=Available deployments --all --timeout 2m",
    )
    .ok();
    env
}

pub fn convert_site(flags: &str) -> Shell {
    convert(&format!("--cloud-nodes cp-1 --offline-reboot --site shop {flags}"))
}

/// Prints the ID of the running container with this name, and then that of its first process.
fn find_container(name: &str) -> String {
    format!(
        "id=$(ctr -n k8s.io containers list -q 'labels.\"io.kubernetes.container.name\"=={name}')
        read -r id pid _ < <(ctr -n k8s.io tasks list | grep RUNNING | grep -F \"${{id:-none}}\")"
    )
}

/// Runs a script in a container, without kube-apiserver.
pub fn in_container(node: &str, name: &str, script: &str) -> Shell {
    on(
        node,
        &format!(
            "{}\nnsenter -t $pid -m -n -p /bin/env PATH=/bin:/usr/local/bin timeout 5 sh -ec '{script}'",
            find_container(name)
        ),
    )
}

/// The IDs of the node's running containers.
pub fn containers(node: &str) -> String {
    on(node, "ctr -n k8s.io tasks list | awk '/RUNNING/ {print $1}' | sort").ok()
}

/// What the kubelet proxy says about itself.
pub fn proxy_status(node: &str) -> Value {
    serde_json::from_str(&on(node, "curl -fsS 127.0.0.1:10270/status").wait_until_ok()).unwrap()
}

pub fn wait_for_link(node: &str, is_up: bool) {
    wait_for(|| proxy_status(node)["outage"].take(), |outage| outage.is_null() == is_up);
}

/// One line for each call that the till has made since its container started.
fn till_log() -> Vec<String> {
    let script = format!("{}\ncat /var/log/containers/till-*-$id.log", find_container("till"));
    on(FRONT, &script).wait_until_ok().lines().map(str::to_owned).collect()
}

/// The till's calls from some moment on.
pub struct Sales {
    start: usize,
}

impl Sales {
    /// Waits until the till is selling, and starts to count then.
    #[track_caller]
    pub fn once_selling() -> Self {
        let last_calls = |log: Vec<String>| (log.len(), log[log.len().saturating_sub(3)..].to_vec());
        let all_sold = |calls: &[String]| calls.len() == 3 && calls.iter().all(|call| call.contains("sold tea"));
        Self { start: wait_for(|| last_calls(till_log()), |(_, calls)| all_sold(calls)).0 }
    }

    /// Waits for some more calls, and requires that none has failed.
    #[track_caller]
    pub fn assert_none_failed(&self) {
        let so_far = till_log().len();
        wait_for(|| till_log().len(), |count| *count >= so_far + 10);

        let calls = &till_log()[self.start..];
        let failed: Vec<_> = calls.iter().filter(|call| !call.contains("sold tea")).collect();
        assert!(failed.is_empty(), "{} of {} calls failed: {failed:#?}", failed.len(), calls.len());
    }
}

/// Waits until the node's kube-proxy refuses connections to the URL, as it does if a Service has no endpoint.
#[track_caller]
pub fn wait_until_refused(url: &str) {
    in_container(FRONT, "till", &format!("timeout 2 wget -qO- {url}")).wait_for_failure("Connection refused");
}

pub fn lab(arguments: &str) {
    sh(format!("lab {arguments}")).ok();
}
