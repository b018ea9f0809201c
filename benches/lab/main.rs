//! Measures the release build in the lab. `hack/bench` starts the cluster and runs this inside it.

mod cache;
#[allow(dead_code, unused_imports, reason = "the tests use the rest")]
#[path = "../../tests/lab/harness/mod.rs"]
mod harness;

use serde::Serialize;

/// A figure, with the most that it may be.
#[derive(Serialize)]
struct Figure {
    name: &'static str,
    value: f64,
    target: f64,
    met: bool,
    /// Spread, and what it was measured beside.
    detail: String,
}

impl Figure {
    fn at_most(name: &'static str, value: f64, target: f64, detail: String) -> Self {
        Self { name, value, target, met: value <= target, detail }
    }
}

fn median(values: &mut [f64]) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn main() {
    let figures = cache::measure();
    if std::env::args().any(|argument| argument == "--json") {
        return println!("{:#}", serde_json::json!(figures));
    }
    for Figure { name, value, target, met, detail } in figures {
        println!("{name}: {value:.2} (at most {target}: {}); {detail}", if met { "met" } else { "MISSED" });
    }
}
