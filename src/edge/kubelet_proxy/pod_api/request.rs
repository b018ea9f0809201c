//! Parses a pod's read into what is stored for it. This module does no I/O.
//!
//! The proxy asks kube-apiserver for JSON, which it can store and rewrite without knowing the fields. A client
//! that prefers protobuf or CBOR decodes a response by its content type.

use std::time::Duration;

use http::header::ACCEPT;
use http::request::Parts;
use http::{HeaderMap, Method};

use super::journal::Version;
use crate::edge::kubelet_proxy::request_info::{ApiPath, Query};
use crate::keys::service::{TOPOLOGY, TOPOLOGY_SITE};

/// The parameters that say how a list is read. All others say which objects it has.
const READING_PARAMETERS: [&str; 9] = [
    "allowWatchBookmarks",
    "continue",
    "limit",
    "resourceVersion",
    "resourceVersionMatch",
    "sendInitialEvents",
    "timeout",
    "timeoutSeconds",
    "watch",
];
/// As in kube-apiserver.
const MAX_WATCH_DURATION: Duration = Duration::from_mins(30);
/// Starts the proxy's own continue tokens. kube-apiserver's are in base64, which has no colon.
const CONTINUE_PREFIX: &str = "holdfast:";

#[derive(Debug, PartialEq)]
pub enum Read {
    /// A response that is stored and replayed as a whole: discovery, one object, or a table.
    Document(Target),
    List(Target, Page),
    Watch(Target, WatchOptions),
}

/// What is read. A list and its watch have the same.
#[derive(Clone, Debug, PartialEq)]
pub struct Target {
    pub path: String,
    /// The encoded parameters, such as selectors.
    pub query: String,
    /// The value of `Accept` for kube-apiserver.
    pub accept: String,
    /// Set for the whole objects of a resource that the proxy looks into.
    pub resource: Option<KnownResource>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum KnownResource {
    Services,
    EndpointSlices,
}

#[derive(Debug, Default, PartialEq)]
pub struct Page {
    /// It has `resourceVersion=0`, which lets kube-apiserver answer from its own cache.
    pub may_be_stale: bool,
    pub limit: Option<usize>,
    /// The version of the first page, and the last name of the previous one.
    pub after: Option<(Version, String)>,
}

#[derive(Debug, PartialEq)]
pub struct WatchOptions {
    pub start: Start,
    pub allows_bookmarks: bool,
    pub duration: Duration,
}

#[derive(Debug, PartialEq)]
pub enum Start {
    /// With an event for each object. In a watch list, a bookmark follows those.
    Everything {
        is_watch_list: bool,
        may_be_stale: bool,
    },
    Now,
    /// After this resource version.
    After(String),
}

impl Read {
    /// Returns `None` for a request that is only forwarded.
    pub fn parse(head: &Parts) -> Option<Self> {
        let impersonates = head.headers.keys().any(|name| name.as_str().starts_with("impersonate-"));
        if head.method != Method::GET || impersonates {
            return None;
        }

        let query = Query::parse(&head.uri);
        let accept = json_only(&head.headers);
        let document = || {
            let query = query.encode_without(&["timeout"]);
            Self::Document(Target { path: head.uri.path().into(), query, accept: accept.clone(), resource: None })
        };

        let Some(path) = ApiPath::parse(head.uri.path()) else {
            return is_discovery_or_health(head.uri.path()).then(document);
        };
        let is_table = accept.contains("as=Table");
        let is_watch = query.is_set("watch");
        match path.rest[..] {
            // An old copy of a Lease would mislead, and each renewal would be a write to the disk.
            ["watch" | "leases", ..] => None,
            [plural] if !is_table => {
                let target = Target::of_collection(head.uri.path(), &path.api_version, plural, &query, &accept);
                match is_watch {
                    true => Some(Self::Watch(target, WatchOptions::parse(&query))),
                    false => Some(Self::List(target, Page::parse(&query)?)),
                }
            }
            [] | [_] | [_, _] | [_, _, "status"] if !is_watch => Some(document()),
            _ => None,
        }
    }
}

fn is_discovery_or_health(path: &str) -> bool {
    let segments: Vec<_> = path.trim_matches('/').split('/').collect();
    matches!(segments[..], ["version" | "api" | "apis" | "healthz" | "livez" | "readyz"] | ["apis", _])
}

/// The request's `Accept`, with JSON in place of each other encoding. Parameters such as `as=Table` stay.
fn json_only(headers: &HeaderMap) -> String {
    let accept = headers.get(ACCEPT).and_then(|value| value.to_str().ok()).unwrap_or_default();

    let mut choices: Vec<String> = Vec::new();
    for choice in accept.split(',') {
        let parameters = choice.split(';').skip(1).map(str::trim).filter(|parameter| !parameter.starts_with("q="));
        let choice = std::iter::once("application/json").chain(parameters).collect::<Vec<_>>().join(";");
        if !choices.contains(&choice) {
            choices.push(choice);
        }
    }
    choices.join(",")
}

/// The value of `Accept` for a list of only the objects' metadata.
pub const ACCEPT_METADATA: &str = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1";
const METADATA_LIST: &str = "as=PartialObjectMetadataList";
const METADATA: &str = "as=PartialObjectMetadata";

impl Target {
    fn of_collection(path: &str, api_version: &str, plural: &str, query: &Query, accept: &str) -> Self {
        let is_metadata_only = accept.contains(METADATA);
        let resource = match (api_version, plural) {
            _ if is_metadata_only => None,
            ("v1", "services") => Some(KnownResource::Services),
            ("discovery.k8s.io/v1", "endpointslices") => Some(KnownResource::EndpointSlices),
            _ => None,
        };
        let accept = if is_metadata_only { ACCEPT_METADATA } else { "application/json" }.into();
        Self { path: path.into(), query: query.encode_without(&READING_PARAMETERS), accept, resource }
    }

    /// A watch has single objects where its list has a list of them.
    pub fn accept_for_watch(&self) -> String {
        self.accept.replace(METADATA_LIST, METADATA)
    }

    /// The same target with one more term in a selector.
    pub fn narrowed(&self, parameter: &str, term: &str) -> Self {
        let mut query = Query::decode(&self.query);
        let selector = format!("{},{term}", query.get(parameter));
        query.set(parameter, selector.trim_start_matches(',').into());
        Self { query: query.encode_without(&[]), ..self.clone() }
    }

    /// The same target without the site-local slices.
    pub fn without_site_local(&self) -> Self {
        self.narrowed("labelSelector", &format!("{TOPOLOGY}!={TOPOLOGY_SITE}"))
    }

    /// The path and the query for kube-apiserver.
    pub fn with_parameters(&self, parameters: &[(&str, &str)]) -> String {
        let query = form_urlencoded::Serializer::for_suffix(self.query.clone(), 0).extend_pairs(parameters).finish();
        format!("{}?{query}", self.path)
    }
}

impl Page {
    /// Returns `None` if only kube-apiserver can give this page.
    fn parse(query: &Query) -> Option<Self> {
        if query.get("resourceVersionMatch") == "Exact" {
            return None;
        }

        let after = match query.get("continue") {
            "" => None,
            token => {
                let (version, name) = token.strip_prefix(CONTINUE_PREFIX)?.split_once(':')?;
                Some((version.parse().ok()?, name.to_owned()))
            }
        };
        let may_be_stale = query.get("resourceVersion") == "0";
        // kube-apiserver does not split such a list either, and older clients rely on that.
        let limit = query.get("limit").parse().ok().filter(|limit| *limit > 0 && !may_be_stale);
        Some(Self { may_be_stale, limit, after })
    }

    pub fn continue_token(version: Version, last_name: &str) -> String {
        format!("{CONTINUE_PREFIX}{version}:{last_name}")
    }
}

impl WatchOptions {
    fn parse(query: &Query) -> Self {
        let version = query.get("resourceVersion");
        let may_be_stale = version == "0";
        let start = match (query.get("sendInitialEvents"), version) {
            ("true", _) => Start::Everything { is_watch_list: true, may_be_stale },
            ("false", "" | "0") => Start::Now,
            (_, "" | "0") => Start::Everything { is_watch_list: false, may_be_stale },
            _ => Start::After(version.into()),
        };

        let seconds = query.get("timeoutSeconds").parse().ok().filter(|seconds| *seconds > 0);
        let duration = seconds.map_or(MAX_WATCH_DURATION, Duration::from_secs).min(MAX_WATCH_DURATION);
        Self { start, allows_bookmarks: query.is_set("allowWatchBookmarks"), duration }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PROTOBUF: &str = "application/vnd.kubernetes.protobuf, */*";

    fn parse(target: &str, accept: &str) -> Option<Read> {
        Read::parse(&http::Request::get(target).header(ACCEPT, accept).body(()).unwrap().into_parts().0)
    }

    #[test]
    fn list_and_watch_of_an_informer_have_one_target() {
        let slices = "/apis/discovery.k8s.io/v1/endpointslices?labelSelector=%21headless";
        let Some(Read::List(listed, page)) = parse(&format!("{slices}&limit=500&resourceVersion=0"), PROTOBUF) else {
            panic!("not a list")
        };
        let watch =
            format!("{slices}&allowWatchBookmarks=true&resourceVersion=7&timeout=5m&timeoutSeconds=300&watch=true");
        let Some(Read::Watch(watched, options)) = parse(&watch, "application/json") else { panic!("not a watch") };

        assert_eq!(listed, watched);
        assert_eq!((listed.resource, page.limit), (Some(KnownResource::EndpointSlices), None));
        assert_eq!(listed.with_parameters(&[("watch", "a&b")]), format!("{slices}&watch=a%26b"));
        let narrowed = listed.without_site_local().narrowed("fieldSelector", "a=b").query;
        assert_eq!(narrowed, "labelSelector=%21headless%2Choldfast.dev%2Ftopology%21%3Dsite&fieldSelector=a%3Db");
        assert_eq!((options.start, options.duration), (Start::After("7".into()), Duration::from_mins(5)));
    }

    #[test]
    fn discovery_and_single_objects_are_documents_in_json() {
        let aggregated = "application/vnd.kubernetes.protobuf;g=apidiscovery.k8s.io;v=v2, application/json";
        for path in ["/version", "/apis", "/apis/apps", "/api/v1", "/api/v1/nodes/n", "/api/v1/namespaces/shop"] {
            let Some(Read::Document(target)) = parse(&format!("{path}?timeout=32s"), aggregated) else {
                panic!("{path}")
            };
            assert_eq!(target.query, "");
            assert_eq!(target.accept, "application/json;g=apidiscovery.k8s.io;v=v2,application/json");
        }
    }

    #[test]
    fn what_cannot_be_replayed_is_only_forwarded() {
        for target in [
            "/api/v1/namespaces/shop/pods/till/log",
            "/api/v1/watch/pods",
            "/api/v1/nodes/n?watch=1",
            "/api/v1/pods?continue=eyJ2Ijoi",
            "/api/v1/pods?resourceVersion=7&resourceVersionMatch=Exact",
            "/apis/coordination.k8s.io/v1/namespaces/shop/leases/leader",
            "/openapi/v2",
        ] {
            assert_eq!(parse(target, PROTOBUF), None, "{target}");
        }

        let as_another = http::Request::get("/api/v1/pods").header("Impersonate-User", "admin").body(()).unwrap();
        assert_eq!(Read::parse(&as_another.into_parts().0), None);
    }
}
