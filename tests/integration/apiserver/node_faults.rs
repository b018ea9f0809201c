//! Edge nodes with a wrong clock or a full disk.
