//! Computes the `PodUpgrade` spec that the body of a create, an update or a patch asks for.
//!
//! The body is first turned into a whole object, by applying it to the current one if it is a patch. That object is
//! then validated in the same way for every verb. Only its spec is used, but its metadata can hold preconditions.

use std::fmt::Display;

use serde::Deserialize;
use serde_json::{Value, json};

use super::request::Verb;
use crate::k8s::StatusError;
use crate::upgrade_api::{PodUpgrade, PodUpgradeSpec};
use crate::web::check_depth;

const JSON: &str = "application/json";
const MERGE_PATCH: &str = "application/merge-patch+json";
const STRATEGIC_MERGE_PATCH: &str = "application/strategic-merge-patch+json";
const JSON_PATCH: &str = "application/json-patch+json";

/// Each `copy` operation can double the size of the object.
const MAX_PATCH_OPERATIONS: usize = 8;

/// The fields that are allowed in the object and in its spec, by JSON pointer.
const KNOWN_FIELDS: [(&str, &[&str]); 2] = [
    ("", &["apiVersion", "kind", "metadata", "spec", "status"]),
    ("/spec", &["requested", "revision", "force", "reason"]),
];

/// The spec that the client wants `current` to have.
pub(super) fn desired_spec(
    verb: Verb,
    content_type: &str,
    body: &[u8],
    current: &PodUpgrade,
) -> Result<PodUpgradeSpec, StatusError> {
    let mut object = desired_object(verb, &content_type.to_ascii_lowercase(), body, current)?;
    check_shape(&object)?;

    // A POST requests the upgrade unless it says otherwise.
    if verb == Verb::Create && object.pointer("/spec/requested").is_none() {
        object["spec"]["requested"] = true.into();
    }
    // A revision's number is easily written without quotes.
    if let Some(revision) = object.pointer_mut("/spec/revision").filter(|revision| revision.is_u64()) {
        *revision = revision.to_string().into();
    }
    let desired = PodUpgrade::deserialize(&object).map_err(invalid)?;
    check_identity(verb, &desired, current)?;

    // A patch that withdraws a forced request leaves `force` set, and must be allowed.
    let adds_force = desired.spec.force && !current.spec.force;
    if adds_force && !desired.spec.requested {
        return Err(invalid("spec.force needs spec.requested"));
    }
    Ok(desired.spec)
}

/// The object that the body contains, or that results from applying it to `current`.
fn desired_object(verb: Verb, content_type: &str, body: &[u8], current: &PodUpgrade) -> Result<Value, StatusError> {
    if verb == Verb::Create && body.trim_ascii().is_empty() {
        return Ok(json!({}));
    }

    check_content_type(verb, content_type)?;
    check_depth(body)?;
    let document: Value = serde_json::from_slice(body).map_err(malformed)?;
    if verb != Verb::Patch {
        return Ok(document);
    }

    let mut object = json!(current);
    if content_type == JSON_PATCH {
        apply_json_patch(&mut object, document)?;
    } else {
        // The spec has no lists, so a strategic merge patch means the same as a merge patch.
        json_patch::merge(&mut object, &document);
    }
    Ok(object)
}

fn check_content_type(verb: Verb, content_type: &str) -> Result<(), StatusError> {
    let supported: &[&str] = match verb {
        Verb::Patch => &[MERGE_PATCH, STRATEGIC_MERGE_PATCH, JSON_PATCH],
        // `kubectl create --raw` sends no content type.
        _ => &[JSON, ""],
    };
    if supported.contains(&content_type) {
        return Ok(());
    }
    Err(StatusError::new(415, format!("Content-Type {content_type:?} is not supported here; use {}", supported[0])))
}

fn apply_json_patch(object: &mut Value, document: Value) -> Result<(), StatusError> {
    let patch: json_patch::Patch = serde_json::from_value(document).map_err(malformed)?;
    if patch.len() > MAX_PATCH_OPERATIONS {
        return Err(StatusError::new(413, format!("a JSON patch may have {MAX_PATCH_OPERATIONS} operations at most")));
    }
    json_patch::patch(object, &patch)
        .map_err(|error| StatusError::new(422, format!("the patch does not apply: {error}")))
}

/// Checks that the object and its spec are JSON objects with only known fields.
///
/// If a misspelled field were ignored, the request would ask for nothing, or for more than the client meant.
fn check_shape(object: &Value) -> Result<(), StatusError> {
    for (pointer, known) in KNOWN_FIELDS {
        let Some(value) = object.pointer(pointer) else { continue };
        let Some(fields) = value.as_object() else { return Err(invalid("it and its spec must be JSON objects")) };

        if let Some(unknown) = fields.keys().find(|field| !known.contains(&field.as_str())) {
            return Err(invalid(format!("{pointer}/{unknown} is unknown; the fields are {}", known.join(", "))));
        }
    }
    Ok(())
}

/// Checks that the fields that identify an object match `current`, as far as the client has set them.
///
/// A mismatch is a 400 if the body names another object, and a 409 if it names another incarnation or version.
fn check_identity(verb: Verb, desired: &PodUpgrade, current: &PodUpgrade) -> Result<(), StatusError> {
    let check = |code, field: &str, sent: Option<&String>, actual: Option<&String>| match (sent, actual) {
        (Some(sent), Some(actual)) if !sent.is_empty() && sent != actual => {
            Err(StatusError::new(code, format!("the body's {field} is {sent:.80}, but the object's is {actual}")))
        }
        _ => Ok(()),
    };
    let sent = &desired.metadata;
    let actual = &current.metadata;

    check(400, "apiVersion", Some(&desired.api_version), Some(&current.api_version))?;
    check(400, "kind", Some(&desired.kind), Some(&current.kind))?;
    check(400, "name", sent.name.as_ref(), actual.name.as_ref())?;
    check(400, "namespace", sent.namespace.as_ref(), actual.namespace.as_ref())?;
    check(409, "uid", sent.uid.as_ref(), actual.uid.as_ref())?;
    if verb != Verb::Create {
        check(409, "resourceVersion", sent.resource_version.as_ref(), actual.resource_version.as_ref())?;
    }
    Ok(())
}

fn malformed(error: serde_json::Error) -> StatusError {
    StatusError::new(400, format!("the body is not valid: {error}"))
}

fn invalid(cause: impl Display) -> StatusError {
    // The cause can quote the body, so its length is limited. Only a string is sure to honor a precision.
    let cause = cause.to_string();
    StatusError::new(422, format!("the PodUpgrade is invalid: {cause:.300}"))
}

#[cfg(test)]
mod tests {
    use super::Verb::{Create, Patch, Update};
    use super::*;

    /// Whether the write requests an upgrade, or the status code with which it is rejected.
    fn outcome(verb: Verb, content_type: &str, body: &str) -> Result<bool, u16> {
        let pod =
            serde_json::from_value(json!({"metadata": {"name": "p", "uid": "u", "resourceVersion": "7"}})).unwrap();
        let desired = desired_spec(verb, content_type, body.as_bytes(), &PodUpgrade::from(&pod));
        desired.map(|spec| spec.requested).map_err(|error| error.code)
    }

    #[test]
    fn each_form_of_write_yields_its_spec_or_its_status_code() {
        for (verb, content_type, body, expected) in [
            (Create, "", "", Ok(true)),
            (Create, "application/x-www-form-urlencoded", "\n", Ok(true)),
            (Create, JSON, r#"{"spec":{"revision":"latest"}}"#, Ok(true)),
            (Create, JSON, r#"{"spec":{"requested":false}}"#, Ok(false)),
            (Patch, MERGE_PATCH, r#"{"spec":{"requested":true}}"#, Ok(true)),
            (Patch, JSON_PATCH, r#"[{"op":"replace","path":"/spec/requested","value":true}]"#, Ok(true)),
            (Update, JSON, r#"{"metadata":{"resourceVersion":"7"},"spec":{"requested":true}}"#, Ok(true)),
            (Update, JSON, r#"{"metadata":{"resourceVersion":"6"},"spec":{"requested":true}}"#, Err(409)),
            (Create, JSON, r#"{"metadata":{"uid":"other"}}"#, Err(409)),
            (Create, JSON, r#"{"metadata":{"name":"other"}}"#, Err(400)),
            (Create, JSON, "{", Err(400)),
            (Create, JSON, "[]", Err(422)),
            (Create, JSON, r#"{"spec":3}"#, Err(422)),
            (Create, JSON, r#"{"force":true}"#, Err(422)),
            (Create, "text/plain", "now", Err(415)),
            (Patch, "application/apply-patch+yaml", "{}", Err(415)),
            (Patch, MERGE_PATCH, r#"{"spec":{"requestd":true}}"#, Err(422)),
            (Patch, MERGE_PATCH, r#"{"spec":{"requested":"yes"}}"#, Err(422)),
            (Patch, MERGE_PATCH, r#"{"spec":{"force":true}}"#, Err(422)),
        ] {
            assert_eq!(outcome(verb, content_type, body), expected, "{verb:?} {body}");
        }
    }
}
