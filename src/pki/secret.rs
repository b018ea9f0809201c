//! The default source of certificates, which needs no set-up.
//!
//! The replicas share a CA in a Secret, and each issues its own serving certificate from it. Any replica creates the CA
//! if it is missing and renews it when it is due. If several try at once, the first write wins and the others use it.
//! A running replica also puts its CA back if the Secret is damaged.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use jiff::Timestamp;
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use kube::api::{ObjectMeta, PostParams};
use kube::{Api, Client};
use rustls::pki_types::PrivateKeyDer;
use rustls::pki_types::pem::PemObject;
use rustls::sign::CertifiedKey;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tracing::{info, instrument, warn};

use super::authority::Authority;
use super::{Credentials, Identity, Lifetimes, certificates, tls, validity};
use crate::k8s::{Backoff, status_code, watch_one};
use crate::keys;
use crate::keys::object::CA_SECRET;

/// Timers do not advance while a machine is suspended, so a long wait is split up and checked against the wall clock.
const LONGEST_SLEEP: Duration = Duration::from_secs(60);

/// The fix for a damaged Secret that no running replica restores.
pub const DELETE_CA_SECRET: &str = "restore the Secret from a backup, or delete it to have a new CA created";

// The keys in the Secret.
const CERTIFICATE_KEY: &str = "ca.crt";
const PRIVATE_KEY_KEY: &str = "ca.key";
const PREVIOUS_KEY: &str = "previous.crt";
const CROSS_SIGNED_KEY: &str = "links.crt";

/// Issues this replica's certificate, retrying until it succeeds, and keeps it renewed from a task in `tasks`.
///
/// The certificate is also valid for `hosts`, and is issued again whenever they change.
pub async fn from_secret(
    tasks: &mut JoinSet<()>,
    client: &Client,
    lifetimes: Lifetimes,
    hosts: watch::Receiver<Vec<String>>,
) -> Credentials {
    let api = Api::<Secret>::namespaced(client.clone(), keys::NAMESPACE);
    let secret = watch_one(tasks, api.clone(), CA_SECRET).await;
    let mut renewer = Renewer {
        api,
        lifetimes,
        secret,
        hosts,
        backoff: Backoff::default(),
        issued_by: None,
        issued_for: Vec::new(),
        reissue_at: Timestamp::MIN,
    };

    let (sender, credentials) = watch::channel(renewer.issue_first().await);
    tasks.spawn(renewer.run(sender));
    credentials
}

/// Keeps the shared CA and this replica's certificate up to date.
struct Renewer {
    api: Api<Secret>,
    lifetimes: Lifetimes,
    /// Only a trigger. Each reconcile reads the Secret from the API server.
    secret: watch::Receiver<Option<Arc<Secret>>>,
    hosts: watch::Receiver<Vec<String>>,
    backoff: Backoff,
    /// The CA that issued the certificate in use.
    issued_by: Option<Authority>,
    /// The hosts that the certificate in use is valid for.
    issued_for: Vec<String>,
    reissue_at: Timestamp,
}

impl Renewer {
    async fn issue_first(&mut self) -> Arc<Identity> {
        loop {
            match self.reconcile().await {
                Ok(Some(identity)) => return identity,
                Ok(None) => {}
                Err(error) => warn!(error = format!("{error:#}"), "cannot get a certificate; retrying"),
            }
            self.backoff.sleep().await;
        }
    }

    async fn run(mut self, sender: watch::Sender<Arc<Identity>>) {
        loop {
            tokio::select! {
                _ = self.secret.changed() => {}
                _ = self.hosts.changed() => {}
                () = sleep_until(self.reissue_at) => {}
            }

            match self.reconcile().await {
                Ok(renewed) => {
                    self.backoff.reset();
                    if let Some(identity) = renewed {
                        sender.send_replace(identity);
                    }
                }
                Err(error) => {
                    warn!(error = format!("{error:#}"), "cannot renew the certificate; retrying");
                    self.backoff.sleep().await;
                    // This makes the loop try again without waiting for a real change.
                    self.secret.mark_changed();
                }
            }
        }
    }

    /// Returns a new identity if the CA or the hosts have changed, or if the certificate is due for renewal.
    #[instrument(name = "reconcile_certificate", skip_all, fields(secret = CA_SECRET))]
    async fn reconcile(&mut self) -> anyhow::Result<Option<Arc<Identity>>> {
        let hosts = self.hosts.borrow_and_update().clone();
        let now = Timestamp::now();
        let authority = self.ensure_authority(now).await?;

        let inputs_are_unchanged = self.issued_by.as_ref() == Some(&authority) && self.issued_for == hosts;
        if inputs_are_unchanged && now < self.reissue_at {
            return Ok(None);
        }

        let issued = authority.issue(&hosts, self.lifetimes.certificate, now)?;
        info!(?hosts, "issued a serving certificate");
        self.reissue_at = issued.reissue_at.min(authority.renew_at()?);
        self.issued_by = Some(authority);
        self.issued_for = hosts;
        Ok(Some(issued.identity))
    }

    /// Returns the CA in the Secret, after creating or renewing it if necessary.
    async fn ensure_authority(&self, now: Timestamp) -> anyhow::Result<Authority> {
        let params = PostParams::default();
        let written = match self.api.get_opt(CA_SECRET).await? {
            None => {
                // The CA in memory cross-signs the new one, so deleting the Secret is a safe way to force a renewal.
                let authority = Authority::new(self.issued_by.as_ref(), self.lifetimes.ca, now)?;
                let metadata = ObjectMeta { name: Some(CA_SECRET.into()), ..Default::default() };
                self.api.create(&params, &to_secret(authority, metadata)).await
            }
            Some(secret) => {
                let replacement = match (parse_secret(&secret), &self.issued_by) {
                    (Ok(current), _) if now < current.renew_at()? => return Ok(current),
                    (Ok(current), _) => Authority::new(Some(&current), self.lifetimes.ca, now)?,
                    (Err(error), Some(last_good)) => {
                        warn!(error = format!("{error:#}"), "restoring the CA that is in use");
                        last_good.clone()
                    }
                    // Another replica may still have the CA, so replacing it is left to the operator.
                    (Err(error), None) => return Err(error.context(DELETE_CA_SECRET)),
                };
                self.api.replace(CA_SECRET, &params, &to_secret(replacement, secret.metadata)).await
            }
        };

        let secret = match written {
            Ok(secret) => secret,
            // Another replica wrote first.
            Err(error) if status_code(&error) == Some(409) => self.api.get(CA_SECRET).await?,
            Err(error) => return Err(error.into()),
        };
        parse_secret(&secret)
    }
}

/// Sleeps until the wall clock has passed `deadline`.
async fn sleep_until(deadline: Timestamp) {
    // The conversion fails once the remaining time is negative.
    while let Ok(remaining) = Duration::try_from(deadline.duration_since(Timestamp::now())) {
        tokio::time::sleep(remaining.min(LONGEST_SLEEP)).await;
    }
}

pub(crate) fn to_secret(authority: Authority, metadata: ObjectMeta) -> Secret {
    let entry = |key: &str, pem: String| (key.to_owned(), ByteString(pem.into_bytes()));
    let data = BTreeMap::from([
        entry(CERTIFICATE_KEY, authority.certificate),
        entry(PRIVATE_KEY_KEY, authority.key),
        entry(PREVIOUS_KEY, authority.previous),
        entry(CROSS_SIGNED_KEY, authority.cross_signed),
    ]);
    Secret { metadata, data: Some(data), ..Default::default() }
}

pub(crate) fn parse_secret(secret: &Secret) -> anyhow::Result<Authority> {
    let entry = |key: &str| {
        let value = secret.data.as_ref().and_then(|data| data.get(key));
        value.map(|pem| String::from_utf8_lossy(&pem.0).into_owned()).unwrap_or_default()
    };
    let authority = Authority {
        certificate: entry(CERTIFICATE_KEY),
        key: entry(PRIVATE_KEY_KEY),
        previous: entry(PREVIOUS_KEY),
        cross_signed: entry(CROSS_SIGNED_KEY),
    };

    validate(&authority).with_context(|| format!("the Secret {}/{CA_SECRET} is damaged", keys::NAMESPACE))?;
    Ok(authority)
}

/// Checks that the certificates can be read, and that the key is the CA's.
fn validate(authority: &Authority) -> anyhow::Result<()> {
    let certificate = certificates(&authority.certificate).context(CERTIFICATE_KEY)?;
    authority.renew_at().context(CERTIFICATE_KEY)?;
    let key = PrivateKeyDer::from_pem_slice(authority.key.as_bytes()).context(PRIVATE_KEY_KEY)?;
    CertifiedKey::from_der(certificate, key, &tls::provider()).context("ca.key does not belong to ca.crt")?;

    for (name, pem) in [(PREVIOUS_KEY, &authority.previous), (CROSS_SIGNED_KEY, &authority.cross_signed)] {
        if !pem.is_empty() {
            certificates(pem).context(name)?.iter().try_for_each(|der| validity(der).map(drop)).context(name)?;
        }
    }
    Ok(())
}
