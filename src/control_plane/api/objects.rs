//! Reads a list or a watch from kube-apiserver one object at a time.
//!
//! The size of a response has no useful bound: one pod can have megabytes, and a list from kube-apiserver's cache may
//! ignore its `limit`. So the response is cut into objects as it arrives, by counting the brackets outside strings.

use std::pin::Pin;

use futures::{AsyncBufRead, AsyncBufReadExt};
use kube::Client;
use kube::core::ListMeta;
use serde::Deserialize;

use crate::k8s::StatusError;
use crate::web::Charge;

/// The HTTP client's buffer grows with the largest object that it has received, up to this size, and stays so.
const MAX_CLIENT_BUFFER_BYTES: usize = 512 << 10;
/// The charge changes in steps of this size, and so rarely.
const CHARGE_STEP_BYTES: usize = 8 << 10;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Framing {
    /// One object, whose only array holds the objects to return.
    List,
    /// The objects follow each other.
    Watch,
}

pub(super) struct Objects {
    response: Pin<Box<dyn AsyncBufRead>>,
    splitter: Splitter,
    largest_object: usize,
    charge: Charge,
}

impl Objects {
    /// Sends the request, and fails if kube-apiserver rejects it.
    pub async fn open(
        client: &Client,
        request: http::Request<Vec<u8>>,
        framing: Framing,
        charge: Charge,
    ) -> Result<Self, StatusError> {
        let response = Box::pin(client.request_stream(request).await?);
        Ok(Self { response, splitter: Splitter::new(framing), largest_object: 0, charge })
    }

    /// The JSON of the next object, or `None` at the end of the response. Cancelling this loses nothing.
    ///
    /// The connection is charged for the object until the next call.
    pub async fn next(&mut self) -> Result<Option<Vec<u8>>, StatusError> {
        loop {
            self.update_charge();
            let broken = |error| StatusError::new(503, format!("kube-apiserver's response broke off: {error}"));
            let bytes = self.response.fill_buf().await.map_err(broken)?;
            if bytes.is_empty() {
                return Ok(None);
            }

            let (length, is_complete) = self.splitter.push(bytes);
            self.response.consume_unpin(length);
            if is_complete {
                self.update_charge();
                return Ok(Some(std::mem::take(&mut self.splitter.object)));
            }
        }
    }

    /// The metadata of a list that has been read to its end.
    pub fn list_metadata(&self) -> Result<ListMeta, StatusError> {
        #[derive(Deserialize)]
        struct List {
            metadata: ListMeta,
        }
        serde_json::from_slice(&self.splitter.envelope).map(|list: List| list.metadata).map_err(unreadable)
    }

    fn update_charge(&mut self) {
        let object_bytes = self.splitter.object.capacity();
        self.largest_object = self.largest_object.max(object_bytes);
        let bytes = object_bytes + self.largest_object.min(MAX_CLIENT_BUFFER_BYTES);
        self.charge.set(bytes.next_multiple_of(CHARGE_STEP_BYTES));
    }
}

pub(super) fn unreadable(error: serde_json::Error) -> StatusError {
    StatusError::new(500, format!("cannot read kube-apiserver's response: {error}"))
}

/// Finds where objects start and end in valid JSON, which may be split anywhere.
struct Splitter {
    /// The depth at which the objects are: inside a list's object and its array, or at the top.
    item_depth: usize,
    depth: usize,
    in_items: bool,
    in_string: bool,
    escaped: bool,
    /// The object that is being read.
    object: Vec<u8>,
    /// A list without its items.
    envelope: Vec<u8>,
}

impl Splitter {
    fn new(framing: Framing) -> Self {
        let (item_depth, in_items) = if framing == Framing::List { (2, false) } else { (0, true) };
        let (depth, in_string, escaped, object, envelope) = Default::default();
        Self { item_depth, depth, in_items, in_string, escaped, object, envelope }
    }

    /// Reads `bytes` up to the end of an object. Returns how many it read, and whether an object has ended.
    fn push(&mut self, bytes: &[u8]) -> (usize, bool) {
        let mut object_start = self.is_in_object().then_some(0);
        for (index, &byte) in bytes.iter().enumerate() {
            let was_in_items = self.in_items;
            self.scan(byte);

            match object_start {
                Some(start) if !self.is_in_object() => {
                    self.object.extend_from_slice(&bytes[start..=index]);
                    return (index + 1, true);
                }
                None if self.is_in_object() => object_start = Some(index),
                None if !was_in_items || !self.in_items => self.envelope.push(byte),
                _ => {}
            }
        }
        self.object.extend_from_slice(&bytes[object_start.unwrap_or(bytes.len())..]);
        (bytes.len(), false)
    }

    fn is_in_object(&self) -> bool {
        self.in_items && self.depth > self.item_depth
    }

    fn scan(&mut self, byte: u8) {
        match byte {
            _ if self.escaped => self.escaped = false,
            b'\\' => self.escaped = true,
            b'"' => self.in_string = !self.in_string,
            _ if self.in_string => {}
            b'{' | b'[' => {
                self.depth += 1;
                self.in_items |= byte == b'[' && self.depth == self.item_depth;
            }
            b'}' | b']' => {
                self.depth = self.depth.saturating_sub(1);
                self.in_items &= self.depth >= self.item_depth;
            }
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// The objects and the envelope of `text`, when it arrives in pieces of this size.
    fn split(framing: Framing, text: &str, piece_size: usize) -> (Vec<Value>, Vec<u8>) {
        let mut splitter = Splitter::new(framing);
        let mut objects = Vec::new();
        for mut piece in text.as_bytes().chunks(piece_size) {
            while !piece.is_empty() {
                let (length, is_complete) = splitter.push(piece);
                piece = &piece[length..];
                if is_complete {
                    objects.push(serde_json::from_slice(&std::mem::take(&mut splitter.object)).unwrap());
                }
            }
        }
        (objects, splitter.envelope)
    }

    #[test]
    fn objects_are_found_wherever_the_response_is_split() {
        let items = vec![json!({"a": "}]\"\\", "items": [{"b": []}, [{}]]}), json!({}), json!({"{[": "\\\""})];
        let list = json!({"apiVersion": "[{", "items": items, "metadata": {"continue": "]"}});
        let without_items = json!({"apiVersion": "[{", "items": [], "metadata": {"continue": "]"}});
        let watch: String = items.iter().map(|item| format!("{item}\n")).collect();

        for piece_size in 1..100 {
            for text in [format!("{list}"), format!("{list:#}\n")] {
                let (objects, envelope) = split(Framing::List, &text, piece_size);
                assert_eq!(objects, items);
                assert_eq!(serde_json::from_slice::<Value>(&envelope).unwrap(), without_items);
            }
            assert_eq!(split(Framing::Watch, &watch, piece_size), (items.clone(), Vec::new()));
        }
    }
}
