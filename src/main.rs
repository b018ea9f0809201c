//! Holdfast lets a stock Kubernetes cluster run nodes that sit behind NAT and go offline.
//!
//! `docs/architecture.md` explains how these modules fit together.

#![cfg_attr(fuzzing, no_main, allow(dead_code))]

mod accept;
mod admission;
mod agent;
mod api;
mod cache;
mod cli;
mod cluster;
mod disk;
#[cfg(any(test, fuzzing))]
mod fuzz;
mod gateway;
mod install;
mod keys;
#[cfg(test)]
mod layers;
mod node;
mod nodeport;
mod pki;
mod servant;
mod server;
mod tunnel;
mod upgrade;
mod web;

fn main() -> std::process::ExitCode {
    pki::tls::install_provider();
    cli::main()
}
