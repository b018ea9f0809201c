//! Holdfast lets a stock Kubernetes cluster run nodes that sit behind NAT and go offline.
//!
//! It is one program, and the subcommand decides which component it is. The source tree says where code runs:
//!
//! - [`cli`] parses the command line and prints results.
//! - [`admin`] runs on the operator's machine: `install`, `convert` and `doctor`.
//! - [`control_plane`] runs in the server Deployment: the webhooks, the aggregated API and the controllers.
//! - [`gateway`] runs on cloud nodes, and sends their connections to edge nodes through the tunnel.
//! - [`edge`] runs on edge nodes: the agent, the kubelet proxy and the node setup Job.
//!
//! The other modules are libraries that those components share. `docs/architecture.md` explains how they fit together.

#![cfg_attr(fuzzing, no_main, allow(dead_code))]

mod admin;
mod cli;
#[cfg(test)]
mod compatibility;
mod control_plane;
mod disk;
mod edge;
#[cfg(any(test, fuzzing))]
mod fuzz;
mod gateway;
mod k8s;
mod keys;
#[cfg(test)]
mod layers;
mod net;
mod parse;
mod pki;
#[cfg(test)]
mod security_page;
mod timer;
mod tunnel;
mod upgrade_api;
mod web;

fn main() -> std::process::ExitCode {
    pki::tls::install_provider();
    cli::main()
}
