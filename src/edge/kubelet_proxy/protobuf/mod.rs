//! Reads Kubernetes' protobuf encoding, for the two kinds of object that make most of a node's traffic.
//!
//! The proxy does not use generated types, because they silently drop the fields of a newer Kubernetes.

pub mod lease;
pub mod slices;

use anyhow::{Context, bail};

/// Kubernetes puts this before the envelope of each object.
const PREFIX: &[u8] = b"k8s\0";
/// The number of the envelope's field that has the object.
const ENVELOPE_CONTENT: u64 = 2;

const VARINT: u64 = 0;
const LENGTH_DELIMITED: u64 = 2;

/// One field of a message.
struct Field<'a> {
    number: u64,
    content: Content<'a>,
    /// The whole field as it was sent.
    encoded: &'a [u8],
}

enum Content<'a> {
    Varint(u64),
    /// A string or a message.
    Bytes(&'a [u8]),
}

impl<'a> Field<'a> {
    /// Removes the first field from `message`.
    fn take(message: &mut &'a [u8]) -> anyhow::Result<Self> {
        let start = *message;
        let key = leb128::read::unsigned(message)?;
        let value = leb128::read::unsigned(message)?;
        let content = match key & 7 {
            VARINT => Content::Varint(value),
            LENGTH_DELIMITED => Content::Bytes(message.split_off(..value.try_into()?).context("a field is cut off")?),
            wire_type => bail!("a field has the wire type {wire_type}"),
        };
        Ok(Self { number: key >> 3, content, encoded: &start[..start.len() - message.len()] })
    }
}

/// Encodes a field that has a string or a message.
fn encode(number: u64, content: &[u8]) -> Vec<u8> {
    let mut encoded = Vec::new();
    for varint in [number << 3 | LENGTH_DELIMITED, content.len() as u64] {
        leb128::write::unsigned(&mut encoded, varint).expect("a Vec takes any write");
    }
    encoded.extend(content);
    encoded
}
