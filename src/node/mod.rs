//! What Holdfast does to Nodes.

pub mod port_record;
