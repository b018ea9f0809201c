//! Reads the events of a watch from kube-apiserver's response, in which each is a line of JSON or a frame of protobuf.

use bytes::{Bytes, BytesMut};
use http_body_util::BodyExt;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::handler::MAX_OBJECT_SIZE;
use super::response::Body;

#[derive(Clone, Serialize, Deserialize)]
pub struct Event {
    #[serde(rename = "type")]
    pub kind: EventKind,
    pub object: Value,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum EventKind {
    Added,
    Modified,
    Deleted,
    Bookmark,
    Error,
}

impl Event {
    pub fn to_line(&self) -> Bytes {
        format!("{}\n", serde_json::json!(self)).into()
    }
}

pub struct EventReader {
    body: Body,
    /// What has arrived, and has not been returned.
    buffer: BytesMut,
}

impl EventReader {
    pub fn new(body: Body) -> Self {
        Self { body, buffer: BytesMut::new() }
    }

    /// Returns `None` if the body ends or fails, or if a line is longer than any object can be.
    pub async fn next_line(&mut self) -> Option<Bytes> {
        let mut searched = 0;
        loop {
            if let Some(offset) = memchr::memchr(b'\n', &self.buffer[searched..]) {
                return Some(self.take(searched + offset + 1));
            }
            searched = self.buffer.len();
            self.read_more().await?;
        }
    }

    /// As [`Self::next_line`], for a frame that starts with its length.
    pub async fn next_frame(&mut self) -> Option<Bytes> {
        loop {
            if let Some((header, rest)) = self.buffer.split_first_chunk()
                && let Some(frame) = rest.get(..u32::from_be_bytes(*header) as usize)
            {
                let (start, length) = (header.len(), frame.len());
                return Some(self.take(start + length).slice(start..));
            }
            self.read_more().await?;
        }
    }

    fn take(&mut self, length: usize) -> Bytes {
        let taken = self.buffer.split_to(length);
        if self.buffer.is_empty() {
            // The allocation is then freed with the event, and an idle watch holds no memory.
            self.buffer = BytesMut::new();
        }
        taken.freeze()
    }

    async fn read_more(&mut self) -> Option<()> {
        if self.buffer.len() > MAX_OBJECT_SIZE {
            return None;
        }
        let frame = self.body.frame().await?.ok()?;
        self.buffer.extend_from_slice(&frame.into_data().ok()?);
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use super::super::response::streaming_body;
    use super::*;

    #[tokio::test]
    async fn frames_are_read_whole_however_they_arrive_and_a_partial_one_is_not() {
        let sent = b"\0\0\0\x03a\nb\0\0\0\0\0\0\0\x01c\0\0\0\x02d";
        for chunk_size in 1..=sent.len() {
            let chunks = futures::stream::iter(sent.chunks(chunk_size).map(Bytes::from_static));
            let mut reader = EventReader::new(streaming_body(chunks));
            for expected in [Some("a\nb"), Some(""), Some("c"), None] {
                assert_eq!(reader.next_frame().await, expected.map(Bytes::from), "{chunk_size}");
            }
        }
    }
}
