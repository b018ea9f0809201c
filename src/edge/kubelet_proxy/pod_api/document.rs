//! Stores a single response for the caller's account, and replays it while kube-apiserver cannot answer.
//!
//! A 403 and a 404 are stored too. They replace what the account may no longer have, and many clients expect them when
//! they look for an optional API.

use http::header::CONTENT_TYPE;
use http::{Response, StatusCode};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::handler::{Answer, Call, get_as, is_temporary_failure};
use super::request::Target;
use super::{PodApi, quota};
use crate::disk;
use crate::edge::kubelet_proxy::handler::MAX_OBJECT_SIZE;
use crate::edge::kubelet_proxy::response::{self, Body};
use crate::edge::kubelet_proxy::upstream::TooLarge;
use crate::edge::store::Origin;
use crate::edge::store::key::CacheKey;

/// The one object of a document's collection in the store.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Document {
    code: u16,
    content_type: String,
    body: String,
}

impl PodApi {
    pub(super) async fn get_document(&self, call: &Call<'_>, target: &Target) -> anyhow::Result<Answer> {
        let key = quota::key_for(call.caller, target);
        let fetched = self.fetch_document(call, target, &key).await;

        let fetched = match fetched {
            Ok(response) if !is_temporary_failure(response.status()) => return Ok(Answer::Cloud(response)),
            Err(error) if error.is::<TooLarge>() => return Ok(Answer::Forward),
            failure => failure,
        };
        match self.stored_document(key).await {
            Some(response) => Ok(Answer::Disk(response)),
            None => fetched.map(Answer::Cloud),
        }
    }

    async fn fetch_document(&self, call: &Call<'_>, target: &Target, key: &CacheKey) -> anyhow::Result<Response<Body>> {
        let request = get_as(call.token, &target.with_parameters(&[]), &target.accept)?;
        let (head, body) = self.upstream.send_promptly(&None, request).await?.into_parts();
        let _buffer = call.limits.buffers.acquire().await?;
        let body = self.upstream.read_body(body, MAX_OBJECT_SIZE).await?;

        if matches!(head.status, StatusCode::OK | StatusCode::FORBIDDEN | StatusCode::NOT_FOUND)
            && let Some(Ok(content_type)) = head.headers.get(CONTENT_TYPE).map(|value| value.to_str())
            && let Ok(text) = str::from_utf8(&body)
        {
            let mut document =
                json!(Document { code: head.status.as_u16(), content_type: content_type.into(), body: text.into() });
            document["metadata"] = json!({"name": "response"});
            self.store.replace(key, [document], Origin::SingleObject);
            self.enforce_disk_quota(key);
        }
        Ok(Response::from_parts(head, response::full_body(body)))
    }

    async fn stored_document(&self, key: CacheKey) -> Option<Response<Body>> {
        let store = self.store.clone();
        let stored = disk::run_blocking(move || Ok(store.read(&key))).await.ok()??;
        let document: Document = serde_json::from_slice(stored.objects.first()?).ok()?;

        let response = Response::builder().status(document.code).header(CONTENT_TYPE, document.content_type);
        response.body(response::full_body(document.body)).ok()
    }
}
