//! Rollouts that must wait, because going on would do harm.
