//! The short form in which a server sends a node's pods to its agent, so that a change of one pod costs few bytes.
//!
//! It is a JSON array, compressed with deflate and encoded in base64. Each item is a v1 Pod, or the position of a pod in
//! the agent's previous list that has not changed.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::{BufReader, Read};

use anyhow::Context;
use base64::prelude::{BASE64_STANDARD, Engine};
use flate2::Compression;
use flate2::bufread::{DeflateDecoder, DeflateEncoder};
use serde_json::Value;
use serde_json::value::RawValue;

use super::wire::MAX_POD_LIST_BYTES;

/// What a server remembers of the list that an agent has.
#[derive(Default)]
pub struct Fingerprints(Vec<u64>);

impl Fingerprints {
    pub fn of(pods: &[Value]) -> Self {
        Self(pods.iter().map(|pod| BuildHasherDefault::<DefaultHasher>::new().hash_one(pod)).collect())
    }
}

/// `known` must be of the agent's list, and becomes that of `pods`.
pub fn encode(known: &mut Fingerprints, pods: Vec<Value>) -> std::io::Result<String> {
    let previous = std::mem::replace(known, Fingerprints::of(&pods));
    let to_item = |(fingerprint, pod)| previous.0.iter().position(|old| old == fingerprint).map_or(pod, Value::from);
    let items: Vec<_> = known.0.iter().zip(pods).map(to_item).collect();

    let mut compressed = Vec::new();
    DeflateEncoder::new(&serde_json::to_vec(&items)?[..], Compression::default()).read_to_end(&mut compressed)?;
    Ok(BASE64_STANDARD.encode(compressed))
}

pub fn decode(previous: &[Box<RawValue>], changes: &str) -> anyhow::Result<Vec<Box<RawValue>>> {
    let compressed = BASE64_STANDARD.decode(changes)?;
    let json = DeflateDecoder::new(&compressed[..]).take(MAX_POD_LIST_BYTES.into());

    let to_pod = |item: Box<RawValue>| match item.get().parse::<usize>() {
        Ok(position) => previous.get(position).cloned().context("the previous list has no such pod"),
        Err(_) => Ok(item),
    };
    serde_json::from_reader::<_, Vec<_>>(BufReader::new(json))?.into_iter().map(to_pod).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn any_series_of_lists_arrives_whole_and_only_changed_pods_take_room() {
        let mut random = fastrand::Rng::with_seed(5);
        let new_pod = |random: &mut fastrand::Rng| {
            let text: String = std::iter::repeat_with(|| random.alphanumeric()).take(1000).collect();
            json!({"spec": text})
        };

        let (mut sent, mut received) = (Vec::new(), Vec::new());
        for _ in 0..100 {
            let mut pods = sent.clone();
            pods.retain(|_| random.u8(..10) > 0);
            let added = random.usize(..3);
            pods.extend((0..added).map(|_| new_pod(&mut random)));
            random.shuffle(&mut pods);

            let changes = encode(&mut Fingerprints::of(&sent), pods.clone()).unwrap();
            assert!(changes.len() < 100 + 1100 * added, "{} bytes for {added} new pods", changes.len());
            received = decode(&received, &changes).unwrap();
            assert_eq!(json!(received), json!(pods));
            sent = pods;
        }
        assert!(decode(&[], &encode(&mut Fingerprints::of(&sent), sent.clone()).unwrap()).is_err());
    }
}
