//! A cluster as users have it: made by kubeadm, on hosts with systemd, with sites behind NAT routers.

mod gateway;
mod offline_reboot;
pub mod site;
