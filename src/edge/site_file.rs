//! `site.json` in the agent's state directory, through which the agent tells the kubelet proxy who its neighbours are.

use std::io;
use std::path::Path;

use serde_json::json;

use crate::disk;
use crate::k8s::site::Site;

pub const NAME: &str = "site.json";
const FORMAT: u32 = 1;

/// A missing file stands for a node without a site.
pub fn read(path: &Path) -> io::Result<Site> {
    match std::fs::read(path) {
        Ok(content) => Ok(serde_json::from_slice(&content)?),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Site::default()),
        Err(error) => Err(error),
    }
}

/// Writes nothing if the file already has this content.
pub fn write(path: &Path, site: &Site) -> io::Result<()> {
    if read(path).is_ok_and(|stored| stored == *site) {
        return Ok(());
    }

    let mut content = json!(site);
    content["format"] = FORMAT.into();
    disk::write_atomically(path, content.to_string().as_bytes())
}
