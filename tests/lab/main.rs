//! Tests against a real kube-apiserver and real kubelets. `hack/test` starts the cluster and runs them inside it.

mod admission;
mod api;
mod autonomy;
mod certificates;
mod conversion;
mod harness;
mod install;
mod local_api;
mod machines;
mod old;
mod outages;
mod platform;
mod pulls;
mod returning;
mod rollouts;
mod trust;
mod tunnel;
mod upgrades;
