//! Measures the release build in the lab. `hack/bench` starts a cluster for each part and runs this inside it.

mod admission;
mod cache;
mod failover;
mod figure;
mod fleet;
#[allow(dead_code, unused_imports, reason = "the tests use the rest")]
#[path = "../../tests/lab/harness/mod.rs"]
mod harness;
mod kubelets;
mod link;
mod outside;
mod report;
mod rest;
#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../../tests/lab/tunnel/rig.rs"]
mod rig;
mod rollout;
mod soak;
mod tunnel;
#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../../tests/lab/tunnel/wire.rs"]
mod wire;

/// A number from the environment, as `hack/bench` lists them.
fn setting<T: std::str::FromStr>(variable: &str, usual: T) -> T {
    std::env::var(variable).map_or(usual, |value| value.parse().unwrap_or_else(|_| panic!("{variable} is no number")))
}

fn main() {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let figures = match arguments[0].as_str() {
        "report" => return report::print(&arguments[1]),
        "tunnel" => tunnel::measure(),
        "failover" => failover::measure(),
        "admission" => admission::measure(),
        "rest" => rest::measure(),
        "cache" => cache::measure(),
        "fleet" => fleet::measure(),
        "rollout" => rollout::measure(),
        "soak" => soak::run(),
        part => panic!("there is no part {part}"),
    };
    figures.iter().for_each(|figure| println!("{}", serde_json::json!(figure)));
}
