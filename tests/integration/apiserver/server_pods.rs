//! What the servers' service account may do to pods.
