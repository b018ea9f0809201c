//! The controllers that act on Nodes, and on pods because of their Node.
//!
//! | Module | Runs on | Purpose |
//! |---|---|---|
//! | [`autonomy`] | the leader | Keeps the pods of an offline edge node from being evicted |
//! | [`edge_addresses`] | the leader | Publishes the addresses that the gateway DaemonSet may redirect |
//! | [`machines`] | the leader | Deletes Nodes whose machine no longer exists |
//! | [`records`] | the leader | Remembers nodes, and repairs a Node that was deleted and created again |
//! | [`kubelet_port`] | every replica | Overrides the kubelet port of edge Nodes, so that the gateway can find them |

pub mod autonomy;
pub mod edge_addresses;
pub mod kubelet_port;
pub mod machines;
pub mod records;
