//! Makes every JSON response of the API server readable, whatever kubelets and tenants have written to their objects.
//!
//! A list is parsed as a whole, so one value that the parser rejects would fail it, and every watch that starts with
//! it. kube-apiserver accepts three kinds of such values, which [`Sanitizer`] replaces before the parser sees them:
//!
//! - **Times.** Go can store any 64-bit number of seconds, and jiff ends in the year 9999. A time outside the years 0 to
//!   8999 becomes [`EARLIEST`] or [`LATEST`], which also leaves room to add any duration to it. This is logged and
//!   counted.
//! - **A `lastTransitionTime` of `null`.** The conditions of some kinds require a time, so it becomes the Unix epoch,
//!   which is also how Holdfast reads a missing one.
//! - **`fieldsV1` in `managedFields`.** Its writer chooses how deeply it nests, and it need not be valid UTF-8. It
//!   always becomes `{}`.
//!
//! It works on the bytes as they arrive, so it adds no copy of a large list and no delay to a watch.

use std::sync::LazyLock;

use bytes::Bytes;
use http::Response;
use http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use http_body_util::BodyExt;
use hyper::body::{Body, Frame};
use prometheus::{IntCounter, register_int_counter};
use tracing::warn;

const EARLIEST: &[u8] = b"0001-01-01T00:00:00Z";
const LATEST: &[u8] = b"9000-01-01T00:00:00Z";
const QUOTED_EPOCH: &[u8] = b"\"1970-01-01T00:00:00Z\"";
/// No key, name or time is longer, so a longer string is passed on without being looked at.
const MAX_INSPECTED_STRING: usize = 256;

pub static UNREADABLE_FIELDS: LazyLock<IntCounter> = LazyLock::new(|| {
    let help = "Times in the cluster's objects that were out of range, and were read as the nearest one in range.";
    register_int_counter!("holdfast_unreadable_fields_total", help).expect("unique metric")
});

/// Passes the body through a [`Sanitizer`] if it is JSON.
pub fn response<B>(mut response: Response<B>) -> Response<impl Body<Data = Bytes, Error = B::Error>>
where
    B: Body<Data = Bytes>,
{
    let content_type = response.headers().get(CONTENT_TYPE);
    let is_json = content_type.is_some_and(|value| value.as_bytes().starts_with(b"application/json"));
    response.headers_mut().remove(CONTENT_LENGTH);

    let mut sanitizer = Sanitizer::default();
    let sanitize = move |frame: Frame<Bytes>| match is_json {
        true => frame.map_data(|data| sanitizer.push(&data).into()),
        false => frame,
    };
    response.map(|body| body.map_frame(sanitize))
}

/// Rewrites a stream of JSON documents, which may be split anywhere.
#[derive(Default)]
pub struct Sanitizer {
    /// The string that is being read, if any.
    string: Option<OpenString>,
    /// The last string, which is the key of the next value if `after_colon` is set.
    key: Vec<u8>,
    after_colon: bool,
    innermost: Container,
    /// How many objects are open inside the `fieldsV1` that is being dropped. Zero outside of one.
    dropped_depth: usize,
    /// The name and the namespace of the object that is being read, for the log.
    name: Vec<u8>,
    namespace: Vec<u8>,
    has_logged_object: bool,
}

#[derive(Default)]
struct OpenString {
    /// Its bytes that have not been passed on yet.
    held: Vec<u8>,
    is_too_long: bool,
    after_backslash: bool,
}

/// The object that was opened last, until any object is closed.
#[derive(Clone, Copy, Default, PartialEq)]
enum Container {
    Metadata,
    /// A map of users' text, in which a key and its value may look like those of a time.
    Text,
    #[default]
    Other,
}

impl Sanitizer {
    /// Takes the next bytes of the stream, and returns those that can be passed on.
    pub fn push(&mut self, mut input: &[u8]) -> Vec<u8> {
        let mut output = Vec::with_capacity(input.len());
        while let [byte, rest @ ..] = input {
            if self.string.is_some() {
                input = self.read_string(input, &mut output);
            } else {
                self.read_structure(*byte, &mut output);
                input = rest;
            }
        }
        output
    }

    /// Handles one byte outside of a string.
    fn read_structure(&mut self, byte: u8, output: &mut Vec<u8>) {
        let is_null_time = self.after_colon && self.key == b"lastTransitionTime" && b"null".contains(&byte);
        if is_null_time && self.dropped_depth == 0 {
            output.extend_from_slice(if byte == b'n' { QUOTED_EPOCH } else { b"" });
        } else if self.dropped_depth == 0 {
            output.push(byte);
        }
        // A value has ended. Otherwise the next event of a watch would count as the value of this event's last key.
        self.after_colon &= byte != b'}';
        match byte {
            b'"' => self.string = Some(OpenString::default()),
            b'{' if self.dropped_depth > 0 => self.dropped_depth += 1,
            b'}' if self.dropped_depth > 0 => self.dropped_depth -= 1,
            b'{' => {
                self.innermost = Container::Other;
                match &self.key[..] {
                    _ if !self.after_colon => {}
                    b"fieldsV1" => {
                        output.push(b'}');
                        self.dropped_depth = 1;
                    }
                    b"metadata" => self.innermost = Container::Metadata,
                    b"annotations" | b"data" | b"volumeAttributes" | b"options" | b"parameters" => {
                        self.innermost = Container::Text
                    }
                    _ => {}
                }
                self.after_colon = false;
            }
            b'}' => self.innermost = Container::Other,
            b':' => self.after_colon = true,
            b',' | b'[' => self.after_colon = false,
            _ => {}
        }
    }

    /// Reads up to the end of the open string or of `input`, and returns the rest of `input`.
    fn read_string<'a>(&mut self, input: &'a [u8], output: &mut Vec<u8>) -> &'a [u8] {
        let mut string = self.string.take().unwrap_or_default();
        let end = input.iter().position(|byte| {
            let is_escaped = std::mem::take(&mut string.after_backslash);
            string.after_backslash = *byte == b'\\' && !is_escaped;
            *byte == b'"' && !is_escaped
        });

        let is_kept = self.dropped_depth == 0;
        if is_kept {
            string.held.extend_from_slice(&input[..end.unwrap_or(input.len())]);
            string.is_too_long |= string.held.len() > MAX_INSPECTED_STRING;
            if string.is_too_long {
                output.append(&mut string.held);
            }
        }

        let Some(end) = end else {
            self.string = Some(string);
            return &[];
        };
        if is_kept {
            self.finish_string(string.held, output);
            output.push(b'"');
        }
        &input[end + 1..]
    }

    fn finish_string(&mut self, text: Vec<u8>, output: &mut Vec<u8>) {
        if !self.after_colon {
            output.extend_from_slice(&text);
            self.key = text;
            return;
        }

        let is_time = self.innermost != Container::Text && is_time_field(&self.key);
        if is_time && let Some(replacement) = nearest_in_range(&text) {
            self.report(&text);
            return output.extend_from_slice(replacement);
        }

        output.extend_from_slice(&text);
        match (self.innermost, &self.key[..]) {
            (Container::Metadata, b"name") => {
                (self.name, self.has_logged_object) = (text, false);
                self.namespace.clear();
            }
            (Container::Metadata, b"namespace") => self.namespace = text,
            _ => {}
        }
    }

    fn report(&mut self, time: &[u8]) {
        UNREADABLE_FIELDS.inc();
        // One object can have thousands of conditions.
        if !std::mem::replace(&mut self.has_logged_object, true) {
            let [namespace, name, field, value] =
                [&self.namespace[..], &self.name, &self.key, time].map(String::from_utf8_lossy);
            warn!(%namespace, %name, %field, %value, "an object has a time that is out of range");
        }
    }
}

/// Kubernetes' API conventions name the fields that hold times in this way. A test checks it against the schemas.
fn is_time_field(key: &[u8]) -> bool {
    key.starts_with(b"time") || [&b"Time"[..], b"Timestamp", b"At"].iter().any(|suffix| key.ends_with(suffix))
}

/// The time to read in place of `time`, if that is out of range. Go writes UTC, with a year of at least four digits.
fn nearest_in_range(time: &[u8]) -> Option<&'static [u8]> {
    // The value of a label or a selector can have no colon, so it is never taken for a time.
    if !time.contains(&b':') {
        return None;
    }
    match time {
        [b'0'..=b'8', _, _, _, b'-', ..] => None,
        [b'-', .., b'Z'] => Some(EARLIEST),
        [b'0'..=b'9', .., b'Z'] => Some(LATEST),
        _ => None,
    }
}

#[cfg(test)]
mod tests;
