//! The Unix socket in the agent's state directory, on which the agent passes the
//! [summaries of slices](crate::k8s::site_slices) on to the kubelet proxy.
//!
//! Each message has all summaries, or is `null` while the agent is not connected to a server. Unlike a file, a socket
//! cannot go on showing old summaries after the agent has stopped.

use crate::k8s::site_slices::SliceSummaries;

pub const NAME: &str = "slices.sock";
pub const MAX_MESSAGE_SIZE: u32 = 32 << 20;

pub type Message = Option<SliceSummaries>;
