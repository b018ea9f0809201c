//! Keeps every `caBundle`, and the ConfigMap from which agents learn where to dial and whom to trust, current.

use k8s_openapi::ByteString;
use k8s_openapi::api::admissionregistration::v1::{MutatingWebhookConfiguration, ValidatingWebhookConfiguration};
use k8s_openapi::api::core::v1::ConfigMap;
use k8s_openapi::kube_aggregator::pkg::apis::apiregistration::v1::APIService;
use kube::api::{Patch, PatchParams};
use kube::{Api, Client, Resource};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tracing::{info, warn};

use crate::cluster::{Backoff, describe, own_patch, watch_one};
use crate::keys::{self, entry, object};
use crate::pki::Credentials;
use crate::tunnel::Address;

#[derive(Clone)]
struct Sources {
    credentials: Credentials,
    addresses: watch::Receiver<Vec<Address>>,
}

pub async fn run(client: Client, credentials: Credentials, addresses: watch::Receiver<Vec<Address>>) {
    let sources = Sources { credentials, addresses };
    tokio::join!(
        keep(Api::<MutatingWebhookConfiguration>::all(client.clone()), object::WEBHOOKS, sources.clone(), webhooks),
        keep(Api::<ValidatingWebhookConfiguration>::all(client.clone()), object::WEBHOOKS, sources.clone(), webhooks),
        keep(Api::<APIService>::all(client.clone()), object::API_SERVICE, sources.clone(), api_service),
        keep(Api::<ConfigMap>::namespaced(client, keys::NAMESPACE), object::CONNECTION, sources, connection),
    );
}

/// Applies what `correct` finds lacking in the object, which is `null` while absent, whenever anything changes.
async fn keep<K>(
    api: Api<K>,
    name: &str,
    mut sources: Sources,
    correct: fn(&Value, &str, &[Address]) -> Option<Patch<Value>>,
) where
    K: Resource<DynamicType = ()> + Clone + std::fmt::Debug + Serialize + DeserializeOwned + Send + Sync + 'static,
{
    let mut tasks = JoinSet::new();
    let mut object = watch_one(&mut tasks, api.clone(), name).await;
    let mut backoff = Backoff::default();
    loop {
        let current = json!(*object.borrow_and_update());
        let patch =
            correct(&current, &sources.credentials.borrow_and_update().bundle, &sources.addresses.borrow_and_update());
        if let Some(patch) = patch {
            let params = PatchParams { force: matches!(patch, Patch::Apply(_)), ..own_patch() };
            if let Err(error) = api.patch(name, &params, &patch).await {
                warn!(kind = %K::kind(&()), name, error = describe(error), "cannot publish the CA; retrying");
                backoff.pause().await;
                continue;
            }
            info!(kind = %K::kind(&()), name, "published the CA");
            backoff.reset();
        }
        tokio::select! {
            _ = object.changed() => {}
            _ = sources.credentials.changed() => {}
            _ = sources.addresses.changed() => {}
        }
    }
}

fn webhooks(current: &Value, bundle: &str, _: &[Address]) -> Option<Patch<Value>> {
    let bundle = json!(ByteString(bundle.into()));
    let stale = current["webhooks"].as_array()?.iter().filter(|webhook| webhook["clientConfig"]["caBundle"] != bundle);
    let stale: Vec<_> =
        stale.map(|webhook| json!({"name": webhook["name"], "clientConfig": {"caBundle": bundle}})).collect();
    (!stale.is_empty()).then(|| Patch::Strategic(json!({"webhooks": stale})))
}

fn api_service(current: &Value, bundle: &str, _: &[Address]) -> Option<Patch<Value>> {
    let bundle = json!(ByteString(bundle.into()));
    (current.get("spec")?["caBundle"] != bundle).then(|| Patch::Merge(json!({"spec": {"caBundle": bundle}})))
}

fn connection(current: &Value, bundle: &str, addresses: &[Address]) -> Option<Patch<Value>> {
    let data = json!({entry::CA: bundle, entry::TUNNEL_ADDRESS: Address::join(addresses)});
    let is_stale = [entry::CA, entry::TUNNEL_ADDRESS].iter().any(|key| current["data"][key] != data[key]);
    is_stale.then(|| {
        Patch::Apply(
            json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": object::CONNECTION}, "data": data}),
        )
    })
}
