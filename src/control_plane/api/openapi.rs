//! The OpenAPI documents, in versions 2 and 3.
//!
//! kube-apiserver merges them into the cluster's own, from which `kubectl explain` and client generators work. The
//! schemas are generated from the Rust types, whose doc comments become the descriptions. The two versions describe the
//! same operations, and differ only in where a field goes.

use actix_web::web::Data;
use actix_web::{HttpRequest, HttpResponse};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ListMeta;
use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use schemars::{JsonSchema, Schema};
use serde_json::{Map, Value, json};
use tracing::info_span;

use super::request::{Subresource, Verb};
use super::{ALL_PODS_PATH, HISTORY_PATH, NAMESPACED_PODS_PATH, SESSIONS_PATH, State};
use crate::k8s::StatusError;
use crate::keys::GROUP;
use crate::tunnel::registry::Session;
use crate::upgrade_api::history::RolloutHistory;
use crate::upgrade_api::{NODE_SELECTOR, PodUpgrade};

const V2_PATH: &str = "/openapi/v2";
const V3_INDEX_PATH: &str = "/openapi/v3";
const V3_PATH: &str = "/openapi/v3/apis/holdfast.dev/v1";
pub(super) const PATHS: [&str; 3] = [V2_PATH, V3_INDEX_PATH, V3_PATH];

const POD_UPGRADE: &str = "PodUpgrade";
const SESSION: &str = "Session";
const HISTORY: &str = "RolloutHistory";

#[derive(Clone, Copy, PartialEq)]
enum Version {
    V2,
    V3,
}

pub(super) async fn serve(state: Data<State>, request: HttpRequest) -> Result<HttpResponse, StatusError> {
    info_span!("api_request", path = request.path()).in_scope(|| {
        state.authenticate(&request)?;
        let body = match request.path() {
            V2_PATH => document(Version::V2),
            V3_PATH => document(Version::V3),
            _ => json!({"paths": {"apis/holdfast.dev/v1": {"serverRelativeURL": V3_PATH}}}),
        };
        Ok(HttpResponse::Ok().json(body))
    })
}

fn document(version: Version) -> Value {
    let info = json!({"title": "Holdfast", "version": env!("CARGO_PKG_VERSION")});
    let paths = paths(version);
    let schemas = schemas(version);
    match version {
        Version::V2 => json!({"swagger": "2.0", "info": info, "paths": paths, "definitions": schemas}),
        Version::V3 => json!({"openapi": "3.0.0", "info": info, "paths": paths, "components": {"schemas": schemas}}),
    }
}

/// The schemas of the kinds and of their lists, by name.
fn schemas(version: Version) -> Map<String, Value> {
    let mut schemas = Map::new();
    for (kind, mut object_schema) in [(POD_UPGRADE, schema_of::<PodUpgrade>()), (SESSION, schema_of::<Session>())] {
        object_schema["x-kubernetes-group-version-kind"] = json!([group_version_kind(kind)]);

        let list_kind = format!("{kind}List");
        let list_schema = json!({
            "type": "object",
            "description": format!("{list_kind} is a list of {kind}s."),
            "x-kubernetes-group-version-kind": [group_version_kind(&list_kind)],
            "properties": {
                "apiVersion": {"type": "string"},
                "kind": {"type": "string"},
                "metadata": schema_of::<ListMeta>(),
                "items": {"type": "array", "items": schema_reference(version, kind)},
            },
        });

        schemas.insert(schema_name(kind), object_schema);
        schemas.insert(schema_name(&list_kind), list_schema);
    }

    let mut history_schema = schema_of::<RolloutHistory>();
    history_schema["x-kubernetes-group-version-kind"] = json!([group_version_kind(HISTORY)]);
    schemas.insert(schema_name(HISTORY), history_schema);
    schemas
}

fn schema_of<T: JsonSchema>() -> Value {
    let settings = SchemaSettings::openapi3().with(|settings| settings.inline_subschemas = true);
    let generator = settings.with_transform(RecursiveTransform(simplify)).into_generator();
    generator.into_root_schema_for::<T>().to_value()
}

/// Reduces a schema to the subset that both OpenAPI versions, and Kubernetes' parsers for them, understand.
fn simplify(schema: &mut Schema) {
    for keyword in ["$schema", "title", "default", "nullable"] {
        schema.remove(keyword);
    }

    // The line breaks within a doc comment's paragraphs only wrap the source code.
    if let Some(Value::String(description)) = schema.get_mut("description") {
        let paragraphs: Vec<_> = description.split("\n\n").map(|paragraph| paragraph.replace('\n', " ")).collect();
        *description = paragraphs.join("\n\n");
    }
}

fn schema_name(kind: &str) -> String {
    format!("dev.holdfast.v1.{kind}")
}

fn schema_reference(version: Version, kind: &str) -> Value {
    let section = match version {
        Version::V2 => "definitions",
        Version::V3 => "components/schemas",
    };
    json!({"$ref": format!("#/{section}/{}", schema_name(kind))})
}

fn group_version_kind(kind: &str) -> Value {
    json!({"group": GROUP, "version": "v1", "kind": kind})
}

/// A path of the API, with the verbs that it supports.
struct Endpoint {
    path: String,
    kind: &'static str,
    /// The end of each `operationId`, which starts with the verb and the group.
    id_suffix: String,
    verbs: &'static [Verb],
}

fn endpoints() -> Vec<Endpoint> {
    let endpoint = |path: &str, kind, id_suffix: &str, verbs: &'static [Verb]| Endpoint {
        path: path.into(),
        kind,
        id_suffix: id_suffix.into(),
        verbs,
    };
    let pod_path = format!("{NAMESPACED_PODS_PATH}/{{name}}");
    let session_path = format!("{SESSIONS_PATH}/{{name}}");

    let mut endpoints = vec![
        endpoint(ALL_PODS_PATH, POD_UPGRADE, "PodUpgradeForAllNamespaces", &[Verb::List]),
        endpoint(NAMESPACED_PODS_PATH, POD_UPGRADE, "NamespacedPodUpgrade", &[Verb::List]),
        endpoint(&pod_path, POD_UPGRADE, "NamespacedPodUpgrade", &[Verb::Get]),
        endpoint(HISTORY_PATH, HISTORY, "NamespacedRolloutHistory", &[Verb::Get]),
        endpoint(SESSIONS_PATH, SESSION, "Session", &[Verb::List]),
        endpoint(&session_path, SESSION, "Session", &[Verb::Get]),
    ];
    for subresource in Subresource::ALL {
        let name = subresource.as_str();
        let capitalized = name[..1].to_uppercase() + &name[1..];
        let id_suffix = format!("NamespacedPodUpgrade{capitalized}");
        endpoints.push(endpoint(&format!("{pod_path}/{name}"), POD_UPGRADE, &id_suffix, subresource.verbs()));
    }
    endpoints
}

fn paths(version: Version) -> Map<String, Value> {
    let mut paths = Map::new();
    for endpoint in endpoints() {
        let mut item = json!({});
        for &verb in endpoint.verbs {
            item[http_method(verb)] = operation(version, &endpoint, verb);
        }

        let is_in_path = |name: &&str| endpoint.path.contains(&format!("{{{name}}}"));
        let path_parameters = ["namespace", "name"].into_iter().filter(is_in_path);
        item["parameters"] = path_parameters.map(|name| parameter(version, "path", name)).collect();

        paths.insert(endpoint.path, item);
    }
    paths
}

fn operation(version: Version, endpoint: &Endpoint, verb: Verb) -> Value {
    let is_list = verb == Verb::List;
    let action = if is_list { "list" } else { http_method(verb) };
    let mut operation = json!({
        "operationId": format!("{}HoldfastV1{}", verb.as_str(), endpoint.id_suffix),
        "x-kubernetes-action": action,
        "x-kubernetes-group-version-kind": group_version_kind(endpoint.kind),
        "responses": {"200": {"description": "OK"}},
    });

    let query = query_parameters(endpoint, verb);
    let mut parameters: Vec<_> = query.iter().map(|name| parameter(version, "query", name)).collect();

    // An operation that takes a body takes the same kind that it returns.
    let returned_kind = if is_list { format!("{}List", endpoint.kind) } else { endpoint.kind.to_owned() };
    let schema = schema_reference(version, &returned_kind);
    match version {
        Version::V2 => {
            if let Some(content_type) = request_content_type(verb) {
                operation["consumes"] = json!([content_type]);
                parameters.push(json!({"name": "body", "in": "body", "schema": schema}));
            }
            operation["responses"]["200"]["schema"] = schema;
        }
        Version::V3 => {
            if let Some(content_type) = request_content_type(verb) {
                operation["requestBody"] = json!({"content": {content_type: {"schema": schema}}});
            }
            operation["responses"]["200"]["content"] = json!({"application/json": {"schema": schema}});
        }
    }

    operation["parameters"] = parameters.into();
    operation
}

fn http_method(verb: Verb) -> &'static str {
    match verb {
        Verb::Create => "post",
        Verb::Update => "put",
        Verb::Patch => "patch",
        _ => "get",
    }
}

fn request_content_type(verb: Verb) -> Option<&'static str> {
    match verb {
        Verb::Create | Verb::Update => Some("application/json"),
        Verb::Patch => Some("application/merge-patch+json"),
        _ => None,
    }
}

fn query_parameters(endpoint: &Endpoint, verb: Verb) -> &'static [&'static str] {
    match verb {
        Verb::List if endpoint.kind == SESSION => &["labelSelector"],
        Verb::List => {
            &["labelSelector", "fieldSelector", NODE_SELECTOR, "limit", "continue", "resourceVersion", "watch"]
        }
        Verb::Create | Verb::Update | Verb::Patch => &["dryRun"],
        _ => &[],
    }
}

/// A string parameter. `location` is `path` or `query`.
fn parameter(version: Version, location: &str, name: &str) -> Value {
    let mut parameter = json!({"name": name, "in": location, "required": location == "path"});
    match version {
        Version::V2 => parameter["type"] = "string".into(),
        Version::V3 => parameter["schema"] = json!({"type": "string"}),
    }
    parameter
}
