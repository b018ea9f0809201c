//! Checks the Secret of `--image-pull-secret`, so that a mistake is reported at once and not as a pull that fails.

use anyhow::{bail, ensure};
use k8s_openapi::api::core::v1::Secret;
use kube::{Api, Client};

use super::Choices;
use crate::keys::NAMESPACE;
use crate::parse;

const REGISTRY_TYPES: [&str; 2] = ["kubernetes.io/dockerconfigjson", "kubernetes.io/dockercfg"];

pub async fn check(client: &Client, choices: &Choices) -> anyhow::Result<()> {
    // An invalid name is reported with the other settings.
    let name = choices.image_pull_secret.as_deref().map(str::trim).filter(|name| parse::is_object_name(name));
    let Some(name) = name else { return Ok(()) };

    let create = format!(
        "kubectl -n {NAMESPACE} create secret docker-registry {name} --docker-server REGISTRY --docker-username USER \
         --docker-password PASSWORD"
    );
    let Some(secret) = Api::<Secret>::namespaced(client.clone(), NAMESPACE).get_opt(name).await? else {
        bail!("there is no Secret {name} in {NAMESPACE}; create that namespace if it is missing, and run {create}");
    };

    let secret_type = secret.type_.unwrap_or_default();
    ensure!(
        REGISTRY_TYPES.contains(&secret_type.as_str()),
        "the Secret {name} has the type {secret_type}, which a kubelet does not pull with; delete it, and run {create}"
    );
    Ok(())
}
