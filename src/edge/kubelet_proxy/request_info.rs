//! Parses a kubelet's request into a verb, a resource and the key under which its response is cached.
//!
//! Requests that the proxy does not cache, which include all writes, have no [`RequestInfo`]. This module does
//! no I/O.

use http::{Method, Uri};

use crate::edge::store::key::{CacheKey, PODS, RESOURCES, Resource, TOKENS};

/// The resource version of a list that was served from disk.
///
/// No watch can continue from it, so the kubelet lists again once kube-apiserver is reachable.
pub const DISK_RESOURCE_VERSION: &str = "1";

/// The kinds of request whose responses are cached.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verb {
    Get,
    List,
    Watch,
    /// A TokenRequest for a service account.
    CreateToken,
}

/// What a request's `resourceVersion` parameter means to the proxy.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RequestedVersion {
    /// It is missing or `0`: the kubelet does not continue from an earlier response.
    Unspecified,
    /// It is [`DISK_RESOURCE_VERSION`]: the kubelet's last list came from the proxy's disk.
    FromDisk,
    /// The kubelet continues from a response of kube-apiserver.
    FromApiServer,
}

/// A request whose response is cached.
#[derive(Clone, Debug, PartialEq)]
pub struct RequestInfo {
    pub verb: Verb,
    pub resource: &'static Resource,
    pub key: CacheKey,
    /// The name of the one object that it selects, or an empty string.
    pub name: String,
    pub version: RequestedVersion,
    /// It is a list with `resourceVersion=0`, which a kubelet sends only when it starts.
    pub is_first_list: bool,
    /// It has `sendInitialEvents=true`, which asks for a watch in place of a list.
    pub wants_initial_events: bool,
    /// The path and query to send to kube-apiserver.
    pub upstream_target: String,
}

impl RequestInfo {
    /// Returns `None` for a request that is only forwarded.
    pub fn parse(method: &Method, uri: &Uri, body: &[u8]) -> Option<Self> {
        let path = ApiPath::parse(uri.path())?;
        let query = Query::parse(uri);

        let (verb, resource, key) = match (method.as_str(), &path.rest[..]) {
            ("POST", ["serviceaccounts", _, "token"]) => {
                (Verb::CreateToken, &TOKENS, CacheKey::for_token(uri.path(), body))
            }
            // A kubelet gets a single pod only before it writes that pod's status. See `status_writes.rs`.
            ("GET", [plural, name]) if *plural != PODS => {
                let resource = path.cached_resource(plural)?;
                (Verb::Get, resource, CacheKey::for_object(resource, path.namespace, name))
            }
            ("GET", [plural]) if query.get("continue").is_empty() => {
                let resource = path.cached_resource(plural)?;
                let verb = if query.is_set("watch") { Verb::Watch } else { Verb::List };
                let fields = query.get("fieldSelector");
                let labels = query.get("labelSelector");
                (verb, resource, CacheKey::for_list(resource, path.namespace, fields, labels))
            }
            _ => return None,
        };

        let version = match query.get("resourceVersion") {
            "" | "0" => RequestedVersion::Unspecified,
            DISK_RESOURCE_VERSION => RequestedVersion::FromDisk,
            _ => RequestedVersion::FromApiServer,
        };
        let name = match path.rest[..] {
            [_, name] => name,
            _ => query.get("fieldSelector").strip_prefix("metadata.name=").unwrap_or_default(),
        };
        let is_first_list = verb == Verb::List && query.get("resourceVersion") == "0";
        let wants_initial_events = query.get("sendInitialEvents") == "true";
        let upstream_target = format!("{}?{}", uri.path(), query.for_upstream(version));
        Some(Self {
            verb,
            resource,
            key,
            name: name.into(),
            version,
            is_first_list,
            wants_initial_events,
            upstream_target,
        })
    }

    /// Whether the store may answer this request when kube-apiserver does not.
    pub fn may_be_served_from_disk(&self) -> bool {
        // A kubelet that has had pods from kube-apiserver knows at least as much as the disk does, and it would kill
        // any pod that the disk lacks.
        let is_pod_relist = self.resource.plural == PODS && self.version == RequestedVersion::FromApiServer;
        self.verb != Verb::Watch && !is_pod_relist
    }
}

/// The path of a request to the Kubernetes API.
pub struct ApiPath<'a> {
    pub api_version: String,
    /// Empty for a request across the cluster.
    pub namespace: &'a str,
    /// The resource, and then perhaps a name and a subresource.
    pub rest: Vec<&'a str>,
}

impl<'a> ApiPath<'a> {
    pub fn parse(path: &'a str) -> Option<Self> {
        let segments: Vec<_> = path.trim_matches('/').split('/').collect();
        let (api_version, rest) = match &segments[..] {
            ["api", version, rest @ ..] => (version.to_string(), rest),
            ["apis", group, version, rest @ ..] => (format!("{group}/{version}"), rest),
            _ => return None,
        };
        match rest {
            ["namespaces", namespace, rest @ ..] => Some(Self { api_version, namespace, rest: rest.into() }),
            rest => Some(Self { api_version, namespace: "", rest: rest.into() }),
        }
    }

    fn cached_resource(&self, plural: &str) -> Option<&'static Resource> {
        RESOURCES.iter().find(|resource| resource.plural == plural && resource.api_version == self.api_version)
    }
}

/// A request's decoded parameters, in their order.
pub struct Query(Vec<(String, String)>);

impl Query {
    pub fn parse(uri: &Uri) -> Self {
        Self::decode(uri.query().unwrap_or_default())
    }

    pub fn decode(encoded: &str) -> Self {
        Self(form_urlencoded::parse(encoded.as_bytes()).into_owned().collect())
    }

    /// The first value of a parameter, or an empty string.
    pub fn get(&self, wanted: &str) -> &str {
        self.0.iter().find(|(name, _)| name == wanted).map_or("", |(_, value)| value)
    }

    /// Reads a boolean as kube-apiserver does, for which any value but `0` and `false` is true.
    pub fn is_set(&self, wanted: &str) -> bool {
        let value = self.0.iter().find(|(name, _)| name == wanted).map(|(_, value)| value);
        value.is_some_and(|value| value != "0" && !value.eq_ignore_ascii_case("false"))
    }

    pub fn encode_without(&self, names: &[&str]) -> String {
        let kept = self.0.iter().filter(|(name, _)| !names.contains(&name.as_str()));
        form_urlencoded::Serializer::new(String::new()).extend_pairs(kept).finish()
    }

    /// Replaces a parameter, or adds it.
    pub fn set(&mut self, name: &str, value: String) {
        self.0.retain(|(other, _)| other != name);
        self.0.push((name.into(), value));
    }

    /// Encodes the parameters that are sent on to kube-apiserver.
    ///
    /// A list is cached completely or not at all, so it must not be paginated. After a list from disk, the next one must
    /// be the very latest.
    fn for_upstream(&self, version: RequestedVersion) -> String {
        match version {
            RequestedVersion::FromDisk => self.encode_without(&["limit", "resourceVersion", "resourceVersionMatch"]),
            _ => self.encode_without(&["limit"]),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_get(target: &str) -> Option<RequestInfo> {
        RequestInfo::parse(&Method::GET, &target.parse().unwrap(), b"")
    }

    #[test]
    fn get_list_and_watch_of_one_object_share_a_key() {
        let by_name = "/api/v1/namespaces/shop/secrets?fieldSelector=metadata.name%3Dkey";
        let get = parse_get("/api/v1/namespaces/shop/secrets/key").unwrap();
        let list = parse_get(&format!("{by_name}&limit=500")).unwrap();
        let watch = parse_get(&format!("{by_name}&watch=true")).unwrap();

        assert_eq!([get.verb, list.verb, watch.verb], [Verb::Get, Verb::List, Verb::Watch]);
        assert_eq!(list.key, get.key);
        assert_eq!(watch.key, get.key);
        assert_eq!(list.upstream_target, by_name);
        assert_ne!(parse_get("/api/v1/namespaces/other/secrets/key").unwrap().key, get.key);
    }

    #[test]
    fn other_requests_are_not_cached() {
        for target in [
            "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/n",
            "/version",
            "/api/v1/namespaces/a/pods/b",
            "/api/v1/nodes/n/status",
            "/apis/holdfast.dev/v1/pods",
            "/api/v1/pods?continue=x",
        ] {
            assert_eq!(parse_get(target), None, "{target}");
        }
    }

    #[test]
    fn running_kubelet_gets_no_pods_from_disk() {
        let list_pods = |version| parse_get(&format!("/api/v1/pods?resourceVersion={version}")).unwrap();

        assert!(list_pods("0").may_be_served_from_disk());
        assert!(list_pods(DISK_RESOURCE_VERSION).may_be_served_from_disk());
        assert!(!list_pods("812").may_be_served_from_disk());
        assert_eq!(list_pods(DISK_RESOURCE_VERSION).upstream_target, "/api/v1/pods?");
    }
}
