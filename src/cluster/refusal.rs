//! An HTTP status and its explanation, as Kubernetes' APIs refuse a call.

use serde::{Deserialize, Serialize};

use super::{describe, refusal_code};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Refusal {
    pub code: u16,
    pub message: String,
}

impl Refusal {
    pub fn new(code: u16, message: impl Into<String>) -> Self {
        Self { code, message: message.into() }
    }
}

impl From<kube::Error> for Refusal {
    fn from(error: kube::Error) -> Self {
        // The API server's 401 or 403 is about Holdfast's own account, not the caller's.
        let code = refusal_code(&error).map_or(503, |code| if matches!(code, 401 | 403) { 500 } else { code });
        Self::new(code, describe(error))
    }
}
