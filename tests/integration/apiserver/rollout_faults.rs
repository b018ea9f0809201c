//! Rollouts in which one object is rejected or damaged.
