//! The tunnel: three replicas behind HAProxy, and the shipped gateway pod as kube-apiserver's egress.

mod failover;
mod gateway;
mod kubectl;
mod port_record;
mod rig;
mod routing;
mod streams;
mod wire;
