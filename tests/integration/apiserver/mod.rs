//! Tests against a real kube-apiserver, etcd, controller manager and scheduler, with simulated kubelets.
//!
//! [`crate::harness::simulated`] describes the cluster. A test belongs here unless it needs a real container.

mod admission;
mod api;
mod api_failures;
mod argo_cd;
mod autonomy;
mod bad_releases;
mod certificates;
mod chart;
mod commands;
mod csi_drivers;
mod damaged_state;
mod dialing;
mod injectors;
mod local_api;
mod machines;
mod node_faults;
mod node_ports;
mod outages;
mod pins;
mod pod_api;
mod rollbacks;
mod rollout_faults;
mod rollout_safety;
mod rollouts;
mod server_account;
mod server_pods;
mod sites;
mod stolen_node;
mod trust;
mod upgrades;
mod uplink;
