//! Reads the members of the site from the agent's file, and keeps a task running that follows each neighbour.
//!
//! The proxy keeps a copy of that file, so that one damaged file does not cut the node off from its whole site.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;
use tracing::{info, warn};

use super::peer::Peer;
use super::reports::Reports;
use crate::disk;
use crate::edge::site_file;
use crate::k8s::NodeName;
use crate::k8s::site::{Neighbour, Site};

const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// Each node connects to each other. Those beyond this number are treated like neighbours that do not answer.
const MAX_FOLLOWED_NEIGHBOURS: usize = 100;

pub struct Membership {
    path: PathBuf,
    copy_path: PathBuf,
    /// What the copy is known to hold.
    copied: Option<Site>,
    reports: Arc<Reports>,
    followed: BTreeMap<NodeName, (Neighbour, AbortOnDropHandle<()>)>,
    has_logged_damage: bool,
}

impl Membership {
    /// Reads the file once, and starts to follow the neighbours in it.
    pub async fn start(path: PathBuf, copy_path: PathBuf, reports: Arc<Reports>) -> Self {
        let mut membership =
            Self { path, copy_path, copied: None, reports, followed: BTreeMap::new(), has_logged_damage: false };
        membership.reload().await;
        membership
    }

    /// Follows changes to the file. It never returns.
    pub async fn run(mut self) {
        loop {
            sleep(POLL_INTERVAL).await;
            self.reload().await;
        }
    }

    async fn reload(&mut self) {
        let site = match read(&self.path).await {
            Ok(site) => {
                self.has_logged_damage = false;
                site
            }
            Err(error) => {
                if !std::mem::replace(&mut self.has_logged_damage, true) {
                    warn!(path = %self.path.display(), %error, "cannot read who the neighbours are; using the last copy");
                }
                let Ok(copy) = read(&self.copy_path).await else { return };
                copy
            }
        };
        self.apply(site.clone());

        // A write that fails is repeated with the next poll.
        if self.copied.as_ref() != Some(&site) {
            let copy_path = self.copy_path.clone();
            self.copied = disk::run_blocking(move || site_file::write(&copy_path, &site).map(|()| site)).await.ok();
        }
    }

    fn apply(&mut self, site: Site) {
        let state = &self.reports.site;
        if *state.members.borrow() == site {
            return;
        }
        info!(site = site.name, neighbours = site.neighbours.len(), "the site has changed");

        let wanted = &site.neighbours[..site.neighbours.len().min(MAX_FOLLOWED_NEIGHBOURS)];
        self.followed.retain(|_, (neighbour, _)| wanted.contains(neighbour));
        let mut peers = state.peers.lock();
        peers.retain(|name, _| self.followed.contains_key(name));

        for neighbour in wanted {
            self.followed.entry(neighbour.name.clone()).or_insert_with(|| {
                peers.insert(neighbour.name.clone(), Peer::default());
                let task = tokio::spawn(self.reports.clone().follow(neighbour.clone()));
                (neighbour.clone(), AbortOnDropHandle::new(task))
            });
        }
        drop(peers);
        state.members.send_replace(site);
    }
}

async fn read(path: &Path) -> std::io::Result<Site> {
    let path = path.to_owned();
    disk::run_blocking(move || site_file::read(&path)).await
}
