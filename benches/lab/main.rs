//! The benchmark driver. It measures the release build in the test cluster.
//!
//! For each benchmark, `hack/bench` starts a new cluster and runs `lab-bench NAME` in the network namespace of the
//! control-plane host. The driver prints its progress to standard error, and each [`figure::Figure`] to standard output
//! as one line of JSON. `hack/bench` collects those lines, and passes them to `lab-bench report FORMAT`.
//!
//! A failed command or scrape ends the run. It must never count as zero or as empty, which could meet a target.

// The benchmarks.
mod admission;
mod failover;
mod idle;
mod kubelet_proxy;
mod large_cluster;
mod memory;
mod node_ports;
mod rollout;
mod service_update;
mod site;
mod soak;
mod tunnel;
mod uplink;

// What they share.
mod audit_log;
mod client;
mod figure;
mod filler_service;
mod object_template;
mod report;
mod sampling;
mod simulated_kubelets;
mod simulated_link;
mod standalone;

#[path = "../../tests/integration/apiserver/admission/client.rs"]
mod bad_client;
#[path = "../../tests/integration/apiserver/node_ports/burst.rs"]
mod burst;
#[allow(dead_code, reason = "only the tests use some of it")]
#[path = "../../tests/integration/lab/tunnel/fixture.rs"]
mod fixture;
#[allow(dead_code, unused_imports, reason = "only the tests use some of it")]
#[path = "../../tests/integration/harness/mod.rs"]
mod harness;

/// Reads a number from one of the environment variables that `hack/bench` documents.
fn number_from_env<T: std::str::FromStr>(variable: &str, default: T) -> T {
    let Ok(value) = std::env::var(variable) else { return default };
    value.parse().unwrap_or_else(|_| panic!("{variable} must be a number, but is {value:?}"))
}

fn main() {
    let mut arguments = std::env::args().skip(1);
    let command = arguments.next().expect("name a benchmark; run this program with hack/bench");

    let figures = match command.as_str() {
        "report" => return report::print(&arguments.next().expect("name a format: text, json or plot")),
        "tunnel" => tunnel::measure(),
        "gateway" => tunnel::gateway::measure(),
        "failover" => failover::measure(),
        "admission" => admission::measure(),
        "nodeports" => node_ports::measure(),
        "memory" => memory::measure(),
        "rest" => idle::measure(),
        "cache" => kubelet_proxy::measure(),
        "site" => site::measure(),
        "uplink" => uplink::measure(),
        "fleet" => large_cluster::measure(),
        "rollout" => rollout::measure(),
        "soak" => soak::run(),
        unknown => panic!("there is no benchmark named {unknown}"),
    };

    for figure in figures {
        println!("{}", serde_json::json!(figure));
    }
}
