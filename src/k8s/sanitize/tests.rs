//! Tests of the sanitizer, with objects that are generated from the schemas of the kinds that Holdfast reads.

use fastrand::Rng;
use k8s_openapi::api::apps::v1::{DaemonSet, Deployment};
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{ConfigMap, Node, Pod, Service};
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::Sanitizer;
use crate::k8s::{NodeInfo, PodInfo};

/// How kube-apiserver writes the ends of its own range and of jiff's, and times just beyond the latter.
const TIMES: [&str; 8] = [
    "2026-06-01T12:00:00Z",
    "0000-01-01T00:00:00Z",
    "9999-12-30T22:00:00Z",
    "9999-12-31T23:59:59Z",
    "10000-01-01T22:59:59.999999Z",
    "292277026596-12-04T15:30:07Z",
    "-0001-12-31T01:00:00Z",
    "-292277022399-01-01T00:00:00Z",
];
const TEXTS: [&str; 7] = ["", "Ready", "True", "\\", "\"fieldsV1\":{", "}]\\\"", "é\u{2028}\n"];

/// Sanitizes `json` in pieces of random sizes.
fn sanitize(json: &[u8], rng: &mut Rng) -> Vec<u8> {
    let mut sanitizer = Sanitizer::default();
    json.chunks(rng.usize(1..600)).flat_map(|chunk| sanitizer.push(chunk)).collect()
}

struct Generator {
    definitions: Value,
    rng: Rng,
    /// Whether to include the values that the sanitizer replaces.
    is_hostile: bool,
}

impl Generator {
    fn value(&mut self, schema: &Value) -> Value {
        if let Some(reference) = schema["$ref"].as_str() {
            let name = reference.rsplit('/').next().unwrap();
            if name.ends_with("FieldsV1") {
                let depth = if self.is_hostile { self.rng.usize(..300) } else { 0 };
                return (0..depth).fold(json!({}), |inner, _| json!({"k:{\"name\":\"}\"}": inner}));
            }
            return self.value(&self.definitions[name].clone());
        }

        match (schema["type"].as_str(), schema["format"].as_str()) {
            // Go writes its zero time as null.
            (_, Some("date-time")) if self.is_hostile && self.rng.u8(..4) == 0 => Value::Null,
            (_, Some("date-time")) => TIMES[if self.is_hostile { self.rng.usize(..TIMES.len()) } else { 0 }].into(),
            (_, Some("byte")) => "AA==".into(),
            (Some("integer"), Some("int64")) => self.rng.choice([i64::MIN, -1, 0, i64::MAX]).into(),
            (Some("integer"), _) => self.rng.choice([i32::MIN, -1, 0, i32::MAX]).into(),
            (Some("boolean"), _) => self.rng.bool().into(),
            (Some("array"), _) => (0..self.rng.usize(..3)).map(|_| self.value(&schema["items"])).collect(),
            (Some("object"), _) => self.object(schema),
            _ => self.rng.choice(TEXTS).unwrap().repeat(self.rng.choice([1, 1, 1, 200]).unwrap()).into(),
        }
    }

    fn object(&mut self, schema: &Value) -> Value {
        let mut object = json!({});
        if let Some(values) = schema.get("additionalProperties") {
            object["fieldsV1"] = self.value(values);
        }
        for (key, property) in schema["properties"].as_object().into_iter().flatten() {
            let is_required = schema["required"].as_array().is_some_and(|required| required.contains(&json!(key)));
            if !["apiVersion", "kind"].contains(&key.as_str()) && (is_required || self.rng.u8(..4) > 0) {
                object[key] = self.value(property);
            }
        }
        object
    }
}

fn check_kind<K: JsonSchema + DeserializeOwned>(use_it: impl Fn(K)) {
    let schema = schemars::schema_for!(K).to_value();
    let mut generator = Generator { definitions: schema["$defs"].clone(), rng: Rng::with_seed(1), is_hostile: false };
    let mut repaired = 0;

    for round in 0..40 {
        generator.is_hostile = round % 4 > 0;
        let json = generator.value(&schema).to_string().into_bytes();
        let sanitized = sanitize(&json, &mut generator.rng);
        assert!(generator.is_hostile || sanitized == json, "round {round} changed a readable object");

        repaired += usize::from(serde_json::from_slice::<K>(&json).is_err());
        use_it(serde_json::from_slice(&sanitized).unwrap_or_else(|error| panic!("round {round}: {error}")));
    }
    assert!(repaired > 0, "no {} needed a repair", K::schema_name());
}

#[test]
fn any_object_that_the_api_server_accepts_is_readable_and_a_readable_one_is_unchanged() {
    check_kind(|node: Node| drop(NodeInfo::from(node)));
    check_kind(|pod: Pod| drop(PodInfo::from(&pod)));
    check_kind::<DaemonSet>(drop);
    check_kind::<Deployment>(drop);
    check_kind::<Job>(drop);
    check_kind::<Service>(drop);
    check_kind::<Lease>(drop);
    check_kind::<ConfigMap>(drop);
}

#[test]
fn only_the_unreadable_values_change() {
    let object = |future: &str, past: &str, fields: &[u8]| {
        let users_text = r#""annotations":{"endTime":"9999-12-31T23:59:59Z"},"data":{"expiresAt":"9999-12-31T23:59:59Z"},
            "labels":{"buildTime":"20260601T120000Z"}"#;
        let times = format!(r#""startTime": "{future}","time":"{past}","value":"9999-12-31T23:59:59Z""#);
        [format!(r#"{{{users_text},{times},"fieldsV1":"#).as_bytes(), fields, b",\"last\":1}\n"].concat()
    };
    let hostile = object("9999-12-31T23:59:59Z", "-0001-12-31T01:00:00Z", b"{\"f:\xff\":{}}");
    let expected = object("9000-01-01T00:00:00Z", "0001-01-01T00:00:00Z", b"{}");

    for size in 1..hostile.len() {
        let mut sanitizer = Sanitizer::default();
        let sanitized: Vec<_> = hostile.repeat(2).chunks(size).flat_map(|chunk| sanitizer.push(chunk)).collect();
        assert_eq!(sanitized, expected.repeat(2), "in pieces of {size}");
    }
}

/// A random JSON value whose keys are mostly those that the sanitizer looks for, and the value that it should become.
fn random_value(rng: &mut Rng, depth: u8) -> (Value, Value) {
    let same = |value: Value| (value.clone(), value);
    match rng.u8(..if depth == 0 { 3 } else { 8 }) {
        0 => same(json!(1)),
        1 => same(json!(rng.choice(TEXTS))),
        2 => same(json!(TIMES[0])),
        3 => {
            let (before, after): (Vec<_>, Vec<_>) = (0..rng.u8(..3)).map(|_| random_value(rng, depth - 1)).unzip();
            (before.into(), after.into())
        }
        _ => {
            let (mut before, mut after) = same(json!({}));
            for _ in 0..rng.u8(..3) {
                let key = rng.choice(["fieldsV1", "lastTransitionTime", "metadata", "data", "name", "z"]).unwrap();
                (before[key], after[key]) = random_value(rng, depth - 1);
                if key == "fieldsV1" && before[key].is_object() {
                    after[key] = json!({});
                }
            }
            (before, after)
        }
    }
}

#[test]
fn each_event_of_a_watch_is_sanitized_as_if_it_stood_alone() {
    let mut rng = Rng::with_seed(1);
    let (mut stream, mut expected) = (String::new(), String::new());
    for _ in 0..5000 {
        let (before, after) = random_value(&mut rng, 4);
        stream += &format!("{}\n", json!({"object": before}));
        expected += &format!("{}\n", json!({"object": after}));
    }

    let sanitized = String::from_utf8(sanitize(stream.as_bytes(), &mut rng)).unwrap();
    assert_eq!(sanitized.lines().zip(expected.lines()).find(|(actual, expected)| actual != expected), None);
    assert!(sanitized.len() == expected.len() && expected.len() < stream.len());
}
