//! What Holdfast does to Nodes.

pub mod autonomy;
pub mod machines;
pub mod port_record;
