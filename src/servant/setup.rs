//! How the cache is set up on a node, and the files in which a node remembers that.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::{disk, keys};

/// Apart from the agent's folder, so that the agent cannot read the Secrets in it.
pub const FOLDER: &str = "/var/lib/holdfast-cache";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct CacheSetup {
    pub image: String,
    pub kubeconfig: PathBuf,
    pub static_pods: PathBuf,
    pub certificates: PathBuf,
    pub restart: String,
    pub timeout_seconds: u64,
    pub max_size: u16,
}

#[derive(Clone, Default, clap::Args)]
#[command(next_help_heading = "Offline reboot (a choice holds for later runs on the same nodes)")]
pub struct CacheChoices {
    /// Let the edge nodes start their pods after a reboot with no cloud; this puts their Secrets on their disks
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true", value_parser = clap::builder::BoolishValueParser::new())]
    offline_reboot: Option<bool>,
    /// The cache's image, in this run [default: the installed one]
    #[arg(long, value_name = "REF")]
    cache_image: Option<String>,
    /// [default: /etc/kubernetes/kubelet.conf]
    #[arg(long, value_name = "FILE", value_parser = absolute)]
    kubelet_kubeconfig: Option<PathBuf>,
    /// The kubelet's staticPodPath [default: /etc/kubernetes/manifests]
    #[arg(long, value_name = "FOLDER", value_parser = absolute)]
    static_pod_dir: Option<PathBuf>,
    /// The kubelet's --cert-dir [default: /var/lib/kubelet/pki]
    #[arg(long, value_name = "FOLDER", value_parser = absolute)]
    kubelet_cert_dir: Option<PathBuf>,
    /// A shell command on the node [default: systemctl restart kubelet]
    #[arg(long, value_name = "COMMAND")]
    kubelet_restart_command: Option<String>,
    /// How long the cache may take to start; its first heartbeat gets as long, but a minute at most [default: 3m]
    #[arg(long, value_name = "DURATION", value_parser = keys::duration)]
    cache_timeout: Option<Duration>,
    /// The most that the cache keeps on disk [default: 128]
    #[arg(long, value_name = "MIB", value_parser = clap::value_parser!(u16).range(1..))]
    cache_size: Option<u16>,
}

fn absolute(text: &str) -> Result<PathBuf, String> {
    Some(PathBuf::from(text))
        .filter(|path| path.is_absolute())
        .ok_or_else(|| "a path on the node must start with /".into())
}

impl CacheChoices {
    /// `None` for no cache.
    pub fn setup(&self, earlier: Option<&CacheSetup>, installed_image: &str) -> Option<CacheSetup> {
        let kubeadm = CacheSetup {
            image: String::new(),
            kubeconfig: "/etc/kubernetes/kubelet.conf".into(),
            static_pods: "/etc/kubernetes/manifests".into(),
            certificates: "/var/lib/kubelet/pki".into(),
            restart: "systemctl restart kubelet".into(),
            timeout_seconds: 180,
            max_size: 128,
        };
        let (chosen, base) = (self.clone(), earlier.cloned().unwrap_or(kubeadm));
        self.offline_reboot.unwrap_or(earlier.is_some()).then(|| CacheSetup {
            image: chosen.cache_image.unwrap_or(installed_image.into()),
            kubeconfig: chosen.kubelet_kubeconfig.unwrap_or(base.kubeconfig),
            static_pods: chosen.static_pod_dir.unwrap_or(base.static_pods),
            certificates: chosen.kubelet_cert_dir.unwrap_or(base.certificates),
            restart: chosen.kubelet_restart_command.unwrap_or(base.restart),
            timeout_seconds: chosen.cache_timeout.map_or(base.timeout_seconds, |timeout| timeout.as_secs()),
            max_size: chosen.cache_size.unwrap_or(base.max_size),
        })
    }
}

pub fn file(name: &str) -> PathBuf {
    Path::new(FOLDER).join(name)
}

pub fn write(path: &Path, content: &str) -> anyhow::Result<()> {
    disk::write_atomically(path, content.as_bytes()).with_context(|| format!("cannot write {}", path.display()))
}

pub fn remove(path: &Path) -> anyhow::Result<()> {
    disk::absent_is_fine(disk::remove_durably(path)).with_context(|| format!("cannot remove {}", path.display()))
}

pub fn save(name: &str, value: &impl Serialize) -> anyhow::Result<()> {
    let mut object = json!(value);
    object["format"] = 1.into();
    write(&file(name), &object.to_string())
}

pub fn load<T: DeserializeOwned>(name: &str) -> Option<T> {
    serde_json::from_slice(&std::fs::read(file(name)).ok()?).ok()
}
