//! Puts together the [`ProxyStatus`], and remembers across reboots since when the node has been offline.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use super::credentials::KubeletCredentials;
use super::kubelet_view::KubeletView;
use super::metrics::UPLINK;
use super::site::SiteState;
use super::site::local_pods::LocalPod;
use super::upstream::Upstream;
use crate::disk;
use crate::edge::proxy_status::{ApiClient, Outage, ProxyStatus};
use crate::edge::store::Store;
use crate::tunnel::transport::wire::CacheState;

/// In the directory of the objects.
pub const OUTAGE_FILE: &str = "outage.json";
const FORMAT: u32 = 1;
/// A shorter outage is not written down, so that a link which flaps does not wear the disk.
const MIN_RECORDED_OUTAGE: Duration = Duration::from_secs(10);

#[derive(Serialize, Deserialize)]
struct OutageFile {
    format: u32,
    since: Timestamp,
}

pub struct Reporter {
    pub site: Arc<SiteState>,
    pub store: Arc<Store>,
    pub upstream: Arc<Upstream>,
    pub credentials: Arc<KubeletCredentials>,
    pub view: Arc<KubeletView>,
    pub pod_api_error: Option<String>,
    pub offline_since: Mutex<Option<Timestamp>>,
}

impl Reporter {
    pub fn status(&self) -> ProxyStatus {
        let (site, neighbours) = self.site.describe();
        let clients: Vec<_> = self.site.pods().iter().filter(|pod| pod.tier.is_some()).cloned().collect();
        let states = self.site.pods().states();
        let describe_client = |pod: &LocalPod| ApiClient {
            uid: pod.uid.clone(),
            may_restart: pod.may_restart,
            is_kube_proxy: pod.is_kube_proxy,
            has_called: self.view.tokens.has_called(&pod.uid),
        };

        let since = self.offline_since.lock().unwrap_or_else(Timestamp::now);
        let certificate_expires = self.credentials.newest().ok().map(|certificate| certificate.expires);
        let heartbeat_interval_too_long = self.view.heartbeats.lock().is_interval_too_long();
        ProxyStatus {
            node: self.site.node.clone(),
            pods: states.as_deref().cloned(),
            outage: self.upstream.outage().map(|cause| Outage { since, cause }),
            site,
            neighbours,
            cache: CacheState { missing: self.missing(&clients), certificate_expires, heartbeat_interval_too_long },
            traffic: Some(UPLINK.traffic()),
            pod_api_error: self.pod_api_error.clone(),
            api_clients: clients.iter().map(describe_client).collect(),
        }
    }

    /// The first reason why an offline reboot would not bring everything back.
    fn missing(&self, clients: &[LocalPod]) -> Option<String> {
        if let Some(gap) = self.store.gap() {
            return Some(gap.to_string());
        }
        if self.site.pods().states().is_none() {
            return Some("the kubelet does not use the kubelet proxy".into());
        }
        if let Some(error) = &self.pod_api_error {
            return Some(format!("pods cannot read the API through the kubelet proxy: {error}"));
        }

        let is_unserved = |pod: &LocalPod| pod.is_kube_proxy && !self.view.tokens.has_called(&pod.uid);
        clients.iter().any(is_unserved).then(|| "kube-proxy has not called the kubelet proxy yet".into())
    }

    /// Notes when each outage starts. It never returns.
    pub async fn record_outages(&self, path: PathBuf) {
        let stored = std::fs::read(&path).ok().and_then(|content| serde_json::from_slice(&content).ok());
        let mut is_recorded = stored.is_some();
        *self.offline_since.lock() = stored.map(|file: OutageFile| file.since);

        loop {
            tokio::select! {
                _ = self.upstream.until_offline() => {}
                () = self.upstream.until_online(), if is_recorded => {}
            }
            let since = *self.offline_since.lock().get_or_insert_with(Timestamp::now);

            let is_long = timeout(MIN_RECORDED_OUTAGE, self.upstream.until_online()).await.is_err();
            if is_long && !is_recorded {
                let (path, content) =
                    (path.clone(), serde_json::json!(OutageFile { format: FORMAT, since }).to_string());
                is_recorded =
                    disk::run_blocking(move || disk::write_atomically(&path, content.as_bytes())).await.is_ok();
            }

            self.upstream.until_online().await;
            *self.offline_since.lock() = None;
            if std::mem::take(&mut is_recorded) {
                let path = path.clone();
                let _ = disk::run_blocking(move || disk::remove_durably(&path)).await;
            }
        }
    }
}
