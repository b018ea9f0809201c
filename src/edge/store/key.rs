//! The resources that are cached, and the key under which each collection of objects is stored.
//!
//! A key is a resource's plural name and a hash of what the kubelet asked for, such as a namespace and selectors. It is
//! also the name of a directory, so a change to how keys are computed makes every node lose its cached objects.

use aws_lc_rs::digest::{SHA256, digest};

pub const PODS: &str = "pods";
pub const NODES: &str = "nodes";
pub const SERVICES: &str = "services";
pub const PERSISTENT_VOLUME_CLAIMS: &str = "persistentvolumeclaims";
pub const PERSISTENT_VOLUMES: &str = "persistentvolumes";

const SHORT_HASH_BYTES: usize = 12;

/// A Kubernetes resource whose objects are cached.
#[derive(Debug, PartialEq)]
pub struct Resource {
    pub plural: &'static str,
    pub api_version: &'static str,
    pub kind: &'static str,
    pub retention: Retention,
}

/// How long the objects of a resource stay in the store.
#[derive(Debug, PartialEq)]
pub enum Retention {
    /// Until kube-apiserver reports that they are gone.
    UntilDeleted,
    /// Only while a pod refers to them, directly or through a volume.
    WhileReferenced,
}

impl Resource {
    const fn new(plural: &'static str, api_version: &'static str, kind: &'static str, retention: Retention) -> Self {
        Self { plural, api_version, kind, retention }
    }
}

pub const CSI_NODES: Resource = Resource::new("csinodes", "storage.k8s.io/v1", "CSINode", Retention::UntilDeleted);

/// What a kubelet reads in order to start pods.
pub static RESOURCES: [Resource; 11] = [
    Resource::new(PODS, "v1", "Pod", Retention::UntilDeleted),
    Resource::new(NODES, "v1", "Node", Retention::UntilDeleted),
    Resource::new(SERVICES, "v1", "Service", Retention::UntilDeleted),
    Resource::new("runtimeclasses", "node.k8s.io/v1", "RuntimeClass", Retention::UntilDeleted),
    Resource::new("csidrivers", "storage.k8s.io/v1", "CSIDriver", Retention::UntilDeleted),
    CSI_NODES,
    Resource::new("configmaps", "v1", "ConfigMap", Retention::WhileReferenced),
    Resource::new("secrets", "v1", "Secret", Retention::WhileReferenced),
    Resource::new("serviceaccounts", "v1", "ServiceAccount", Retention::WhileReferenced),
    Resource::new(PERSISTENT_VOLUME_CLAIMS, "v1", "PersistentVolumeClaim", Retention::WhileReferenced),
    Resource::new(PERSISTENT_VOLUMES, "v1", "PersistentVolume", Retention::WhileReferenced),
];

/// Service account tokens. They are not in [`RESOURCES`], because a kubelet creates them and never gets or lists them.
pub static TOKENS: Resource =
    Resource::new("tokens", "authentication.k8s.io/v1", "TokenRequest", Retention::WhileReferenced);

/// What pods have read through the kubelet proxy, of whichever kind. The first is for kube-proxy and its like, and the
/// second for pods that have only the label. The pods' API removes these itself.
pub static SYSTEM_READS: Resource = Resource::new("systemreads", "", "", Retention::UntilDeleted);
pub static POD_READS: Resource = Resource::new("podreads", "", "", Retention::UntilDeleted);

/// Identifies the objects that one request selects. It is also the name of their directory.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CacheKey(pub String);

impl CacheKey {
    /// The key of a list or a watch. `namespace` is empty for a request across the cluster.
    pub fn for_list(resource: &Resource, namespace: &str, field_selector: &str, label_selector: &str) -> Self {
        Self::new(resource, &[namespace.as_bytes(), field_selector.as_bytes(), label_selector.as_bytes()])
    }

    /// The key of a get. A list or a watch that selects the same object by name has the same key.
    pub fn for_object(resource: &Resource, namespace: &str, name: &str) -> Self {
        Self::for_list(resource, namespace, &format!("metadata.name={name}"), "")
    }

    /// The key of a TokenRequest. The path names the service account, and the body the audiences and the pod.
    pub fn for_token(path: &str, body: &[u8]) -> Self {
        Self::new(&TOKENS, &[path.as_bytes(), body])
    }

    fn new(resource: &Resource, parts: &[&[u8]]) -> Self {
        Self(format!("{}-{}", resource.plural, short_hash(parts)))
    }

    /// The plural name of the key's resource.
    pub fn plural(&self) -> &str {
        self.0.split('-').next().unwrap_or_default()
    }

    /// `None` for the name of a directory that this version of Holdfast does not know.
    pub fn resource(&self) -> Option<&'static Resource> {
        RESOURCES.iter().chain([&TOKENS, &SYSTEM_READS, &POD_READS]).find(|resource| resource.plural == self.plural())
    }
}

/// The start of the SHA-256 of `parts`, joined by zero bytes, in hexadecimal.
pub fn short_hash(parts: &[&[u8]]) -> String {
    let hash = digest(&SHA256, &parts.join(&0));
    hex::encode(&hash.as_ref()[..SHORT_HASH_BYTES])
}
