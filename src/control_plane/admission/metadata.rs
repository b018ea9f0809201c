//! The part of an object's metadata that the webhooks read.
//!
//! A map of short labels takes many times the memory of its JSON, and a forged review can have half a million of them.
//! So only the values of Holdfast's own keys are kept. Of the other keys, which are only checked for misspellings of
//! Holdfast's, the first [`MAX_OTHER_KEYS`] are kept, each with an empty value.

use std::borrow::Cow;

use serde::de::{Error, IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};

use crate::keys;
use crate::upgrade_api::policy::Annotations;

const MAX_OTHER_KEYS: usize = 1000;
/// Kubernetes' limit for a key: a prefix of 253 characters, a slash and a name of 63.
const MAX_KEY_BYTES: usize = 317;
/// Kubernetes' limit for all annotations of an object together.
const MAX_VALUE_BYTES: usize = 256 << 10;

/// Whether a webhook reads the value of this label or annotation.
fn is_own_key(key: &str) -> bool {
    let others = [keys::service::KEEP_NODE_PORTS, keys::node::EDGE, keys::node::KUBELET_PORT, keys::pod::PIN_REVISION];
    keys::daemon_set::ALL.contains(&key) || others.contains(&key)
}

/// A subset of `ObjectMeta`.
#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Metadata {
    pub name: Option<String>,
    pub resource_version: Option<String>,
    #[serde(deserialize_with = "deserialize_entries")]
    annotations: Annotations,
    #[serde(deserialize_with = "deserialize_entries")]
    labels: Annotations,
}

impl Metadata {
    pub fn annotations(&self) -> &Annotations {
        &self.annotations
    }

    pub fn labels(&self) -> &Annotations {
        &self.labels
    }
}

fn deserialize_entries<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Annotations, D::Error> {
    deserializer.deserialize_any(EntriesVisitor)
}

/// A key that is not copied, unless it has an escape sequence.
#[derive(Deserialize)]
struct Key<'a>(#[serde(borrow)] Cow<'a, str>);

struct EntriesVisitor;

impl<'de> Visitor<'de> for EntriesVisitor {
    type Value = Annotations;

    fn expecting(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("a map of strings")
    }

    fn visit_unit<E>(self) -> Result<Annotations, E> {
        Ok(Annotations::new())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Annotations, A::Error> {
        let mut entries = Annotations::new();
        while let Some(Key(key)) = map.next_key()? {
            if is_own_key(&key) {
                let value: String = map.next_value()?;
                if value.len() > MAX_VALUE_BYTES {
                    return Err(A::Error::custom(format!("{key} is longer than {} KiB", MAX_VALUE_BYTES >> 10)));
                }
                entries.insert(key.into_owned(), value);
            } else {
                map.next_value::<IgnoredAny>()?;
                if entries.len() < MAX_OTHER_KEYS && key.len() <= MAX_KEY_BYTES {
                    entries.insert(key.into_owned(), String::new());
                }
            }
        }
        Ok(entries)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn own_key_is_read_behind_any_number_of_others_that_are_not_kept() {
        let mut labels: Annotations = (0..5000).map(|number| (format!("a{number}"), "value".into())).collect();
        labels.insert(keys::node::EDGE.into(), "true".into());
        let text = json!({"labels": labels, "annotations": null}).to_string().replace('/', r"\/");

        let metadata: Metadata = serde_json::from_str(&text).unwrap();
        assert_eq!(metadata.labels().len(), MAX_OTHER_KEYS + 1);
        assert_eq!(metadata.labels().values().map(String::as_str).collect::<String>(), "true");
    }
}
