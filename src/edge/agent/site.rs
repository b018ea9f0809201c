//! Stores the members of this node's site, as a server sends them. A write that fails is repeated until it works.

use std::path::PathBuf;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::timeout;
use tracing::warn;

use crate::disk;
use crate::edge::site_file;
use crate::k8s::site::Site;

const SAVE_RETRY_INTERVAL: Duration = Duration::from_secs(2);

pub struct SiteWriter {
    path: PathBuf,
    /// `None` until a server has sent the site.
    latest: watch::Sender<Option<Site>>,
    save_error: Mutex<Option<String>>,
}

impl SiteWriter {
    pub fn new(path: PathBuf) -> Self {
        Self { path, latest: watch::Sender::default(), save_error: Mutex::default() }
    }

    pub fn replace(&self, site: Site) {
        self.latest.send_replace(Some(site));
    }

    /// Why the file is out of date, if it is.
    pub fn save_error(&self) -> Option<String> {
        self.save_error.lock().clone()
    }

    /// Keeps the file up to date. It never returns.
    pub async fn run(&self) {
        let mut latest = self.latest.subscribe();
        loop {
            let site = latest.borrow_and_update().clone();
            if let Some(site) = site {
                self.save(site).await;
            }

            let pause = if self.save_error().is_some() { SAVE_RETRY_INTERVAL } else { Duration::MAX };
            let _ = timeout(pause, latest.changed()).await;
        }
    }

    async fn save(&self, site: Site) {
        let path = self.path.clone();
        let saved = disk::run_blocking(move || site_file::write(&path, &site)).await;

        let error = saved.err().map(|error| format!("the agent cannot write {}: {error}", self.path.display()));
        let previous = std::mem::replace(&mut *self.save_error.lock(), error.clone());
        if let (None, Some(error)) = (previous, error) {
            warn!(error, "cannot save the members of the site; retrying");
        }
    }
}
