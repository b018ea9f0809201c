//! Whether the servers' account has what the shipped roles give it.

use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::authorization::v1::{ResourceAttributes, SubjectAccessReview, SubjectAccessReviewSpec};
use k8s_openapi::api::rbac::v1::PolicyRule;
use kube::Api;
use kube::api::PostParams;

use super::{Facts, Problems, REINSTALL, failed, some_of};
use crate::install::render;
use crate::keys::{self, object::SERVER};

pub async fn check(facts: &Facts) -> Problems {
    // From a role of Kubernetes' own, which the manifests only bind.
    let front_proxy = ResourceAttributes {
        namespace: Some("kube-system".into()),
        name: Some("extension-apiserver-authentication".into()),
        ..right("", "configmaps", "list")
    };
    let mut needs = vec![front_proxy];
    for role in render::everything()?.iter().filter(|object| object.kind().ends_with("Role") && object.name() == SERVER)
    {
        for rule in serde_json::from_value::<Vec<PolicyRule>>(role.0["rules"].clone())? {
            let (group, name) =
                (rule.api_groups.unwrap_or_default().concat(), rule.resource_names.and_then(|mut names| names.pop()));
            for resource in rule.resources.iter().flatten() {
                needs.extend(rule.verbs.iter().map(|verb| ResourceAttributes {
                    namespace: role.namespace().map(Into::into),
                    name: name.clone(),
                    ..right(&group, resource, verb)
                }));
            }
        }
    }
    let lacking: Vec<_> = stream::iter(needs).map(|need| lack(facts, need)).buffered(8).try_collect().await?;
    Ok(Vec::from_iter(
        some_of(lacking.into_iter().flatten()).map(|rights| failed(format!("the servers may not {rights}"), REINSTALL)),
    ))
}

fn right(group: &str, resource: &str, verb: &str) -> ResourceAttributes {
    let (resource, subresource) = resource.split_once('/').unwrap_or((resource, ""));
    let [group, resource, subresource, verb] = [group, resource, subresource, verb].map(|text| Some(text.into()));
    ResourceAttributes { group, resource, subresource, verb, ..Default::default() }
}

/// The right in words, if it is lacking.
async fn lack(facts: &Facts, need: ResourceAttributes) -> kube::Result<Option<String>> {
    let [verb, resource, subresource] =
        [&need.verb, &need.resource, &need.subresource].map(|part| part.clone().unwrap_or_default());
    let place = need.namespace.as_ref().map(|namespace| format!(" in {namespace}")).unwrap_or_default();
    let words = format!("{verb} {}{place}", format!("{resource}/{subresource}").trim_end_matches('/'));
    let spec = SubjectAccessReviewSpec {
        user: Some(format!("system:serviceaccount:{}:{SERVER}", keys::NAMESPACE)),
        groups: Some(vec!["system:serviceaccounts".into(), format!("system:serviceaccounts:{}", keys::NAMESPACE)]),
        resource_attributes: Some(need),
        ..Default::default()
    };
    let review = SubjectAccessReview { spec, ..Default::default() };
    let review = Api::all(facts.client.clone()).create(&PostParams::default(), &review).await?;
    Ok(review.status.is_none_or(|status| !status.allowed).then_some(words))
}
