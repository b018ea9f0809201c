//! OpenAPI 2 and 3, generated from the types.

use actix_web::web::Data;
use actix_web::{HttpRequest, HttpResponse};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ListMeta;
use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use schemars::{JsonSchema, Schema};
use serde_json::{Map, Value, json};

use super::State;
use super::auth::User;
use super::discovery::SUBRESOURCES;
use crate::cluster::Refusal;
use crate::keys::GROUP;
use crate::tunnel::Session;
use crate::upgrade::PodUpgrade;

const V3: &str = "/openapi/v3/apis/holdfast.dev/v1";
pub(super) const PATHS: [&str; 3] = ["/openapi/v2", "/openapi/v3", V3];

#[derive(Clone, Copy, PartialEq)]
enum Dialect {
    Two,
    Three,
}

pub(super) async fn serve(state: Data<State>, request: HttpRequest) -> Result<HttpResponse, Refusal> {
    User::of(&request, &state.trust.borrow().clone())?;
    let info = json!({"title": "Holdfast", "version": env!("CARGO_PKG_VERSION")});
    Ok(HttpResponse::Ok().json(match request.path() {
        "/openapi/v2" => json!({"swagger": "2.0", "info": info, "paths": paths(Dialect::Two), "definitions": schemas(Dialect::Two)}),
        V3 => json!({"openapi": "3.0.0", "info": info, "paths": paths(Dialect::Three), "components": {"schemas": schemas(Dialect::Three)}}),
        _ => json!({"paths": {"apis/holdfast.dev/v1": {"serverRelativeURL": V3}}}),
    }))
}

/// A schema in the subset that both dialects, and Kubernetes' readers of them, understand.
fn schema<T: JsonSchema>() -> Value {
    let simplify = RecursiveTransform(|schema: &mut Schema| {
        for keyword in ["$schema", "title", "default", "nullable"] {
            schema.remove(keyword);
        }
        // A doc comment's line breaks are no part of its text.
        if let Some(Value::String(text)) = schema.get_mut("description") {
            *text = text.split("\n\n").map(|paragraph| paragraph.replace('\n', " ")).collect::<Vec<_>>().join("\n\n");
        }
    });
    let settings = SchemaSettings::openapi3().with(|settings| settings.inline_subschemas = true);
    settings.with_transform(simplify).into_generator().into_root_schema_for::<T>().to_value()
}

fn reference(dialect: Dialect, kind: &str) -> Value {
    let place = if dialect == Dialect::Two { "definitions" } else { "components/schemas" };
    json!({"$ref": format!("#/{place}/dev.holdfast.v1.{kind}")})
}

fn kind(kind: &str) -> Value {
    json!({"group": GROUP, "version": "v1", "kind": kind})
}

fn schemas(dialect: Dialect) -> Map<String, Value> {
    let mut schemas = Map::new();
    for (name, mut one) in [("PodUpgrade", schema::<PodUpgrade>()), ("Session", schema::<Session>())] {
        one["x-kubernetes-group-version-kind"] = json!([kind(name)]);
        let list = json!({
            "type": "object",
            "description": format!("{name}List is a list of {name}s."),
            "x-kubernetes-group-version-kind": [kind(&format!("{name}List"))],
            "properties": {
                "apiVersion": {"type": "string"},
                "kind": {"type": "string"},
                "metadata": schema::<ListMeta>(),
                "items": {"type": "array", "items": reference(dialect, name)},
            },
        });
        schemas.extend([(format!("dev.holdfast.v1.{name}"), one), (format!("dev.holdfast.v1.{name}List"), list)]);
    }
    schemas
}

fn paths(dialect: Dialect) -> Map<String, Value> {
    let namespaced = "/apis/holdfast.dev/v1/namespaces/{namespace}/pods";
    let mut paths = vec![
        ("/apis/holdfast.dev/v1/pods".to_owned(), "PodUpgradeForAllNamespaces".to_owned(), &["list"][..]),
        (namespaced.into(), "NamespacedPodUpgrade".into(), &["list"]),
        (format!("{namespaced}/{{name}}"), "NamespacedPodUpgrade".into(), &["get"]),
        (super::SESSIONS.into(), "Session".into(), &["list"]),
        (format!("{}/{{name}}", super::SESSIONS), "Session".into(), &["get"]),
    ];
    paths.extend(SUBRESOURCES.map(|(name, verbs)| {
        let title = name[..1].to_uppercase() + &name[1..];
        (format!("{namespaced}/{{name}}/{name}"), format!("NamespacedPodUpgrade{title}"), verbs)
    }));
    let item = |(path, subject, verbs): (String, String, &[&str])| {
        let mut item: Map<_, _> = verbs.iter().map(|verb| operation(dialect, verb, &subject)).collect();
        let in_path = ["namespace", "name"].into_iter().filter(|name| path.contains(&format!("{{{name}}}")));
        item.insert("parameters".into(), in_path.map(|name| parameter(dialect, "path", name)).collect());
        (path, item.into())
    };
    paths.into_iter().map(item).collect()
}

fn parameter(dialect: Dialect, place: &str, name: &str) -> Value {
    let mut parameter = json!({"name": name, "in": place, "required": place == "path"});
    match dialect {
        Dialect::Two => parameter["type"] = "string".into(),
        Dialect::Three => parameter["schema"] = json!({"type": "string"}),
    }
    parameter
}

fn operation(dialect: Dialect, verb: &str, subject: &str) -> (String, Value) {
    let (method, query, takes): (_, &[&str], _) = match verb {
        "list" => ("get", &["labelSelector", "fieldSelector", "limit", "continue", "resourceVersion", "watch"], None),
        "get" => ("get", &[], None),
        "patch" => ("patch", &["dryRun"], Some("application/merge-patch+json")),
        "update" => ("put", &["dryRun"], Some("application/json")),
        _ => ("post", &["dryRun"], Some("application/json")),
    };
    let (name, query) = if subject == "Session" { (subject, &[][..]) } else { ("PodUpgrade", query) };
    let returns = reference(dialect, &format!("{name}{}", if verb == "list" { "List" } else { "" }));
    let mut parameters: Vec<_> = query.iter().map(|name| parameter(dialect, "query", name)).collect();
    let mut operation = json!({
        "operationId": format!("{verb}HoldfastV1{subject}"),
        "x-kubernetes-action": if verb == "list" { verb } else { method },
        "x-kubernetes-group-version-kind": kind(name),
        "responses": {"200": {"description": "OK"}},
    });
    match dialect {
        Dialect::Two => {
            if let Some(media) = takes {
                operation["consumes"] = json!([media]);
                parameters.push(json!({"name": "body", "in": "body", "schema": returns}));
            }
            operation["responses"]["200"]["schema"] = returns;
        }
        Dialect::Three => {
            if let Some(media) = takes {
                operation["requestBody"] = json!({"content": {media: {"schema": returns}}});
            }
            operation["responses"]["200"]["content"] = json!({"application/json": {"schema": returns}});
        }
    }
    operation["parameters"] = parameters.into();
    (method.into(), operation)
}
