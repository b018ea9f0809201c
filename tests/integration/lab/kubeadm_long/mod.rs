//! Further scenarios on a kubeadm cluster, which take too long for every change.

mod egress;
mod install;
mod load_balancer;
mod nodes;
mod site;
