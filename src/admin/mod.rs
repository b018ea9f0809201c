//! Code that runs on the operator's machine, with the operator's kubeconfig.

pub mod convert;
pub mod doctor;
mod edge_services;
pub mod egress;
pub mod install;
mod kubelet_proxies;
pub mod revoke;
