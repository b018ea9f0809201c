//! Parses an HTTP request into the terms of Kubernetes' API: a verb, a resource, a namespace and a name.
//!
//! This file also says which verbs each resource supports. Routing, discovery and OpenAPI all read that from here.

use actix_web::HttpRequest;
use serde::{Serialize, Serializer};

use super::{HISTORY_PATH, SESSIONS_PATH};

/// A verb as RBAC knows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verb {
    Get,
    List,
    Watch,
    Create,
    Update,
    Patch,
    /// Any verb that no resource supports, such as delete.
    Other,
}

impl Verb {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Get => "get",
            Self::List => "list",
            Self::Watch => "watch",
            Self::Create => "create",
            Self::Update => "update",
            Self::Patch => "patch",
            Self::Other => "other",
        }
    }
}

impl Serialize for Verb {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.as_str())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Resource {
    Pods,
    Histories,
    Sessions,
}

impl Resource {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Pods => "pods",
            Self::Histories => "rollouthistories",
            Self::Sessions => "sessions",
        }
    }

    /// None supports delete, so the garbage collector and the namespace controller leave them alone.
    pub fn verbs(self) -> &'static [Verb] {
        match self {
            Self::Pods => &[Verb::Get, Verb::List, Verb::Watch],
            Self::Histories => &[Verb::Get],
            Self::Sessions => &[Verb::Get, Verb::List],
        }
    }
}

/// A subresource of `pods`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Subresource {
    Upgrade,
    Rollback,
    Suspend,
    Resume,
}

impl Subresource {
    pub const ALL: [Self; 4] = [Self::Upgrade, Self::Rollback, Self::Suspend, Self::Resume];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Upgrade => "upgrade",
            Self::Rollback => "rollback",
            Self::Suspend => "suspend",
            Self::Resume => "resume",
        }
    }

    pub fn verbs(self) -> &'static [Verb] {
        match self {
            Self::Upgrade => &[Verb::Create, Verb::Get, Verb::Patch, Verb::Update],
            Self::Rollback | Self::Suspend | Self::Resume => &[Verb::Create],
        }
    }
}

/// A request for a resource or a subresource.
pub(super) struct ApiRequest {
    pub http: HttpRequest,
    pub verb: Verb,
    pub resource: Resource,
    pub subresource: Option<Subresource>,
    /// Empty for a request across all namespaces, and for `sessions`.
    pub namespace: String,
    /// Empty for a request for a collection.
    pub name: String,
    query: Vec<(String, String)>,
}

impl ApiRequest {
    pub fn new(http: HttpRequest) -> Self {
        let path_segment = |name| http.match_info().get(name).unwrap_or_default();
        let namespace = path_segment("namespace").to_owned();
        let name = path_segment("name").to_owned();
        let subresource = Subresource::ALL.into_iter().find(|known| known.as_str() == path_segment("subresource"));
        let resource = if http.path().starts_with(SESSIONS_PATH) {
            Resource::Sessions
        } else if http.match_pattern().as_deref() == Some(HISTORY_PATH) {
            Resource::Histories
        } else {
            Resource::Pods
        };

        let query: Vec<_> = form_urlencoded::parse(http.query_string().as_bytes()).into_owned().collect();
        let verb = match http.method().as_str() {
            "GET" if !name.is_empty() => Verb::Get,
            "GET" if asks_to_watch(&query) => Verb::Watch,
            "GET" => Verb::List,
            "POST" => Verb::Create,
            "PUT" => Verb::Update,
            "PATCH" => Verb::Patch,
            _ => Verb::Other,
        };
        Self { http, verb, resource, subresource, namespace, name, query }
    }

    /// The first value of a query parameter.
    pub fn parameter(&self, name: &str) -> Option<&str> {
        first_value(&self.query, name)
    }

    /// The subresource as RBAC and the metrics spell it, which is empty if there is none.
    pub fn subresource_name(&self) -> &'static str {
        self.subresource.map_or("", Subresource::as_str)
    }
}

fn first_value<'a>(query: &'a [(String, String)], name: &str) -> Option<&'a str> {
    query.iter().find(|(key, _)| key == name).map(|(_, value)| value.as_str())
}

/// As in kube-apiserver, every value of `watch` but `0` and `false` means true.
fn asks_to_watch(query: &[(String, String)]) -> bool {
    first_value(query, "watch").is_some_and(|value| value != "0" && !value.eq_ignore_ascii_case("false"))
}

#[cfg(test)]
mod tests {
    use actix_web::test::TestRequest;

    use super::*;

    #[test]
    fn verb_follows_the_method_the_name_and_the_watch_parameter() {
        for (method, name, query, expected) in [
            ("GET", "", "", Verb::List),
            ("GET", "", "?watch=0", Verb::List),
            ("GET", "", "?watch=False", Verb::List),
            ("GET", "", "?watch", Verb::Watch),
            ("GET", "", "?watch=true", Verb::Watch),
            ("GET", "till", "?watch=true", Verb::Get),
            ("POST", "till", "", Verb::Create),
            ("PUT", "till", "", Verb::Update),
            ("PATCH", "till", "", Verb::Patch),
            ("DELETE", "till", "", Verb::Other),
        ] {
            let http = TestRequest::with_uri(&format!("/{query}")).method(method.parse().unwrap()).param("name", name);
            assert_eq!(ApiRequest::new(http.to_http_request()).verb, expected, "{method} {name}{query}");
        }
    }
}
