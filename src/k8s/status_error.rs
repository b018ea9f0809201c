//! The error that Holdfast's own APIs return.
//!
//! It is an HTTP status code with a message. HTTP callers receive it as a Kubernetes `Status`, which kubectl and client
//! libraries understand.

use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{describe_error, status_code};

/// A rejected or failed request. Servers also send it to agents through the tunnel, so its field names must not change.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StatusError {
    /// The HTTP status code. Callers decide by this, never by the message.
    pub code: u16,
    pub message: String,
}

impl StatusError {
    pub fn new(code: u16, message: impl Into<String>) -> Self {
        Self { code, message: message.into() }
    }

    /// Whether the same request may succeed later, without anybody changing the cluster.
    pub fn is_temporary(&self) -> bool {
        self.code >= 500 || self.code == 429
    }

    /// The error as a Kubernetes `Status` object.
    pub fn to_status(&self) -> Value {
        json!({
            "apiVersion": "v1",
            "kind": "Status",
            "metadata": {},
            "status": "Failure",
            "code": self.code,
            "reason": self.reason(),
            "message": self.message,
        })
    }

    /// The `StatusReason` that Kubernetes pairs with the code.
    fn reason(&self) -> &'static str {
        match self.code {
            400 => "BadRequest",
            401 => "Unauthorized",
            403 => "Forbidden",
            404 => "NotFound",
            405 => "MethodNotAllowed",
            406 => "NotAcceptable",
            408 | 504 => "Timeout",
            409 => "Conflict",
            410 => "Expired",
            413 => "RequestEntityTooLarge",
            415 => "UnsupportedMediaType",
            422 => "Invalid",
            429 => "TooManyRequests",
            503 => "ServiceUnavailable",
            _ => "InternalError",
        }
    }
}

impl fmt::Display for StatusError {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl From<kube::Error> for StatusError {
    fn from(error: kube::Error) -> Self {
        let code = match status_code(&error) {
            // These are about Holdfast's own service account. Passing them on would blame the caller's credentials.
            Some(401 | 403) => 500,
            Some(code) => code,
            None => 503,
        };
        Self::new(code, describe_error(error))
    }
}
