//! What a kubelet's request is for, and where its answer is kept. Pure.

use aws_lc_rs::digest::{SHA256, digest};
use http::{Method, Uri};

#[derive(Debug, PartialEq)]
pub struct Resource {
    pub plural: &'static str,
    pub api_version: &'static str,
    pub kind: &'static str,
    /// It is kept only while a pod names it, directly or through a volume.
    pub by_reference: bool,
}

const fn resource(plural: &'static str, api_version: &'static str, kind: &'static str, by_reference: bool) -> Resource {
    Resource { plural, api_version, kind, by_reference }
}

/// What a kubelet reads in order to start pods.
pub static RESOURCES: [Resource; 11] = [
    resource("pods", "v1", "Pod", false),
    resource("nodes", "v1", "Node", false),
    resource("services", "v1", "Service", false),
    resource("runtimeclasses", "node.k8s.io/v1", "RuntimeClass", false),
    resource("csidrivers", "storage.k8s.io/v1", "CSIDriver", false),
    resource("csinodes", "storage.k8s.io/v1", "CSINode", false),
    resource("configmaps", "v1", "ConfigMap", true),
    resource("secrets", "v1", "Secret", true),
    resource("serviceaccounts", "v1", "ServiceAccount", true),
    resource("persistentvolumeclaims", "v1", "PersistentVolumeClaim", true),
    resource("persistentvolumes", "v1", "PersistentVolume", true),
];
pub static TOKENS: Resource = resource("tokens", "authentication.k8s.io/v1", "TokenRequest", true);

/// A set of objects that the kubelet asks for as one; also the name of its folder.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct View(pub String);

pub fn short_hash(parts: &[&[u8]]) -> String {
    hex::encode(&digest(&SHA256, &parts.join(&0)).as_ref()[..12])
}

impl View {
    fn new(resource: &Resource, parts: &[&[u8]]) -> Self {
        Self(format!("{}-{}", resource.plural, short_hash(parts)))
    }

    /// The same for a get and for a list by name.
    pub fn of_one(resource: &Resource, namespace: &str, name: &str) -> Self {
        Self::new(resource, &[namespace.as_bytes(), format!("metadata.name={name}").as_bytes(), b""])
    }

    pub fn resource(&self) -> Option<&'static Resource> {
        RESOURCES.iter().chain([&TOKENS]).find(|resource| self.0.split('-').next() == Some(resource.plural))
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verb {
    Get,
    List,
    Watch,
    Token,
}

#[derive(Debug, PartialEq)]
pub struct Ask {
    pub verb: Verb,
    pub resource: &'static Resource,
    pub view: View,
    pub version: String,
    pub wants_initial_events: bool,
    /// The path and query to send on.
    pub target: String,
}

/// The version of a list from disk. No watch can go on from it, so the kubelet lists again once the cloud is back.
pub const FROM_DISK: &str = "1";

impl Ask {
    /// `None` for a request that is only passed through.
    pub fn of(method: &Method, uri: &Uri, body: &[u8]) -> Option<Self> {
        let segments: Vec<_> = uri.path().trim_start_matches('/').split('/').collect();
        let (api_version, rest) = match &segments[..] {
            ["api", version, rest @ ..] => (version.to_string(), rest),
            ["apis", group, version, rest @ ..] => (format!("{group}/{version}"), rest),
            _ => return None,
        };
        let (namespace, rest) = match rest {
            ["namespaces", namespace, rest @ ..] => (*namespace, rest),
            rest => ("", rest),
        };
        let mut query: Vec<_> =
            form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes()).into_owned().collect();
        let parameter = |name: &str| query.iter().find(|(key, _)| key == name).map_or("", |(_, value)| value);
        let kept = |plural: &str| {
            RESOURCES.iter().find(|resource| resource.plural == plural && resource.api_version == api_version)
        };
        let (verb, resource, view) = match (method.as_str(), rest) {
            ("POST", ["serviceaccounts", _, "token"]) => {
                (Verb::Token, &TOKENS, View::new(&TOKENS, &[uri.path().as_bytes(), body]))
            }
            // One pod is read only before its status is written, which cannot be done offline.
            ("GET", [plural, name]) if *plural != "pods" => {
                (Verb::Get, kept(plural)?, View::of_one(kept(plural)?, namespace, name))
            }
            ("GET", [plural]) if parameter("continue").is_empty() => {
                let verb = if matches!(parameter("watch"), "true" | "1") { Verb::Watch } else { Verb::List };
                let selection = [namespace, parameter("fieldSelector"), parameter("labelSelector")].map(str::as_bytes);
                (verb, kept(plural)?, View::new(kept(plural)?, &selection))
            }
            _ => return None,
        };
        let (version, wants_initial_events) =
            (parameter("resourceVersion").to_owned(), parameter("sendInitialEvents") == "true");
        // A list is kept whole or not at all. After one from disk, the next must be the very latest.
        query.retain(|(key, _)| key != "limit" && !(version == FROM_DISK && key.starts_with("resourceVersion")));
        let target =
            format!("{}?{}", uri.path(), form_urlencoded::Serializer::new(String::new()).extend_pairs(query).finish());
        Some(Self { verb, resource, view, version, wants_initial_events, target })
    }

    /// A kubelet that has had pods from the cloud knows at least as much as the disk, and would kill any that it lacks.
    pub fn may_come_from_disk(&self) -> bool {
        self.resource.plural != "pods" || matches!(&*self.version, "" | "0" | FROM_DISK)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn get(target: &str) -> Option<Ask> {
        Ask::of(&Method::GET, &target.parse().unwrap(), b"")
    }

    #[test]
    fn get_list_and_watch_of_one_object_share_a_view() {
        let list = "/api/v1/namespaces/shop/secrets?fieldSelector=metadata.name%3Dkey";
        let asks = ["/api/v1/namespaces/shop/secrets/key", &format!("{list}&limit=500"), &format!("{list}&watch=true")]
            .map(|target| get(target).unwrap());
        assert_eq!(asks.each_ref().map(|ask| ask.verb), [Verb::Get, Verb::List, Verb::Watch]);
        assert!(asks.iter().all(|ask| ask.view == asks[0].view) && asks[1].target == list);
        assert_ne!(get("/api/v1/namespaces/other/secrets/key").unwrap().view, asks[0].view);
    }

    #[test]
    fn everything_else_passes_through() {
        let lease = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/n";
        for target in [
            lease,
            "/version",
            "/api/v1/namespaces/a/pods/b",
            "/api/v1/nodes/n/status",
            "/apis/holdfast.dev/v1/pods",
            "/api/v1/pods?continue=x",
        ] {
            assert_eq!(get(target), None, "{target}");
        }
    }

    #[test]
    fn running_kubelet_gets_no_pods_from_disk() {
        let ask = |version| get(&format!("/api/v1/pods?resourceVersion={version}")).unwrap();
        assert_eq!(["0", FROM_DISK, "812"].map(|version| ask(version).may_come_from_disk()), [true, true, false]);
        assert_eq!(ask(FROM_DISK).target, "/api/v1/pods?");
    }
}
