//! Certificates from cert-manager or the user's own CA, as files that may change at any time.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tracing::{info, warn};

use super::{Credentials, Identity};

/// Polling also sees a mounted Secret's swap of symbolic links, which file notifications easily miss.
const POLL: Duration = Duration::from_secs(2);

/// Reads `tls.crt`, `tls.key` and `ca.crt` in `folder`. Files that turn bad later leave the last good ones in force.
pub fn from_files(tasks: &mut JoinSet<()>, folder: PathBuf) -> anyhow::Result<Credentials> {
    let mut in_force = TlsFiles::read(&folder)?;
    let first = in_force.identity().with_context(|| format!("cannot use the files in {}", folder.display()))?;
    let (sender, credentials) = watch::channel(first);
    tasks.spawn(async move {
        let mut complaint = String::new();
        loop {
            tokio::time::sleep(POLL).await;
            let loaded = match TlsFiles::read(&folder) {
                Ok(files) if files == in_force => continue,
                files => files.and_then(|files| Ok((files.identity()?, files))),
            };
            match loaded.map_err(|error| format!("{error:#}")) {
                Ok((identity, files)) => {
                    info!("reloaded the certificate files");
                    sender.send_replace(identity);
                    (in_force, complaint) = (files, String::new());
                }
                Err(error) if error == complaint => {}
                Err(error) => {
                    warn!(error, "cannot use the changed certificate files; keeping the earlier ones");
                    complaint = error;
                }
            }
        }
    });
    Ok(credentials)
}

/// `tls.crt`, `tls.key` and `ca.crt`, in PEM.
#[derive(PartialEq)]
pub struct TlsFiles {
    pub chain: String,
    pub key: String,
    pub ca: String,
}

impl TlsFiles {
    /// Fails unless a server could use them.
    pub fn identity(&self) -> anyhow::Result<std::sync::Arc<Identity>> {
        Identity::from_pem(&self.chain, &self.key, self.ca.clone())
    }

    pub fn read(folder: &Path) -> anyhow::Result<Self> {
        let read = |name| {
            let path = folder.join(name);
            std::fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))
        };
        Ok(Self { chain: read("tls.crt")?, key: read("tls.key")?, ca: read("ca.crt")? })
    }
}
