//! The guard's way back from the kubelet proxy, on a host that is only a directory and has no running proxy.

use super::SmallDisk;
use crate::harness::*;

const ORIGINAL: &str = "server: https://cloud:6443";
const SWITCHED: &str = "server: https://127.0.0.1:10269";
const KUBECONFIG: &str = "etc/kubernetes/kubelet.conf";
const MANIFEST: &str = "manifests/holdfast-cache.yaml";
const STATE: &str = "var/lib/holdfast-cache";

/// A host whose kubelet was pointed at the kubelet proxy. Its `/etc/kubernetes` is a small disk.
struct Host<'a> {
    env: &'a TestEnv,
    kubernetes_disk: SmallDisk,
}

impl<'a> Host<'a> {
    fn new(env: &'a TestEnv) -> Self {
        let kubernetes_disk = SmallDisk::mount(env, &env.directory.join("root/host/etc/kubernetes"));
        env.sh(format!(
            "cd $HERE/root/host; mkdir -p bin dev manifests {STATE}; cp /bin/busybox bin/sh; touch dev/null {MANIFEST}
            echo {SWITCHED} >{KUBECONFIG}
            echo {ORIGINAL} | tee {STATE}/kubelet.conf.original >etc/kubernetes/.kubelet.conf.original"
        ))
        .ok();
        Self { env, kubernetes_disk }
    }

    fn read(&self, path: &str) -> String {
        self.env.sh(format!("cat $HERE/root/host/{path}")).ok()
    }

    fn has(&self, path: &str) -> bool {
        self.env.directory.join("root/host").join(path).exists()
    }

    /// Runs a guard that removes the kubelet proxy, and returns its error, which is null after a success.
    fn remove_proxy(&self, restart_command: &str) -> Value {
        let id = format!("change-{}", fastrand::u32(..));
        let setup = json!({
            "image": "holdfast", "kubeconfig": format!("/{KUBECONFIG}"), "staticPods": "/manifests",
            "certificates": "/pki", "restart": restart_command, "timeoutSeconds": 5, "maxSize": 1,
        });
        let change = json!({"id": id, "setup": setup, "install": false, "environment": {}, "attempts": 0});
        self.env.sh(format!("cat >$HERE/root/host/{STATE}/change.json")).stdin(change).ok();

        // Like a container, the guard gets a root with the program and its libraries, and the host at /host.
        let _guard = self
            .env
            .sh(format!(
                "cd $HERE/root; program=$(command -v holdfast); touch holdfast
                cp --parents $(ldd $program | grep -o '/[^ ]*') .
                exec unshare --mount --net sh -ec \"mount --bind $program holdfast
                    exec chroot . /holdfast node-servant guard {id}\""
            ))
            .spawn();
        let outcome = self.env.sh(format!("cat $HERE/root/host/{STATE}/outcome.json")).wait_for_output(&id);
        serde_json::from_str::<Value>(&outcome).unwrap()["error"].take()
    }
}

#[test]
fn kubeconfig_is_restored_on_a_full_disk() {
    let env = TestEnv::with_nodes(0);
    let host = Host::new(&env);
    host.kubernetes_disk.fill();

    assert_eq!(host.remove_proxy("true"), Value::Null);
    assert_eq!(host.read(KUBECONFIG), ORIGINAL);
    assert!(!host.has(MANIFEST));
}

#[test]
fn failed_restart_is_reported_and_keeps_the_proxy_until_one_succeeds() {
    let env = TestEnv::with_nodes(0);
    let host = Host::new(&env);
    // A node that an earlier release converted has no spare copy.
    env.sh("rm $HERE/root/host/etc/kubernetes/.kubelet.conf.original").ok();

    let error = host.remove_proxy("echo no such unit; false").to_string();
    assert!(error.contains("cannot restart the kubelet") && error.contains("no such unit"), "{error}");
    assert_eq!(host.read(KUBECONFIG), ORIGINAL);
    assert!(host.has(MANIFEST));

    assert_eq!(host.remove_proxy("echo restarted >/log"), Value::Null);
    assert_eq!(host.read("log"), "restarted");
    assert!(!host.has(MANIFEST));
}

#[test]
fn proxy_stays_if_the_original_kubeconfig_is_lost() {
    let env = TestEnv::with_nodes(0);
    let host = Host::new(&env);
    env.sh(format!("cd $HERE/root/host; rm {STATE}/kubelet.conf.original etc/kubernetes/.kubelet.conf.original")).ok();

    assert_has(&host.remove_proxy("true").to_string(), "put kube-apiserver's URL and CA back");
    assert!(host.has(MANIFEST));
}
