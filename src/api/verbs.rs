//! Calls on one pod. A write, however it is spelled, becomes an order for the desk.

use actix_web::web::Payload;
use actix_web::{HttpMessage, HttpResponse};
use serde::Deserialize;
use serde_json::{Value, json};

use super::auth::User;
use super::table::Form;
use super::{Call, State};
use crate::cluster::Refusal;
use crate::upgrade::{Caller, Order, PodUpgrade, PodUpgradeSpec, Verb};
use crate::web::{check_depth, read_body};

const MAX_BODY: usize = 256 << 10;

pub(super) async fn get(state: &State, call: &Call) -> Result<HttpResponse, Refusal> {
    let form = Form::of(call)?;
    let (pod, _) = state.desk.find(&call.namespace, &call.name, None).await.map_err(|refusal| {
        // Only managed pods have a PodUpgrade. The subresource keeps the 409, which says more about a wrong target.
        if refusal.code == 409 && call.subresource.is_empty() { Refusal { code: 404, ..refusal } } else { refusal }
    })?;
    Ok(HttpResponse::Ok().json(form.one(&PodUpgrade::from(&pod))))
}

pub(super) async fn write(state: &State, call: &Call, user: User, payload: Payload) -> Result<HttpResponse, Refusal> {
    let dry_run = match call.parameter("dryRun") {
        None => false,
        Some("All") => true,
        Some(other) => return Err(Refusal::new(400, format!(r#"dryRun {other:?} is unknown; use "All""#))),
    };
    let body = read_body(&call.request, payload, MAX_BODY).await?;
    let current = PodUpgrade::from(&state.desk.find(&call.namespace, &call.name, None).await?.0);
    let spec = wanted(call.verb, call.request.content_type(), &body, &current)?;
    // Somebody else's force, carried along unchanged, is not this caller's.
    let force = call.subresource == "upgrade"
        && spec.requested
        && spec.force
        && (call.verb == "create" || spec != current.spec);
    if force {
        user.authorize(&state.client, call, "force").await?;
    }
    let verb = match call.subresource.as_str() {
        "suspend" => Verb::Suspend,
        "resume" => Verb::Resume,
        _ if spec.requested => Verb::Upgrade,
        _ => Verb::Withdraw,
    };
    let order = Order {
        verb,
        namespace: call.namespace.clone(),
        name: call.name.clone(),
        uid: current.metadata.uid.as_deref().map(Into::into),
        revision: Some(spec.revision),
        deferred: false,
    };
    let pod = state.desk.take(&order, &Caller { name: user.name, node: None, force, dry_run }).await?;
    Ok(HttpResponse::Ok().json(PodUpgrade::from(&pod)))
}

/// The spec that the caller wants `current` to have.
fn wanted(verb: &str, media: &str, body: &[u8], current: &PodUpgrade) -> Result<PodUpgradeSpec, Refusal> {
    let mut object = apply(verb, &media.to_ascii_lowercase(), body, current)?;
    let invalid = |cause: String| Refusal::new(422, format!("the PodUpgrade is invalid: {cause:.300}"));
    // A misspelt field would otherwise pass as a call that asks for nothing, or for more than was meant.
    let fields = [
        ("", &["apiVersion", "kind", "metadata", "spec", "status"][..]),
        ("/spec", &["requested", "revision", "force"]),
    ];
    for (place, known) in fields {
        let keys = object.pointer(place).and_then(Value::as_object).into_iter().flat_map(|fields| fields.keys());
        if let Some(unknown) = keys.into_iter().find(|key| !known.contains(&key.as_str())) {
            return Err(invalid(format!("{place}/{unknown} is unknown; the fields are {}", known.join(", "))));
        }
    }
    if !object.is_object() || !object.get("spec").is_none_or(Value::is_object) {
        return Err(invalid("it and its spec must be JSON objects".into()));
    }
    if verb == "create" && object.pointer("/spec/requested").is_none() {
        object["spec"]["requested"] = true.into();
    }
    let PodUpgrade { api_version, kind, metadata, spec, .. } =
        PodUpgrade::deserialize(&object).map_err(|error| invalid(error.to_string()))?;

    let ours = &current.metadata;
    let stated = [
        (400, "apiVersion", Some(api_version), Some(&current.api_version)),
        (400, "kind", Some(kind), Some(&current.kind)),
        (400, "name", metadata.name, ours.name.as_ref()),
        (400, "namespace", metadata.namespace, ours.namespace.as_ref()),
        (409, "uid", metadata.uid, ours.uid.as_ref()),
        (
            409,
            "resourceVersion",
            metadata.resource_version.filter(|_| verb != "create"),
            ours.resource_version.as_ref(),
        ),
    ];
    for (code, field, theirs, ours) in stated {
        if let Some((theirs, ours)) = theirs.zip(ours).filter(|(theirs, ours)| !theirs.is_empty() && theirs != *ours) {
            return Err(Refusal::new(code, format!("the body's {field} is {theirs:.80}, but the object's is {ours}")));
        }
    }
    if spec.force && !spec.requested && !current.spec.force {
        return Err(invalid("spec.force needs spec.requested".into()));
    }
    Ok(spec)
}

fn apply(verb: &str, media: &str, body: &[u8], current: &PodUpgrade) -> Result<Value, Refusal> {
    if verb == "create" && body.trim_ascii().is_empty() {
        return Ok(json!({}));
    }
    let accepted: &[&str] = match verb {
        "patch" => {
            &["application/merge-patch+json", "application/strategic-merge-patch+json", "application/json-patch+json"]
        }
        // kubectl's --raw names no type.
        _ => &["application/json", ""],
    };
    if !accepted.contains(&media) {
        return Err(Refusal::new(415, format!("Content-Type {media:?} is not supported here; use {}", accepted[0])));
    }
    check_depth(body)?;
    let malformed = |error| Refusal::new(400, format!("the body is not valid: {error}"));
    let (sent, mut object) = (serde_json::from_slice(body).map_err(malformed)?, json!(current));
    match media {
        "application/json-patch+json" => {
            let patch: json_patch::Patch = serde_json::from_value(sent).map_err(malformed)?;
            // Each copy can double the object.
            if patch.len() > 8 {
                return Err(Refusal::new(413, "a JSON patch may have 8 operations at most"));
            }
            json_patch::patch(&mut object, &patch)
                .map_err(|error| Refusal::new(422, format!("the patch does not apply: {error}")))?;
        }
        _ if verb == "patch" => json_patch::merge(&mut object, &sent),
        _ => object = sent,
    }
    Ok(object)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn outcome(verb: &str, media: &str, body: &str) -> Result<bool, u16> {
        let pod =
            serde_json::from_value(json!({"metadata": {"name": "p", "uid": "u", "resourceVersion": "7"}})).unwrap();
        let wanted = wanted(verb, media, body.as_bytes(), &PodUpgrade::from(&pod));
        wanted.map(|spec| spec.requested).map_err(|refusal| refusal.code)
    }

    #[test]
    fn every_spelling_of_a_write_is_read() {
        let (merge, json) = ("application/merge-patch+json", "application/json");
        for (verb, media, body, expected) in [
            ("create", "", "", Ok(true)),
            ("create", "application/x-www-form-urlencoded", "\n", Ok(true)),
            ("create", json, r#"{"spec":{"revision":"latest"}}"#, Ok(true)),
            ("create", json, r#"{"spec":{"requested":false}}"#, Ok(false)),
            ("patch", merge, r#"{"spec":{"requested":true}}"#, Ok(true)),
            (
                "patch",
                "application/json-patch+json",
                r#"[{"op":"replace","path":"/spec/requested","value":true}]"#,
                Ok(true),
            ),
            ("update", json, r#"{"metadata":{"resourceVersion":"7"},"spec":{"requested":true}}"#, Ok(true)),
            ("update", json, r#"{"metadata":{"resourceVersion":"6"},"spec":{"requested":true}}"#, Err(409)),
            ("create", json, r#"{"metadata":{"uid":"other"}}"#, Err(409)),
            ("create", json, r#"{"metadata":{"name":"other"}}"#, Err(400)),
            ("create", json, "{", Err(400)),
            ("create", json, "[]", Err(422)),
            ("create", json, r#"{"spec":3}"#, Err(422)),
            ("create", json, r#"{"force":true}"#, Err(422)),
            ("create", "text/plain", "now", Err(415)),
            ("patch", "application/apply-patch+yaml", "{}", Err(415)),
            ("patch", merge, r#"{"spec":{"requestd":true}}"#, Err(422)),
            ("patch", merge, r#"{"spec":{"requested":"yes"}}"#, Err(422)),
            ("patch", merge, r#"{"spec":{"force":true}}"#, Err(422)),
        ] {
            assert_eq!(outcome(verb, media, body), expected, "{verb} {body}");
        }
    }
}
