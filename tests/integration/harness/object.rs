//! Reads fields of Kubernetes objects in JSON form. A value of the wrong shape is a panic, never an empty result.

use serde_json::Value;

#[track_caller]
pub fn array(value: &Value) -> &[Value] {
    match value.as_array() {
        Some(elements) => elements,
        None => panic!("expected an array, found {value}"),
    }
}

/// The objects in a list.
#[track_caller]
pub fn items(list: &Value) -> Vec<Value> {
    assert!(list["items"].is_array(), "expected a list, found {list}");
    array(&list["items"]).to_vec()
}

#[track_caller]
pub fn text(value: &Value) -> String {
    match value.as_str() {
        Some(text) => text.into(),
        None => panic!("expected a string, found {value}"),
    }
}

#[track_caller]
pub fn name(object: &Value) -> String {
    text(&object["metadata"]["name"])
}

/// The object's condition of this type, if it has one.
pub fn condition<'a>(object: &'a Value, kind: &str) -> Option<&'a Value> {
    object["status"]["conditions"].as_array()?.iter().find(|condition| condition["type"] == kind)
}

/// Whether a Pod or Node is ready and is not being deleted.
#[track_caller]
pub fn is_ready(object: &Value) -> bool {
    assert!(object["metadata"].is_object(), "expected an object, found {object}");
    let is_terminating = !object["metadata"]["deletionTimestamp"].is_null();
    !is_terminating && condition(object, "Ready").is_some_and(|ready| ready["status"] == "True")
}

/// The image of a pod's first container, without the name of the lab's registry.
#[track_caller]
pub fn image_of(pod: &Value) -> String {
    text(&pod["spec"]["containers"][0]["image"]).replace("lab.local/", "")
}
