//! The NodePorts that Services have lately given up, in one ConfigMap that every replica reads live.
//!
//! Anyone who can reach a webhook can send it a review, so what is stored comes from the API server and never from one.

use std::collections::{BTreeMap, BTreeSet};

use futures::{StreamExt, TryStreamExt, stream};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::{ConfigMap, Service};
use kube::api::{Patch, PatchParams, PostParams};
use kube::{Api, Client};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{Kept, Spec};
use crate::cluster::refusal_code;
use crate::keys::{self, object::NODE_PORTS};

const PROBES_AT_A_TIME: usize = 8;

pub struct Memory {
    pub client: Client,
    /// How long ports are remembered.
    pub span: SignedDuration,
}

/// The value of the key `NAMESPACE.NAME`.
#[derive(Serialize, Deserialize)]
struct Entry {
    format: u32,
    at: Timestamp,
    spec: Spec,
}

/// What a Service can have back, and the numbers that it cannot.
#[derive(Default)]
pub struct Recalled {
    pub free: Vec<Kept>,
    pub taken: BTreeSet<i32>,
}

impl Memory {
    fn store(&self) -> Api<ConfigMap> {
        Api::namespaced(self.client.clone(), keys::NAMESPACE)
    }

    async fn entries(&self) -> kube::Result<Option<BTreeMap<String, String>>> {
        Ok(self.store().get_opt(NODE_PORTS).await?.map(|stored| stored.data.unwrap_or_default()))
    }

    fn fresh(&self, text: &str) -> Option<Spec> {
        let entry: Entry = serde_json::from_str(text).ok()?;
        (Timestamp::now().duration_since(entry.at) < self.span).then_some(entry.spec)
    }

    async fn service(&self, namespace: &str, name: &str) -> kube::Result<Option<Service>> {
        Api::namespaced(self.client.clone(), namespace).get_opt(name).await
    }

    /// Notes the ports that the Service has now, and drops the entries that have expired.
    pub async fn note(&self, namespace: &str, name: &str) -> anyhow::Result<()> {
        let (service, entries) = tokio::try_join!(self.service(namespace, name), self.entries())?;
        let Some(spec) = service.and_then(|service| service.spec) else { return Ok(()) };
        let entry = Entry { format: 1, at: Timestamp::now(), spec: serde_json::from_value(json!(spec))? };
        if entries.is_none() {
            let empty = json!({"metadata": {"name": NODE_PORTS, "labels": {keys::label::NAME: "holdfast"}}});
            match self.store().create(&PostParams::default(), &serde_json::from_value(empty)?).await {
                Err(error) if refusal_code(&error) != Some(409) => return Err(error.into()),
                _ => {}
            }
        }
        let expired = entries.into_iter().flatten().filter(|(_, text)| self.fresh(text).is_none());
        let mut data: BTreeMap<_, _> = expired.map(|(key, _)| (key, None)).collect();
        data.insert(format!("{namespace}.{name}"), Some(json!(entry).to_string()));
        self.store().patch(NODE_PORTS, &PatchParams::default(), &Patch::Merge(json!({"data": data}))).await?;
        Ok(())
    }

    /// `old` is `None` for a Service that is being created.
    pub async fn recall(
        &self,
        namespace: &str,
        name: &str,
        old: Option<&Spec>,
        new: &Spec,
    ) -> anyhow::Result<Recalled> {
        let entries = self.entries().await?.unwrap_or_default();
        let remembered = entries.get(&format!("{namespace}.{name}")).and_then(|text| self.fresh(text));
        let mut free = remembered.map(|remembered| super::give_back(&remembered, old, new)).unwrap_or_default();
        // A port that is taken would hide that the Service itself exists.
        if free.is_empty() || (old.is_none() && self.service(namespace, name).await?.is_some()) {
            return Ok(Recalled::default());
        }
        let (numbers, mut taken) = (free.iter().map(Kept::node_port).collect(), BTreeSet::new());
        if !self.are_free(&numbers).await? {
            let probe = async |number| anyhow::Ok((!self.are_free(&[number].into()).await?).then_some(number));
            let probes = stream::iter(numbers).map(probe).buffer_unordered(PROBES_AT_A_TIME);
            taken = probes.try_collect::<Vec<_>>().await?.into_iter().flatten().collect();
        }
        free.retain(|kept| !taken.contains(&kept.node_port()));
        Ok(Recalled { free, taken })
    }

    /// Asks the allocator itself, by a dry run, since a cache may still show the Service that has just gone.
    async fn are_free(&self, numbers: &BTreeSet<i32>) -> anyhow::Result<bool> {
        let ports =
            numbers.iter().map(|number| json!({"name": format!("p{number}"), "port": number, "nodePort": number}));
        let spec = json!({"type": "NodePort", "ports": ports.collect::<Vec<_>>()});
        let probe = serde_json::from_value(json!({"metadata": {"name": "holdfast-probe"}, "spec": spec}))?;
        let services = Api::<Service>::namespaced(self.client.clone(), keys::NAMESPACE);
        match services.create(&PostParams { dry_run: true, ..Default::default() }, &probe).await {
            Err(error) if refusal_code(&error) == Some(422) => Ok(false),
            created => Ok(created.map(|_| true)?),
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn format_1_opens() {
        let stored = r#"{"format":1,"at":"2026-01-01T00:00:00Z","spec":{"type":"NodePort","ports":[{"port":80,"nodePort":30001}]}}"#;
        let entry: super::Entry = serde_json::from_str(stored).unwrap();
        assert_eq!(entry.spec.ports()[0].node_port, Some(30001));
    }
}
