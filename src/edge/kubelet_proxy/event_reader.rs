//! Reads the events of a watch from kube-apiserver's response, which has one JSON object on each line.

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
                let line = self.buffer.split_to(searched + offset + 1);
                if self.buffer.is_empty() {
                    // The allocation is then freed with the line, and an idle watch holds no memory.
                    self.buffer = BytesMut::new();
                }
                return Some(line.freeze());
            }

            searched = self.buffer.len();
            if searched > MAX_OBJECT_SIZE {
                return None;
            }
            let frame = self.body.frame().await?.ok()?;
            self.buffer.extend_from_slice(&frame.into_data().ok()?);
        }
    }
}
