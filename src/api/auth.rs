//! Who calls, and whether they may.

use std::collections::BTreeMap;

use actix_web::HttpRequest;
use k8s_openapi::api::authorization::v1::{ResourceAttributes, SubjectAccessReview, SubjectAccessReviewSpec};
use kube::api::PostParams;
use kube::{Api, Client};
use percent_encoding::percent_decode_str;

use super::Call;
use crate::cluster::Refusal;
use crate::keys;
use crate::pki::{Chain, ClusterTrust};

pub(super) struct User {
    pub name: String,
    uid: Option<String>,
    groups: Vec<String>,
    extra: BTreeMap<String, Vec<String>>,
}

impl User {
    /// Believes the headers only from kube-apiserver's front proxy.
    pub fn of(request: &HttpRequest, trust: &ClusterTrust) -> Result<Self, Refusal> {
        let stranger = |cause: String| Refusal::new(401, format!("call this API through kube-apiserver: {cause}"));
        let roots =
            trust.front_proxy.as_ref().ok_or_else(|| stranger("it has no --requestheader-client-ca-file".into()))?;
        let chain = request.conn_data::<Chain>().map_or(&[][..], Vec::as_slice);
        let proxy = roots.verify_client(chain).map_err(|error| stranger(error.to_string()))?.common_name;
        if !trust.proxy_names.is_empty() && !trust.proxy_names.contains(&proxy) {
            return Err(stranger(format!("{proxy:?} is not among its --requestheader-allowed-names")));
        }

        let text =
            |value: &actix_web::http::header::HeaderValue| String::from_utf8_lossy(value.as_bytes()).into_owned();
        let values = |names: &[String]| -> Vec<String> {
            names
                .iter()
                .flat_map(|name| request.headers().get_all(name.trim()))
                .map(text)
                .filter(|value| !value.is_empty())
                .collect()
        };
        let mut extra = BTreeMap::<_, Vec<_>>::new();
        for prefix in trust.extra_prefixes.iter().map(|prefix| prefix.trim().to_ascii_lowercase()) {
            for (name, value) in request.headers() {
                if let Some(key) = name.as_str().strip_prefix(&prefix) {
                    extra
                        .entry(percent_decode_str(key).decode_utf8_lossy().into_owned())
                        .or_default()
                        .push(text(value));
                }
            }
        }
        let name = values(&trust.user_headers).into_iter().next().ok_or_else(|| stranger("no user is named".into()))?;
        Ok(Self {
            name,
            uid: values(&trust.uid_headers).into_iter().next(),
            groups: values(&trust.group_headers),
            extra,
        })
    }

    pub async fn authorize(&self, client: &Client, call: &Call, verb: &str) -> Result<(), Refusal> {
        // As kube-apiserver does, so that a role with `resourceNames` can watch that one object.
        let mut fields = call.parameter("fieldSelector").unwrap_or_default().split(',');
        let selected =
            fields.find_map(|field| field.strip_prefix("metadata.name=")).map(|name| name.trim_start_matches('='));
        let attributes = ResourceAttributes {
            group: Some(keys::GROUP.into()),
            version: Some("v1".into()),
            resource: Some(call.resource.into()),
            subresource: Some(call.subresource.clone()),
            namespace: Some(call.namespace.clone()),
            name: Some(selected.filter(|_| call.name.is_empty()).unwrap_or(&call.name).into()),
            verb: Some(verb.into()),
            ..Default::default()
        };
        let spec = SubjectAccessReviewSpec {
            user: Some(self.name.clone()),
            uid: self.uid.clone(),
            groups: Some(self.groups.clone()),
            extra: Some(self.extra.clone()),
            resource_attributes: Some(attributes),
            ..Default::default()
        };
        let review = SubjectAccessReview { spec, ..Default::default() };
        if Api::all(client.clone())
            .create(&PostParams::default(), &review)
            .await?
            .status
            .is_some_and(|status| status.allowed)
        {
            return Ok(());
        }
        let resource = format!("{}/{}", call.resource, call.subresource);
        let scope = if call.namespace.is_empty() {
            "at the cluster scope".into()
        } else {
            format!("in the namespace {:?}", call.namespace)
        };
        let (user, resource, group) = (&self.name, resource.trim_end_matches('/'), keys::GROUP);
        Err(Refusal::new(
            403,
            format!("user {user:?} cannot {verb} resource {resource:?} in API group {group:?} {scope}"),
        ))
    }
}
