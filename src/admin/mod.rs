//! Code that runs on the operator's machine, with the operator's kubeconfig.

pub mod convert;
pub mod doctor;
pub mod install;
pub mod revoke;
