//! The settings with which the kubelet proxy is installed on a node, and the flags of `convert` that choose them.
//!
//! A flag that is not given keeps the value from the node's previous conversion. On a node without a kubelet proxy, the
//! defaults are those of a node that kubeadm has set up.

use std::path::PathBuf;
use std::time::Duration;

use clap::builder::BoolishValueParser;
use serde::{Deserialize, Serialize};

use crate::edge::offline_api::Accounts;
use crate::parse;

/// The version of the manifest and the files that node setup writes. Raising it makes the next `convert` install the
/// kubelet proxy again, even if no setting has changed.
///
/// Layout 1 keeps the HTTP proxy's password out of the manifest, and can restore the kubeconfig on a full disk. With
/// layout 2 the proxy follows changes to the kubeconfig, and its files are where `kubeadm reset` deletes them. With
/// layout 3 it also serves pods and talks to its neighbours.
const LAYOUT: u32 = 3;

/// The kubelet proxy's settings on one node. They are stored on the node and in its conversion record, so the fields
/// must stay.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct CacheSetup {
    pub image: String,
    /// The kubelet's kubeconfig.
    pub kubeconfig: PathBuf,
    /// The kubelet's `staticPodPath`.
    pub static_pods: PathBuf,
    /// The kubelet's `--cert-dir`.
    pub certificates: PathBuf,
    /// The shell command that restarts the kubelet.
    pub restart: String,
    /// How long the kubelet proxy may take to start.
    pub timeout_seconds: u64,
    /// The most disk space for cached objects, in MiB.
    pub max_size: u16,
    /// Further service accounts whose pods read the API through the kubelet proxy.
    #[serde(default, skip_serializing_if = "Accounts::is_empty")]
    pub offline_api: Accounts,
    /// The [`LAYOUT`] with which it was installed. Installations from before the first have none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub layout: Option<u32>,
}

impl CacheSetup {
    /// False for the settings of an earlier release, to whose image the guard may roll back.
    pub(super) fn reads_kubeconfig(&self) -> bool {
        self.layout >= Some(2)
    }

    pub fn serves_pods(&self) -> bool {
        self.layout >= Some(3)
    }

    fn kubeadm_defaults(image: &str) -> Self {
        Self {
            image: image.into(),
            kubeconfig: "/etc/kubernetes/kubelet.conf".into(),
            static_pods: "/etc/kubernetes/manifests".into(),
            certificates: "/var/lib/kubelet/pki".into(),
            restart: "systemctl restart kubelet".into(),
            timeout_seconds: 180,
            max_size: 128,
            offline_api: Accounts::default(),
            layout: Some(LAYOUT),
        }
    }
}

/// The flags of `convert` that concern the kubelet proxy.
#[derive(Clone, Default, clap::Args)]
#[command(next_help_heading = "Offline reboot (later runs on the same nodes keep these settings)")]
pub struct CacheOptions {
    /// Let the edge nodes start their pods and Services after a reboot while offline; this stores their Secrets on their disks
    #[arg(long, value_name = "BOOL", value_parser = BoolishValueParser::new())]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    offline_reboot: Option<bool>,
    /// Further service accounts whose pods read the API through the kubelet proxy; '' for none
    #[arg(long, value_name = "NAMESPACE/SERVICEACCOUNT,...", value_parser = Accounts::parse)]
    offline_api: Option<Accounts>,
    /// The kubelet proxy's image, for this run only [default: the installed image]
    #[arg(long, value_name = "REF")]
    cache_image: Option<String>,
    /// The kubelet's kubeconfig [default: /etc/kubernetes/kubelet.conf]
    #[arg(long, value_name = "FILE", value_parser = absolute_path)]
    kubelet_kubeconfig: Option<PathBuf>,
    /// The kubelet's staticPodPath [default: /etc/kubernetes/manifests]
    #[arg(long, value_name = "DIR", value_parser = absolute_path)]
    static_pod_dir: Option<PathBuf>,
    /// The kubelet's --cert-dir [default: /var/lib/kubelet/pki]
    #[arg(long, value_name = "DIR", value_parser = absolute_path)]
    kubelet_cert_dir: Option<PathBuf>,
    /// The shell command that restarts the kubelet on the node [default: systemctl restart kubelet]
    #[arg(long, value_name = "COMMAND")]
    kubelet_restart_command: Option<String>,
    /// How long to wait for the kubelet proxy to start, and then, up to a minute, for its first heartbeat [default: 3m]
    #[arg(long, value_name = "DURATION", value_parser = parse::Strict(parse::parse_duration))]
    cache_timeout: Option<Duration>,
    /// The most disk space that the kubelet proxy's cache may use [default: 128]
    #[arg(long, value_name = "MIB", value_parser = clap::value_parser!(u16).range(1..))]
    cache_size: Option<u16>,
}

impl CacheOptions {
    pub fn wants_cache(&self, previous: Option<&CacheSetup>) -> bool {
        self.offline_reboot.unwrap_or(previous.is_some())
    }

    /// Whether `--offline-api` was given for a node that will have no kubelet proxy to use it.
    pub fn has_unused_accounts(&self, previous: Option<&CacheSetup>) -> bool {
        self.offline_api.as_ref().is_some_and(|accounts| !accounts.is_empty()) && !self.wants_cache(previous)
    }

    /// Applies the flags to a node's `previous` settings. Returns `None` if the node should have no kubelet proxy.
    pub fn setup(&self, previous: Option<&CacheSetup>, installed_image: &str) -> Option<CacheSetup> {
        if !self.wants_cache(previous) {
            return None;
        }

        let flags = self.clone();
        let base = previous.cloned().unwrap_or_else(|| CacheSetup::kubeadm_defaults(installed_image));
        Some(CacheSetup {
            // The previous image is not kept, so that converting again after an upgrade of Holdfast upgrades the
            // kubelet proxy.
            image: flags.cache_image.unwrap_or_else(|| installed_image.into()),
            kubeconfig: flags.kubelet_kubeconfig.unwrap_or(base.kubeconfig),
            static_pods: flags.static_pod_dir.unwrap_or(base.static_pods),
            certificates: flags.kubelet_cert_dir.unwrap_or(base.certificates),
            restart: flags.kubelet_restart_command.unwrap_or(base.restart),
            timeout_seconds: flags.cache_timeout.map_or(base.timeout_seconds, |timeout| timeout.as_secs()),
            max_size: flags.cache_size.unwrap_or(base.max_size),
            offline_api: flags.offline_api.unwrap_or(base.offline_api),
            layout: Some(LAYOUT),
        })
    }
}

pub(super) fn absolute_path(text: &str) -> Result<PathBuf, &'static str> {
    let path = PathBuf::from(text);
    if path.is_absolute() { Ok(path) } else { Err("a path on the node must start with /") }
}
