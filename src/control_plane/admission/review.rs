//! The AdmissionReview format: the request that kube-apiserver sends, and the response to it.
//!
//! A webhook delays every write that it reviews. So these types, and each webhook's type for its object, declare only
//! the fields that are used, and the parser skips the rest without allocating.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::k8s::StatusError;
use crate::web::check_depth;

const API_VERSION: &str = "admission.k8s.io/v1";

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct RequestReview<K> {
    api_version: String,
    request: Request<K>,
}

/// An `AdmissionRequest` for an object of type `K`.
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
    /// `None` for a delete.
    pub object: Option<K>,
    /// `None` for a create.
    pub old_object: Option<K>,
}

impl<K: DeserializeOwned> Request<K> {
    /// Parses the body of a webhook call. Fails with 400 unless it is an AdmissionReview.
    pub fn parse(body: &[u8]) -> Result<Self, StatusError> {
        check_depth(body)?;
        let malformed = |cause: String| {
            StatusError::new(400, format!("the body is not an AdmissionReview of {API_VERSION}: {cause:.300}"))
        };

        // Validating the whole body as UTF-8 is cheaper than letting the parser validate each string in it.
        let text = str::from_utf8(body).map_err(|error| malformed(error.to_string()))?;
        let review: RequestReview<K> = serde_json::from_str(text).map_err(|error| malformed(error.to_string()))?;
        if review.api_version != API_VERSION {
            return Err(malformed(format!("its apiVersion is {:?}", format!("{:.100}", review.api_version))));
        }
        Ok(review.request)
    }
}

/// One operation of a JSON Patch.
#[derive(Serialize)]
pub struct PatchOperation {
    op: &'static str,
    path: String,
    value: Value,
}

impl PatchOperation {
    /// Sets the field at `path`, whether or not it exists.
    pub fn add(path: String, value: Value) -> Self {
        Self { op: "add", path, value }
    }
}

/// A webhook's decision. The default allows the write unchanged.
#[derive(Default)]
pub struct Verdict {
    /// If set, the write is denied with this message.
    pub denial: Option<String>,
    /// Shown to the client, whether or not the write is allowed.
    pub warnings: Vec<String>,
    pub patch: Vec<PatchOperation>,
}

/// The AdmissionReview that a webhook responds with.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ResponseReview {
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
    /// The value of the label `verdict` in `holdfast_admission_reviews_total`.
    pub fn metric_label(&self) -> &'static str {
        if self.denial.is_some() {
            "denied"
        } else if !self.patch.is_empty() {
            "patched"
        } else if !self.warnings.is_empty() {
            "warned"
        } else {
            "allowed"
        }
    }

    /// The response to the request with this `uid`.
    pub fn into_review(self, uid: String) -> ResponseReview {
        let has_patch = !self.patch.is_empty();
        let encode_patch = || BASE64_STANDARD.encode(serde_json::to_vec(&self.patch).expect("plain JSON"));

        let response = Response {
            uid,
            allowed: self.denial.is_none(),
            warnings: self.warnings,
            patch: has_patch.then(encode_patch),
            patch_type: has_patch.then_some("JSONPatch"),
            status: self.denial.map(|message| json!({"code": 400, "message": message})),
        };
        ResponseReview { api_version: API_VERSION, kind: "AdmissionReview", response }
    }
}
