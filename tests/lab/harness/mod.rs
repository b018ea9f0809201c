//! What the tests stand on: commands as a user types them, a share of the lab, and waits with a deadline.

mod daemon_set;
mod host;
mod load;
mod process;
mod scene;
mod shell;

use std::fmt::Debug;
use std::path::PathBuf;
use std::time::{Duration, Instant};

pub use serde_json::{Value, json};

pub use self::daemon_set::{BudgetWatch, Set};
pub use self::host::{Node, Server, metric};
pub use self::load::Load;
pub use self::process::{descriptors, mebibytes};
pub use self::scene::Scene;
pub use self::shell::{Background, Reply, Shell, sh};

/// Far longer than anything takes, even on two busy cores.
const DEADLINE: Duration = Duration::from_secs(120);

pub const STRATEGY: &str = "apps.openyurt.io/upgrade-strategy";
pub const BUDGET: &str = "apps.openyurt.io/max-unavailable";
pub const API: &str = "/apis/holdfast.dev/v1";

fn from_hack_test(variable: &str) -> String {
    std::env::var(variable).unwrap_or_else(|_| panic!("{variable} is not set; run these tests with hack/test"))
}

pub fn lab_dir() -> PathBuf {
    from_hack_test("LAB_DIR").into()
}

/// The image of the program under test, in the lab's registry.
pub fn image() -> String {
    from_hack_test("LAB_IMAGE")
}

/// Gives an image in the lab's registry another name.
pub fn copy_image(from: &str, to: &str) {
    let [from, to] =
        [from, to].map(|name| format!("docker://10.77.0.1:5000/{}", name.trim_start_matches("lab.local/")));
    sh(format!("skopeo copy -q --src-tls-verify=false --dest-tls-verify=false {from} {to}")).ok();
}

/// Waits until what `look` sees passes `test`, and returns it.
#[track_caller]
pub fn until<T: Debug>(mut look: impl FnMut() -> T, test: impl Fn(&T) -> bool) -> T {
    let (started, mut pause) = (Instant::now(), Duration::from_millis(100));
    loop {
        let seen = look();
        if test(&seen) {
            return seen;
        }
        assert!(started.elapsed() < DEADLINE, "timed out; last saw {:.3000}", format!("{seen:?}"));
        std::thread::sleep(pause);
        pause = (pause * 2).min(Duration::from_millis(700));
    }
}

#[track_caller]
pub fn until_has(look: impl FnMut() -> String, part: &str) -> String {
    until(look, |text| text.contains(part))
}

#[track_caller]
pub fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in: {text:.3000}");
}

/// One call to kube-apiserver, as the administrator. kubectl would take ten times the CPU, which the cluster needs.
pub fn call(method: &str, path: &str, flags: &str) -> Reply {
    let admin = "--cacert $PKI/ca.crt --cert $PKI/admin.crt --key $PKI/admin.key";
    sh(format!("exec curl {admin} -X {method} 'https://10.77.0.1:6443{path}' {flags}")).reply()
}

/// An object or a list; null unless kube-apiserver gives it.
pub fn read(path: &str) -> Value {
    Some(call("GET", path, "")).filter(|reply| reply.code == 200).map_or(Value::Null, |reply| reply.body)
}

pub fn items(list: &Value) -> Vec<Value> {
    list["items"].as_array().cloned().unwrap_or_default()
}

pub fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().into()
}

pub fn name(object: &Value) -> String {
    text(&object["metadata"]["name"])
}

/// Null if the object has none of this type.
pub fn condition<'a>(object: &'a Value, kind: &str) -> &'a Value {
    let mut conditions = object["status"]["conditions"].as_array().into_iter().flatten();
    conditions.find(|condition| condition["type"] == kind).unwrap_or(&Value::Null)
}

pub fn is_ready(object: &Value) -> bool {
    object["metadata"]["deletionTimestamp"].is_null() && condition(object, "Ready")["status"] == "True"
}

/// A Node with no kubelet, until the result is dropped.
pub fn fake_node(mut node: Value) -> Undo {
    (node["apiVersion"], node["kind"]) = ("v1".into(), "Node".into());
    let name = name(&node);
    sh("kubectl create -f -").stdin(node).ok();
    Undo(format!(
        "kubectl delete node {name} --ignore-not-found; kubectl delete pods -A --field-selector spec.nodeName={name} --force"
    ))
}

/// Runs a command when dropped, so that a failed test leaves the lab as it found it.
pub struct Undo(pub String);

impl Drop for Undo {
    fn drop(&mut self) {
        let undone = sh(&self.0).run();
        assert!(undone.code == 0 || std::thread::panicking(), "{undone:?}");
    }
}
