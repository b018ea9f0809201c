//! Certificates with no set-up: the replicas share a CA in a Secret, and each issues its own certificate from it.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use jiff::Timestamp;
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use kube::api::{ObjectMeta, PostParams};
use kube::{Api, Client};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tracing::{info, warn};

use super::authority::Authority;
use super::{Credentials, Identity, Lifetimes};
use crate::cluster::{Backoff, watch_one};
use crate::keys::{self, object::CA_SECRET};

/// Timers stand still while a machine sleeps, so a long wait is cut into short ones.
const LONGEST_SLEEP: Duration = Duration::from_secs(60);

/// Returns once there is a certificate. `hosts` are further names for it.
pub async fn from_secret(
    tasks: &mut JoinSet<()>,
    client: &Client,
    lifetimes: Lifetimes,
    mut hosts: watch::Receiver<Vec<String>>,
) -> Credentials {
    let api = Api::<Secret>::namespaced(client.clone(), keys::NAMESPACE);
    let mut stored = watch_one(tasks, api.clone(), CA_SECRET).await;
    let mut renewer = Renewer { api, lifetimes, authority: None, hosts: Vec::new(), due: Timestamp::MIN };
    let mut backoff = Backoff::default();
    let (sender, credentials) = loop {
        let names = hosts.borrow_and_update().clone();
        match renewer.step(names).await {
            Ok(Some(identity)) => break watch::channel(identity),
            Ok(None) => {}
            Err(error) => warn!(error = format!("{error:#}"), "cannot get a certificate; retrying"),
        }
        backoff.pause().await;
    };
    tasks.spawn(async move {
        loop {
            tokio::select! {
                _ = stored.changed() => {}
                _ = hosts.changed() => {}
                () = renewer.wait_until_due() => {}
            }
            let names = hosts.borrow_and_update().clone();
            match renewer.step(names).await {
                Ok(renewed) => {
                    backoff.reset();
                    if let Some(identity) = renewed {
                        sender.send_replace(identity);
                    }
                }
                Err(error) => {
                    warn!(error = format!("{error:#}"), "cannot renew the certificate; retrying");
                    backoff.pause().await;
                    stored.mark_changed();
                }
            }
        }
    });
    credentials
}

struct Renewer {
    api: Api<Secret>,
    lifetimes: Lifetimes,
    /// What the certificate in force was issued from and for.
    authority: Option<Authority>,
    hosts: Vec<String>,
    due: Timestamp,
}

impl Renewer {
    async fn wait_until_due(&self) {
        while let Ok(left) = Duration::try_from(self.due.duration_since(Timestamp::now())) {
            tokio::time::sleep(left.min(LONGEST_SLEEP)).await;
        }
    }

    /// A new identity, if one is needed.
    async fn step(&mut self, hosts: Vec<String>) -> anyhow::Result<Option<Arc<Identity>>> {
        let now = Timestamp::now();
        let authority = self.agree(now).await?;
        if self.authority.as_ref() == Some(&authority) && self.hosts == hosts && now < self.due {
            return Ok(None);
        }
        let (identity, again) = authority.issue(&hosts, self.lifetimes.certificate, now)?;
        info!(?hosts, "issued a serving certificate");
        self.due = again.min(authority.renewal()?);
        (self.authority, self.hosts) = (Some(authority), hosts);
        Ok(Some(identity))
    }

    /// The stored CA, made or renewed first if need be. Of replicas that race, the first write wins.
    async fn agree(&self, now: Timestamp) -> anyhow::Result<Authority> {
        let params = PostParams::default();
        let written = match self.api.get_opt(CA_SECRET).await? {
            // The CA in memory vouches for the new one, so deleting the Secret is a safe way to renew it.
            None => {
                let metadata = ObjectMeta { name: Some(CA_SECRET.into()), ..Default::default() };
                let authority = Authority::new(self.authority.as_ref(), self.lifetimes.ca, now)?;
                self.api.create(&params, &store(authority, metadata)).await
            }
            Some(secret) => {
                let current = load(&secret)?;
                if now < current.renewal()? {
                    return Ok(current);
                }
                let authority = Authority::new(Some(&current), self.lifetimes.ca, now)?;
                self.api.replace(CA_SECRET, &params, &store(authority, secret.metadata)).await
            }
        };
        match written {
            Err(error) if crate::cluster::refusal_code(&error) == Some(409) => load(&self.api.get(CA_SECRET).await?),
            written => load(&written?),
        }
    }
}

const ENTRIES: [&str; 4] = ["ca.crt", "ca.key", "previous.crt", "links.crt"];

fn store(authority: Authority, metadata: ObjectMeta) -> Secret {
    let values = [authority.certificate, authority.key, authority.previous, authority.links];
    let data = ENTRIES.into_iter().zip(values).map(|(key, pem)| (key.to_owned(), ByteString(pem.into_bytes())));
    Secret { metadata, data: Some(data.collect()), ..Default::default() }
}

fn load(secret: &Secret) -> anyhow::Result<Authority> {
    let [certificate, key, previous, links] = ENTRIES.map(|entry| {
        let value = secret.data.as_ref().and_then(|data| data.get(entry));
        value.map(|pem| String::from_utf8_lossy(&pem.0).into_owned()).unwrap_or_default()
    });
    let authority = Authority { certificate, key, previous, links };
    authority.renewal().with_context(|| {
        format!("Secret {}/{CA_SECRET} has no usable ca.crt; delete it to have a new CA made", keys::NAMESPACE)
    })?;
    Ok(authority)
}
