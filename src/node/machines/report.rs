//! Metrics and Events about machines.

use std::collections::HashMap;
use std::sync::LazyLock;

use kube::Client;
use prometheus::{
    IntCounter, IntCounterVec, IntGauge, register_int_counter, register_int_counter_vec, register_int_gauge,
};

use crate::cluster::events::{self, Severity};
use crate::cluster::{NodeFacts, Uid};

pub static LOOKUPS: LazyLock<IntCounterVec> = LazyLock::new(|| {
    let help = "Questions to the machine provider, by key and answer.";
    register_int_counter_vec!("holdfast_machine_lookups_total", help, &["by", "result"]).expect("unique metric")
});

pub static DELETED: LazyLock<IntCounter> = LazyLock::new(|| {
    register_int_counter!("holdfast_machine_nodes_deleted_total", "Nodes deleted because their machine is gone.")
        .expect("unique metric")
});

pub static GONE: LazyLock<IntGauge> = LazyLock::new(|| {
    register_int_gauge!("holdfast_machine_nodes_gone", "Nodes whose machine seems gone.").expect("unique metric")
});

pub static HALTED: LazyLock<IntGauge> = LazyLock::new(|| {
    let help = "1 while no Node is deleted because the provider's answers are implausible.";
    register_int_gauge!("holdfast_machine_removal_halted", help).expect("unique metric")
});

/// Says a thing about a Node once, however many rounds it stays true. The gauges go when this does.
pub struct Reporter {
    client: Client,
    earlier: HashMap<Uid, &'static str>,
    now: HashMap<Uid, &'static str>,
}

impl Reporter {
    pub fn new(client: Client) -> Self {
        LazyLock::force(&DELETED);
        Self { client, earlier: HashMap::new(), now: HashMap::new() }
    }

    pub fn next_round(&mut self) {
        self.earlier = std::mem::take(&mut self.now);
    }

    pub async fn say(&mut self, node: &NodeFacts, severity: Severity, reason: &'static str, message: &str) {
        self.now.insert(node.uid.clone(), reason);
        if self.earlier.get(&node.uid) != Some(&reason) {
            events::record(&self.client, node.reference(), severity, reason, message).await;
        }
    }
}

impl Drop for Reporter {
    fn drop(&mut self) {
        GONE.set(0);
        HALTED.set(0);
    }
}
