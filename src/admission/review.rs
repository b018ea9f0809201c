//! An AdmissionReview, read only as far as the webhooks need, and the answer to it.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::cluster::Refusal;
use crate::upgrade::policy::Annotations;
use crate::web::check_depth;

const VERSION: &str = "admission.k8s.io/v1";

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Review<K> {
    api_version: String,
    request: Request<K>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Request<K> {
    pub uid: String,
    #[serde(default)]
    pub namespace: String,
    #[serde(default)]
    pub name: String,
    #[serde(default)]
    pub dry_run: bool,
    pub object: Option<K>,
    pub old_object: Option<K>,
}

#[derive(Default, Deserialize)]
pub struct Metadata {
    pub name: Option<String>,
    pub annotations: Option<Annotations>,
    pub labels: Option<Annotations>,
}

impl<K: DeserializeOwned> Request<K> {
    pub fn read(body: &[u8]) -> Result<Self, Refusal> {
        check_depth(body)?;
        let malformed =
            |cause: String| Refusal::new(400, format!("the body is not an AdmissionReview of {VERSION}: {cause:.300}"));
        // Checking the text once is cheaper than checking each string in it.
        let text = str::from_utf8(body).map_err(|error| malformed(error.to_string()))?;
        let review: Review<K> = serde_json::from_str(text).map_err(|error| malformed(error.to_string()))?;
        if review.api_version != VERSION {
            return Err(malformed(format!("its apiVersion is {:?}", review.api_version)));
        }
        Ok(review.request)
    }
}

/// Of a JSON Patch.
#[derive(Serialize)]
pub struct Operation {
    op: &'static str,
    path: String,
    value: Value,
}

impl Operation {
    pub fn add(path: String, value: Value) -> Self {
        Self { op: "add", path, value }
    }
}

#[derive(Default)]
pub struct Verdict {
    pub denial: Option<String>,
    pub warnings: Vec<String>,
    pub patch: Vec<Operation>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Answer {
    api_version: &'static str,
    kind: &'static str,
    response: Response,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Response {
    uid: String,
    allowed: bool,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    warnings: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    patch: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    patch_type: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    status: Option<Value>,
}

impl Verdict {
    /// For the metric.
    pub fn label(&self) -> &'static str {
        match self {
            Self { denial: Some(_), .. } => "denied",
            Self { patch, .. } if !patch.is_empty() => "patched",
            Self { warnings, .. } if !warnings.is_empty() => "warned",
            _ => "allowed",
        }
    }

    pub fn answer(self, uid: String) -> Answer {
        let Self { denial, warnings, patch } = self;
        let patch =
            (!patch.is_empty()).then(|| BASE64_STANDARD.encode(serde_json::to_vec(&patch).expect("plain JSON")));
        let (allowed, patch_type) = (denial.is_none(), patch.is_some().then_some("JSONPatch"));
        let status = denial.map(|message| json!({"code": 400, "message": message}));
        let response = Response { uid, allowed, warnings, patch, patch_type, status };
        Answer { api_version: VERSION, kind: "AdmissionReview", response }
    }
}
