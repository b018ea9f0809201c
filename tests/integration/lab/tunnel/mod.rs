//! The tunnel: three replicas behind HAProxy, and the shipped gateway pod as kube-apiserver's egress.

mod failover;
mod fixture;
mod gateway;
mod kubectl;
mod port_override;
mod redirect;
mod routing;
mod streams;
