//! Tracks which IP addresses are in use by pods, or by Services, so that no edge node can claim them.

use std::collections::HashMap;
use std::net::IpAddr;

use k8s_openapi::api::core::v1::{Pod, Service};

use crate::k8s::{Uid, Update, pod_network_ips};

/// The IP addresses of one pod or Service.
pub struct ObjectAddresses {
    pub(super) uid: Uid,
    pub(super) ips: Vec<IpAddr>,
}

impl ObjectAddresses {
    pub fn of_pod(pod: Pod) -> Self {
        Self { uid: Uid::of(&pod.metadata), ips: pod_network_ips(&pod).collect() }
    }

    pub fn of_service(service: Service) -> Self {
        let cluster_ips = service.spec.and_then(|spec| spec.cluster_ips).unwrap_or_default();
        let ips = cluster_ips.iter().filter_map(|ip| ip.parse().ok()).collect();
        Self { uid: Uid::of(&service.metadata), ips }
    }
}

/// The addresses of all objects of one kind.
#[derive(Default)]
pub struct AddressIndex {
    by_object: HashMap<Uid, Vec<IpAddr>>,
    /// How many objects have each address.
    reference_counts: HashMap<IpAddr, usize>,
    /// Whether the initial list has arrived.
    pub(super) has_synced: bool,
}

impl AddressIndex {
    /// Applies an event from the watch.
    pub fn update(&mut self, update: Update<ObjectAddresses>) {
        match update {
            Update::Listed(objects) => {
                *self = Self { has_synced: true, ..Self::default() };
                for object in objects {
                    self.insert(object);
                }
            }
            Update::Applied(object) => self.insert(object),
            Update::Deleted(object) => self.remove(&object.uid),
        }
    }

    /// Whether an object has this address. Before the initial list has arrived, any address might be in use.
    pub(super) fn may_contain(&self, ip: IpAddr) -> bool {
        !self.has_synced || self.reference_counts.contains_key(&ip)
    }

    fn insert(&mut self, object: ObjectAddresses) {
        self.remove(&object.uid);
        if object.ips.is_empty() {
            return;
        }

        for ip in &object.ips {
            *self.reference_counts.entry(*ip).or_default() += 1;
        }
        self.by_object.insert(object.uid, object.ips);
    }

    fn remove(&mut self, uid: &Uid) {
        for ip in self.by_object.remove(uid).unwrap_or_default() {
            let Some(count) = self.reference_counts.get_mut(&ip) else { continue };
            *count -= 1;
            if *count == 0 {
                self.reference_counts.remove(&ip);
            }
        }
    }
}
