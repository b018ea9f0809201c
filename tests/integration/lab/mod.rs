//! Tests with real kubelets and containerd. Each module is a suite, for which `hack/test` starts a cluster of its own.

mod conversion;
mod kubeadm;
mod kubeadm_long;
mod main;
mod old;
mod packaging;
mod platform;
mod tunnel;
mod upgrade;
