//! Translates a list or a watch of `pods.holdfast.dev` into a request for core Pods to kube-apiserver.
//!
//! The client's selectors are passed on, and kube-apiserver evaluates them. The label selector is extended to leave out
//! pods without a revision label, which cannot belong to a DaemonSet.

use super::request::ApiRequest;
use crate::k8s::StatusError;
use crate::{keys, parse};

/// Builds the request for the pods that `request` selects.
///
/// Besides the selectors, it has those of the client's query parameters that `forwarded` names, and all of `added`.
pub(super) fn pods_request(
    request: &ApiRequest,
    forwarded: &[&str],
    added: &[(&str, &str)],
) -> Result<http::Request<Vec<u8>>, StatusError> {
    let path = match request.namespace.as_str() {
        "" => "/api/v1/pods".to_owned(),
        namespace if parse::is_object_name(namespace) => format!("/api/v1/namespaces/{namespace}/pods"),
        namespace => return Err(StatusError::new(400, format!("{namespace:?} is not a valid namespace name"))),
    };
    let label_selector = match request.parameter("labelSelector") {
        Some(selector) if !selector.trim().is_empty() => format!("{selector},{}", keys::pod::REVISION),
        _ => keys::pod::REVISION.to_owned(),
    };

    let mut query = form_urlencoded::Serializer::new(String::new());
    query.append_pair("labelSelector", &label_selector);
    for name in ["fieldSelector"].iter().chain(forwarded) {
        if let Some(value) = request.parameter(name) {
            query.append_pair(name, value);
        }
    }
    query.extend_pairs(added);

    let uri = format!("{path}?{}", query.finish());
    http::Request::get(uri).body(Vec::new()).map_err(|error| StatusError::new(400, error.to_string()))
}
