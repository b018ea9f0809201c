//! Checks a certificate chain against a set of CAs.

use std::sync::Arc;

use anyhow::Context;
use rustls::RootCertStore;
use rustls::client::verify_server_name;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::danger::ClientCertVerifier;
use rustls::server::{ParsedCertificate, WebPkiClientVerifier};

use super::{certificates, tls};
use crate::keys;

/// A certificate, followed by those that vouch for it.
pub type Chain = Vec<CertificateDer<'static>>;

#[derive(Clone, Debug)]
pub struct Roots {
    pub(super) store: Arc<RootCertStore>,
    clients: Arc<dyn ClientCertVerifier>,
}

/// Whom a verified certificate names.
#[derive(Debug, PartialEq)]
pub struct Subject {
    pub common_name: String,
    pub organizations: Vec<String>,
}

impl Roots {
    pub fn from_pem(pem: &str) -> anyhow::Result<Self> {
        let mut store = RootCertStore::empty();
        store.add_parsable_certificates(certificates(pem)?);
        let store = Arc::new(store);
        let clients = WebPkiClientVerifier::builder_with_provider(store.clone(), tls::provider()).build()?;
        Ok(Self { store, clients })
    }

    pub fn verify_client(&self, chain: &[CertificateDer]) -> anyhow::Result<Subject> {
        let (leaf, links) = chain.split_first().context("no client certificate was presented")?;
        self.clients.verify_client_cert(leaf, links, UnixTime::now())?;
        let (_, leaf) = x509_parser::parse_x509_certificate(leaf)?;
        let text = |attribute: &x509_parser::x509::AttributeTypeAndValue| attribute.as_str().ok().map(str::to_owned);
        Ok(Subject {
            common_name: leaf.subject().iter_common_name().find_map(text).unwrap_or_default(),
            organizations: leaf.subject().iter_organization().filter_map(text).collect(),
        })
    }

    /// Whether `chain` is a Holdfast server's. The name matters, since a user's CA also signs for others.
    pub fn verify_server(&self, chain: &[CertificateDer]) -> anyhow::Result<()> {
        let (leaf, links) = chain.split_first().context("no certificate was presented")?;
        let leaf = ParsedCertificate::try_from(leaf)?;
        let algorithms = tls::provider().signature_verification_algorithms.all;
        rustls::client::verify_server_cert_signed_by_trust_anchor(
            &leaf,
            &self.store,
            links,
            UnixTime::now(),
            algorithms,
        )?;
        Ok(verify_server_name(&leaf, &ServerName::try_from(keys::SERVICE_DNS)?)?)
    }
}
