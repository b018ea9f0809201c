//! Shortens the kubelet's renewals of its Lease, which are most of an idle node's traffic.
//!
//! A kubelet sends back the `managedFields` that it has read. kube-apiserver keeps its own copy of them if a write has
//! none, so leaving them out changes nothing in the cluster. The body is protobuf, in which one field can be removed
//! without knowing the others.

use super::{Content, ENVELOPE_CONTENT, Field, PREFIX, encode};

/// The numbers of the envelope's field with the object, of its `metadata`, and of `managedFields`.
const PATH: [u64; 3] = [ENVELOPE_CONTENT, 1, 17];

/// Returns `None` for a body that is not protobuf as a kubelet writes it.
pub fn without_managed_fields(body: &[u8]) -> Option<Vec<u8>> {
    Some([PREFIX, &remove_field(body.strip_prefix(PREFIX)?, &PATH)?].concat())
}

fn remove_field(mut message: &[u8], path: &[u64]) -> Option<Vec<u8>> {
    let mut output = Vec::new();
    while !message.is_empty() {
        let field = Field::take(&mut message).ok()?;
        match (path, field.content) {
            ([last], _) if *last == field.number => {}
            ([outer, inner @ ..], Content::Bytes(content)) if *outer == field.number => {
                output.extend(encode(field.number, &remove_field(content, inner)?));
            }
            _ => output.extend(field.encoded),
        }
    }
    Some(output)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lease(managed_fields: &[u8]) -> Vec<u8> {
        let generation = [7 << 3, 0];
        let metadata = [&encode(1, b"edge-1")[..], &generation, managed_fields, &encode(99, b"newer")].concat();
        let object = [encode(1, &metadata), encode(2, &encode(17, b"of the spec"))].concat();
        [PREFIX, &encode(1, b"type"), &encode(2, &object), &encode(3, b"")].concat()
    }

    #[test]
    fn only_managed_fields_are_removed_and_any_other_body_is_left_alone() {
        let body = lease(&encode(17, &[b'x'; 200]).repeat(2));
        assert_eq!(without_managed_fields(&body), Some(lease(b"")));

        assert_eq!(without_managed_fields(br#"{"kind":"Lease"}"#), None);
        assert_eq!(without_managed_fields(&body[..100]), None);
        let mut random = fastrand::Rng::with_seed(17);
        for _ in 0..2000 {
            let mut damaged = body.clone();
            damaged[random.usize(..40)] = random.u8(..);
            assert!(without_managed_fields(&damaged).is_none_or(|result| result.len() <= body.len()));
        }
    }
}
