//! A cluster on which `holdfast install` has run, with one cloud node and several edge nodes.

mod autonomy;
mod bad_releases;
mod certificates;
mod install;
mod offline_requests;
mod pulls;
mod recovery;
mod rollouts;
mod upgrades;
