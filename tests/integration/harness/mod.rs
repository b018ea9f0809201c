//! What the integration tests and the benchmarks share: shell commands, API calls, nodes, and waits with a deadline.
//!
//! One rule holds for every helper: when its command, API call or scrape fails, it panics or returns an error. It
//! never returns an empty string, an empty list or zero instead, because an assertion such as "nothing is left" would
//! then pass without having looked.

mod agent;
mod api;
mod caller;
mod daemon_set;
pub mod doctor;
pub mod https;
pub mod kubeadm;
pub mod kubelet_proxy;
mod load;
pub mod local_api;
mod node;
mod object;
pub mod policy;
mod process;
mod scrape;
mod server;
mod service;
mod shell;
pub mod shop;
pub mod simulated;
pub mod sockets;
mod test_env;
pub mod tolerations;
mod wait;

use std::path::PathBuf;

pub use serde_json::{Value, json};

pub use self::agent::{certificate_flags, flags_as_node, start_agent, start_agent_with};
pub use self::api::{Reply, call, create, edge_node, fake_node, find, list, merge_patch, read, try_read};
pub use self::caller::Caller;
pub use self::daemon_set::{BudgetWatch, DaemonSet};
pub use self::load::Load;
pub use self::node::Node;
pub use self::object::{array, condition, image_of, is_ready, items, name, text};
pub use self::process::{descriptors, mebibytes};
pub use self::scrape::Scrape;
pub use self::server::Server;
pub use self::service::{node_ports, service, web_service};
pub use self::shell::{Background, Cleanup, Shell, sh};
pub use self::test_env::TestEnv;
pub use self::wait::{wait_for, wait_for_some, wait_for_text, wait_until};

pub const STRATEGY: &str = "apps.openyurt.io/upgrade-strategy";
pub const BUDGET: &str = "apps.openyurt.io/max-unavailable";
pub const ON_FAILURE: &str = "holdfast.dev/on-failure";
pub const PIN_LABEL: &str = "holdfast.dev/pin-revision";
pub const EDGE_LABEL: &str = "openyurt.io/is-edge-worker";
pub const API: &str = "/apis/holdfast.dev/v1";
/// kubectl, in Holdfast's own namespace.
pub const SYSTEM: &str = "kubectl -n holdfast-system";
pub const SERVER_ACCOUNT: &str = "system:serviceaccount:holdfast-system:holdfast-server";

fn required_variable(variable: &str) -> String {
    std::env::var(variable).unwrap_or_else(|_| panic!("{variable} is not set; run these tests with hack/test"))
}

pub fn lab_dir() -> PathBuf {
    required_variable("LAB_DIR").into()
}

/// The image of the program under test, in the lab's registry.
pub fn image() -> String {
    required_variable("LAB_IMAGE")
}

/// Gives an image in the lab's registry another name.
pub fn copy_image(from: &str, to: &str) {
    let location = |name: &str| format!("docker://10.77.0.1:5000/{}", name.trim_start_matches("lab.local/"));
    let (from, to) = (location(from), location(to));
    sh(format!("skopeo copy -q --src-tls-verify=false --dest-tls-verify=false {from} {to}")).ok();
}

#[track_caller]
pub fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in: {text:.3000}");
}

#[track_caller]
pub fn assert_lacks(text: &str, part: &str) {
    assert!(!text.is_empty(), "there is no text in which to look for {part:?}");
    assert!(!text.contains(part), "{part:?} is in: {text:.3000}");
}

/// The value that `hack/test` gave one of Holdfast's adjustable timers.
pub fn timer(name: &str) -> std::time::Duration {
    let timers = required_variable("HOLDFAST_TEST_TIMERS");
    let value = timers.rsplit(',').find_map(|entry| entry.strip_prefix(name)?.strip_prefix('='));
    value.expect(name).parse::<jiff::SignedDuration>().unwrap().unsigned_abs()
}

/// The lines of a JSON Lines file in `tests/cases`.
pub fn cases(file: &str) -> Vec<Value> {
    let lines = std::fs::read_to_string(format!("{}/tests/cases/{file}", env!("CARGO_MANIFEST_DIR"))).unwrap();
    lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}
