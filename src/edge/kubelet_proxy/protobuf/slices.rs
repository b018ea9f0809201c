//! Turns EndpointSlices from protobuf, which takes half as many bytes on the link, into the JSON that the proxy stores.
//!
//! Protobuf has numbers in place of names, so the tables below repeat Kubernetes' schema. A field that they lack is an
//! error, after which the proxy asks for JSON. So no field is ever lost.

use anyhow::{Context, bail, ensure};
use http::HeaderMap;
use http::header::CONTENT_TYPE;
use jiff::Timestamp;
use serde_json::{Map, Value, json};

use self::Kind::*;
use super::{Content, ENVELOPE_CONTENT, Field, PREFIX};
use crate::edge::kubelet_proxy::event_reader::{Event, EventKind};

const MEDIA_TYPE: &str = "application/vnd.kubernetes.protobuf";
pub const ACCEPT: &str = "application/vnd.kubernetes.protobuf,application/json";

/// The number, the name in JSON and the kind of each field of a message.
type Schema = &'static [(u64, &'static str, Kind)];

enum Kind {
    /// Protobuf has it even if it is empty, and JSON does not.
    Text,
    /// It is in both if it is set, even to an empty string.
    OptionalText,
    /// As `Text`, with zero for empty.
    Integer,
    OptionalInteger,
    Boolean,
    Time,
    Message(Schema),
    Repeated(&'static Kind),
    TextMap,
    Ignored,
}

const SLICE: Schema = &[
    (1, "metadata", Message(OBJECT_METADATA)),
    (2, "endpoints", Repeated(&Message(ENDPOINT))),
    (3, "ports", Repeated(&Message(PORT))),
    (4, "addressType", Text),
];
const ENDPOINT: Schema = &[
    (1, "addresses", Repeated(&OptionalText)),
    (2, "conditions", Message(&[(1, "ready", Boolean), (2, "serving", Boolean), (3, "terminating", Boolean)])),
    (3, "hostname", OptionalText),
    (4, "targetRef", Message(OBJECT_REFERENCE)),
    (5, "deprecatedTopology", TextMap),
    (6, "nodeName", OptionalText),
    (7, "zone", OptionalText),
    (8, "hints", Message(&[(1, "forZones", NAMES), (2, "forNodes", NAMES)])),
];
const NAMES: Kind = Repeated(&Message(&[(1, "name", OptionalText)]));
const PORT: Schema = &[
    (1, "name", OptionalText),
    (2, "protocol", OptionalText),
    (3, "port", OptionalInteger),
    (4, "appProtocol", OptionalText),
];
const OBJECT_REFERENCE: Schema = &[
    (1, "kind", Text),
    (2, "namespace", Text),
    (3, "name", Text),
    (4, "uid", Text),
    (5, "apiVersion", Text),
    (6, "resourceVersion", Text),
    (7, "fieldPath", Text),
];
const OBJECT_METADATA: Schema = &[
    (1, "name", Text),
    (2, "generateName", Text),
    (3, "namespace", Text),
    (4, "selfLink", Text),
    (5, "uid", Text),
    (6, "resourceVersion", Text),
    (7, "generation", Integer),
    (8, "creationTimestamp", Time),
    (9, "deletionTimestamp", Time),
    (10, "deletionGracePeriodSeconds", OptionalInteger),
    (11, "labels", TextMap),
    (12, "annotations", TextMap),
    (13, "ownerReferences", Repeated(&Message(OWNER_REFERENCE))),
    (14, "finalizers", Repeated(&OptionalText)),
    (17, "managedFields", Ignored),
];
const OWNER_REFERENCE: Schema = &[
    (1, "kind", Text),
    (3, "name", Text),
    (4, "uid", Text),
    (5, "apiVersion", Text),
    (6, "controller", Boolean),
    (7, "blockOwnerDeletion", Boolean),
];
const TIME: Schema = &[(1, "seconds", OptionalInteger), (2, "nanos", Ignored)];

pub fn is_protobuf(headers: &HeaderMap) -> bool {
    headers.get(CONTENT_TYPE).is_some_and(|value| value.as_bytes().starts_with(MEDIA_TYPE.as_bytes()))
}

/// Takes one frame of a watch. The object of an error is left out.
pub fn decode_event(frame: &[u8]) -> anyhow::Result<Event> {
    let kind = serde_json::from_value(text(bytes_of(frame, 1)?).into())?;
    let object = match kind {
        EventKind::Error => Value::Null,
        _ => decode_slice(open_envelope(bytes_of(bytes_of(frame, 2)?, 1)?)?)?,
    };
    Ok(Event { kind, object })
}

/// Returns the list as JSON. Only one slice at a time is expanded in memory.
pub fn decode_list(body: &[u8]) -> anyhow::Result<Vec<u8>> {
    let mut list = open_envelope(body)?;
    let metadata = json!({"resourceVersion": text(bytes_of(bytes_of(list, 1)?, 2)?)});
    let head =
        format!(r#"{{"apiVersion":"discovery.k8s.io/v1","kind":"EndpointSliceList","metadata":{metadata},"items":["#);

    let mut json = head.into_bytes();
    while !list.is_empty() {
        if let Field { number: 2, content: Content::Bytes(item), .. } = Field::take(&mut list)? {
            serde_json::to_writer(&mut json, &decode_slice(item)?)?;
            json.push(b',');
        }
    }
    json.pop_if(|last| *last == b',');
    json.extend(b"]}");
    Ok(json)
}

fn open_envelope(body: &[u8]) -> anyhow::Result<&[u8]> {
    bytes_of(body.strip_prefix(PREFIX).context("an object has no envelope")?, ENVELOPE_CONTENT)
}

/// The string or message in the first field with this number.
fn bytes_of(mut message: &[u8], number: u64) -> anyhow::Result<&[u8]> {
    loop {
        ensure!(!message.is_empty(), "the field {number} is missing");
        let field = Field::take(&mut message)?;
        if let (true, Content::Bytes(bytes)) = (field.number == number, field.content) {
            return Ok(bytes);
        }
    }
}

fn decode_slice(message: &[u8]) -> anyhow::Result<Value> {
    let mut slice = decode_message(message, SLICE)?;
    // This is how kube-apiserver writes these two when they are empty.
    for name in ["endpoints", "ports"] {
        slice.entry(name).or_insert(Value::Null);
    }
    Ok(slice.into())
}

fn decode_message(mut message: &[u8], schema: Schema) -> anyhow::Result<Map<String, Value>> {
    let mut object = Map::new();
    while !message.is_empty() {
        let Field { number, content, .. } = Field::take(&mut message)?;
        let Some((_, name, kind)) = schema.iter().find(|(known, ..)| *known == number) else {
            bail!("the field {number} is unknown");
        };

        let earlier = object.remove(*name).unwrap_or_default();
        let value = decode_value(content, kind, earlier).with_context(|| format!("in {name}"))?;
        if !value.is_null() {
            object.insert((*name).into(), value);
        }
    }
    Ok(object)
}

/// Returns `Null` for a field that JSON leaves out. Each item of a list or a map is a field, and is added to `earlier`.
fn decode_value(content: Content, kind: &Kind, mut earlier: Value) -> anyhow::Result<Value> {
    Ok(match (kind, content) {
        (Ignored, _) | (Text | Time, Content::Bytes([])) | (Integer, Content::Varint(0)) => Value::Null,
        (Text | OptionalText, Content::Bytes(bytes)) => text(bytes).into(),
        (Integer | OptionalInteger, Content::Varint(value)) => value.cast_signed().into(),
        (Boolean, Content::Varint(value)) => (value != 0).into(),
        (Message(schema), Content::Bytes(message)) => decode_message(message, schema)?.into(),
        (Time, Content::Bytes(message)) => {
            let seconds = decode_message(message, TIME)?.get("seconds").and_then(Value::as_i64);
            json!(Timestamp::from_second(seconds.unwrap_or(0))?)
        }
        (Repeated(item), content) => {
            let mut items = if let Value::Array(items) = earlier { items } else { Vec::new() };
            items.push(decode_value(content, item, Value::Null)?);
            items.into()
        }
        (TextMap, Content::Bytes(entry)) => {
            earlier[text(bytes_of(entry, 1)?)] = text(bytes_of(entry, 2)?).into();
            earlier
        }
        _ => bail!("the field has an unexpected type"),
    })
}

/// kube-apiserver also replaces invalid UTF-8 when it writes JSON.
fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

#[cfg(test)]
mod tests {
    use super::super::encode;
    use super::*;

    /// `extra` is added to the fields of its endpoint.
    fn slice(extra: &[u8]) -> Vec<u8> {
        let label = encode(11, &[encode(1, b"headless"), encode(2, b"")].concat());
        let metadata = [encode(1, b"db"), encode(2, b""), vec![7 << 3, 0], encode(8, &[1 << 3, 60]), label];
        let endpoint = [encode(1, b"10.0.0.1"), encode(2, &[1 << 3, 0]), extra.into()];
        [encode(1, &metadata.concat()), encode(2, &endpoint.concat()), encode(4, b"IPv4")].concat()
    }

    fn in_envelope(object: &[u8]) -> Vec<u8> {
        [PREFIX, &encode(1, b"type"), &encode(ENVELOPE_CONTENT, object)].concat()
    }

    fn event(kind: &str, object: &[u8]) -> Vec<u8> {
        [encode(1, kind.as_bytes()), encode(2, &encode(1, &in_envelope(object)))].concat()
    }

    fn list(items: &[&[u8]]) -> Vec<u8> {
        let metadata = encode(1, &[encode(1, b""), encode(2, b"42")].concat());
        in_envelope(&[metadata, items.iter().flat_map(|item| encode(2, item)).collect()].concat())
    }

    #[test]
    fn events_and_lists_become_the_json_that_kube_apiserver_writes() {
        let expected = json!({
            "metadata": {"name": "db", "creationTimestamp": "1970-01-01T00:01:00Z", "labels": {"headless": ""}},
            "addressType": "IPv4",
            "endpoints": [{"addresses": ["10.0.0.1"], "conditions": {"ready": false}}],
            "ports": null,
        });
        let slice = slice(b"");
        let decoded = decode_event(&event("MODIFIED", &slice)).unwrap();
        assert_eq!((decoded.kind, &decoded.object), (EventKind::Modified, &expected));
        assert_eq!(decode_event(&event("ERROR", &encode(99, b"a Status"))).unwrap().kind, EventKind::Error);

        for count in 0..3 {
            let decoded: Value =
                serde_json::from_slice(&decode_list(&list(&vec![&slice[..]; count])).unwrap()).unwrap();
            assert_eq!(decoded["items"], json!(vec![&expected; count]));
            assert_eq!(decoded["metadata"]["resourceVersion"], "42");
        }
    }

    #[test]
    fn field_of_a_newer_kubernetes_is_an_error_and_damage_causes_no_panic() {
        let newer = slice(&encode(8, &encode(3, b"forRacks")));
        let error = decode_list(&list(&[&newer])).unwrap_err();
        assert_eq!(format!("{error:#}"), "in endpoints: in hints: the field 3 is unknown");
        assert!(decode_event(&event("ADDED", &newer)).is_err());

        let (intact, mut random) = (list(&[&slice(b"")]), fastrand::Rng::with_seed(16));
        for _ in 0..5000 {
            let mut damaged = intact.clone();
            damaged[random.usize(..intact.len())] = random.u8(..);
            if let Ok(json) = decode_list(&damaged) {
                assert!(serde_json::from_slice::<Value>(&json).is_ok(), "{damaged:?}");
            }
        }
    }
}
