//! One object as a file: a line with the format and a checksum, then the object's JSON.

use anyhow::{Context, ensure};
use aws_lc_rs::digest::{SHA256, digest};
use serde_json::Value;

use super::ask::short_hash;

const FORMAT: &str = "holdfast-cache 1";

pub struct Entry {
    pub file: String,
    pub version: u64,
    /// Of all but what changes while nothing happens, so that heartbeats cause no write.
    pub essence: String,
    pub content: Vec<u8>,
}

fn header(json: &[u8]) -> String {
    format!("{FORMAT} {}\n", hex::encode(digest(&SHA256, json)))
}

pub fn file_of(object: &Value) -> String {
    let [namespace, name] = ["namespace", "name"].map(|field| object["metadata"][field].as_str().unwrap_or_default());
    let readable: String = name.chars().filter(|c| c.is_ascii_alphanumeric() || *c == '-').take(80).collect();
    format!("{readable}.{}", short_hash(&[namespace.as_bytes(), name.as_bytes()]))
}

impl Entry {
    pub fn new(mut object: Value) -> Self {
        let remove = |object: Option<&mut Value>, field: &str| object.and_then(Value::as_object_mut)?.remove(field);
        // A list's items lack the first two, and no kubelet reads the third.
        remove(Some(&mut object), "apiVersion");
        remove(Some(&mut object), "kind");
        remove(object.get_mut("metadata"), "managedFields");
        let json = object.to_string();
        let version =
            remove(object.get_mut("metadata"), "resourceVersion").and_then(|version| version.as_str()?.parse().ok());
        for condition in object.pointer_mut("/status/conditions").and_then(Value::as_array_mut).into_iter().flatten() {
            remove(Some(condition), "lastHeartbeatTime");
        }
        let (essence, content) =
            (short_hash(&[object.to_string().as_bytes()]), (header(json.as_bytes()) + &json).into_bytes());
        Self { file: file_of(&object), version: version.unwrap_or(0), essence, content }
    }
}

/// The JSON in a file's content.
pub fn verify(content: &[u8]) -> anyhow::Result<&[u8]> {
    let (first, json) =
        content.split_at(content.iter().position(|byte| *byte == b'\n').context("it has no header")? + 1);
    ensure!(first.starts_with(format!("{FORMAT} ").as_bytes()), "its format is unknown");
    ensure!(first == header(json).as_bytes(), "its checksum is wrong");
    Ok(json)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn format_1_opens_and_no_torn_or_flipped_copy_does() {
        let stored = b"holdfast-cache 1 44136fa355b3678a1146ad16f7e8649e94fb4fc21fe77e8310c060f61caaff8a\n{}";
        assert_eq!(verify(stored).unwrap(), b"{}");
        for place in 0..stored.len() {
            let mut flipped = stored.to_vec();
            flipped[place] ^= 1;
            assert!(verify(&flipped).is_err() && verify(&stored[..place]).is_err(), "{place}");
        }
    }
}
