//! Shortens the kubelet's renewals of its Lease, which are most of an idle node's traffic.
//!
//! A kubelet sends back the `managedFields` that it has read. kube-apiserver keeps its own copy of them if a write has
//! none, so leaving them out changes nothing in the cluster. The body is protobuf, in which one field can be removed
//! without knowing the others.

/// Kubernetes puts this before each message.
const PREFIX: &[u8] = b"k8s\0";
/// The numbers of the fields `raw` of the envelope, `metadata` of the object, and `managedFields`.
const PATH: [u64; 3] = [2, 1, 17];

const VARINT: u64 = 0;
const LENGTH_DELIMITED: u64 = 2;

/// Returns `None` for a body that is not protobuf as a kubelet writes it.
pub fn without_managed_fields(body: &[u8]) -> Option<Vec<u8>> {
    Some([PREFIX, &remove_field(body.strip_prefix(PREFIX)?, &PATH)?].concat())
}

fn remove_field(mut message: &[u8], path: &[u64]) -> Option<Vec<u8>> {
    let mut output = Vec::new();
    while !message.is_empty() {
        let field_start = message;
        let key = leb128::read::unsigned(&mut message).ok()?;
        let value_or_length = leb128::read::unsigned(&mut message).ok()?;
        let content = match key & 7 {
            VARINT => &[],
            LENGTH_DELIMITED => message.split_off(..usize::try_from(value_or_length).ok()?)?,
            _ => return None,
        };

        match path {
            [last] if *last == key >> 3 => {}
            [outer, inner @ ..] if key == *outer << 3 | LENGTH_DELIMITED => {
                let content = remove_field(content, inner)?;
                leb128::write::unsigned(&mut output, key).ok()?;
                leb128::write::unsigned(&mut output, content.len() as u64).ok()?;
                output.extend(content);
            }
            _ => output.extend(&field_start[..field_start.len() - message.len()]),
        }
    }
    Some(output)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn field(number: u64, content: &[u8]) -> Vec<u8> {
        let mut encoded = Vec::new();
        for varint in [number << 3 | LENGTH_DELIMITED, content.len() as u64] {
            leb128::write::unsigned(&mut encoded, varint).unwrap();
        }
        [&encoded, content].concat()
    }

    fn lease(managed_fields: &[u8]) -> Vec<u8> {
        let generation = [7 << 3, 0];
        let metadata = [&field(1, b"edge-1")[..], &generation, managed_fields, &field(99, b"newer")].concat();
        let object = [field(1, &metadata), field(2, &field(17, b"of the spec"))].concat();
        [PREFIX, &field(1, b"type"), &field(2, &object), &field(3, b"")].concat()
    }

    #[test]
    fn only_managed_fields_are_removed_and_any_other_body_is_left_alone() {
        let body = lease(&field(17, &[b'x'; 200]).repeat(2));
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
