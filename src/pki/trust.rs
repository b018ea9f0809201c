//! Verifies a certificate chain against a set of CAs.
//!
//! Listeners do this after the handshake, once they know the client's role and so which CAs apply. See [`tls::server`].

mod slow_clock;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use rustls::RootCertStore;
use rustls::client::danger::ServerCertVerifier;
use rustls::client::{WebPkiServerVerifier, verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::danger::ClientCertVerifier;
use rustls::server::{ParsedCertificate, WebPkiClientVerifier};
use x509_parser::x509::AttributeTypeAndValue;

use self::slow_clock::SlowClockVerifier;
use super::{certificates, tls, validity};
use crate::{keys, parse};

/// In a kubelet's certificate, the common name is this prefix and then the node's name.
const KUBELET_USER_PREFIX: &str = "system:node:";
const KUBELET_GROUP: &str = "system:nodes";

/// A certificate, followed by its intermediates.
pub type Chain = Vec<CertificateDer<'static>>;

/// A set of trusted CAs.
#[derive(Clone, Debug)]
pub struct Roots {
    store: Arc<RootCertStore>,
    client_verifier: Arc<dyn ClientCertVerifier>,
    /// For the handshakes of Holdfast's TLS clients.
    pub(super) server_verifier: Arc<dyn ServerCertVerifier>,
}

/// The subject of a client certificate. Kubernetes reads these as the user's name and groups.
#[derive(Debug, PartialEq)]
pub struct Subject {
    pub common_name: String,
    pub organizations: Vec<String>,
}

impl Subject {
    /// Reads a certificate's subject, and verifies nothing.
    pub fn of(certificate: &CertificateDer) -> anyhow::Result<Self> {
        let (_, parsed) = x509_parser::parse_x509_certificate(certificate)?;
        let as_text = |attribute: &AttributeTypeAndValue| attribute.as_str().ok().map(str::to_owned);
        Ok(Self {
            common_name: parsed.subject().iter_common_name().find_map(as_text).unwrap_or_default(),
            organizations: parsed.subject().iter_organization().filter_map(as_text).collect(),
        })
    }

    /// Whether the subject is in the kubelets' group, whatever its name is.
    pub fn is_in_kubelet_group(&self) -> bool {
        self.organizations.iter().any(|group| group == KUBELET_GROUP)
    }

    /// The name of the node, if this is a kubelet. That takes both the group and a well-formed common name.
    pub fn kubelet_node(&self) -> Option<&str> {
        let node = self.common_name.strip_prefix(KUBELET_USER_PREFIX)?;
        (self.is_in_kubelet_group() && parse::is_object_name(node)).then_some(node)
    }
}

impl Roots {
    /// Parses a CA bundle. It skips certificates that cannot be used, and fails if none is left.
    pub fn from_pem(pem: &str) -> anyhow::Result<Self> {
        let mut store = RootCertStore::empty();
        store.add_parsable_certificates(certificates(pem)?);

        let store = Arc::new(store);
        let client_verifier = WebPkiClientVerifier::builder_with_provider(store.clone(), tls::provider()).build()?;
        let server_verifier = WebPkiServerVerifier::builder_with_provider(store.clone(), tls::provider()).build()?;
        Ok(Self { store, client_verifier, server_verifier: Arc::new(SlowClockVerifier(server_verifier)) })
    }

    /// Checks that `chain` is currently valid for client authentication, and returns its subject.
    pub fn verify_client(&self, chain: &[CertificateDer]) -> anyhow::Result<Subject> {
        self.verify_client_at(chain, UnixTime::now())
    }

    /// As [`Self::verify_client`], but accepts a certificate that has expired or is not valid yet.
    pub fn verify_client_at_any_date(&self, chain: &[CertificateDer]) -> anyhow::Result<Subject> {
        let starts = chain.iter().filter_map(|certificate| Some(validity(certificate).ok()?.0.as_second()));
        let latest_start = starts.max().unwrap_or(0).try_into()?;
        self.verify_client_at(chain, UnixTime::since_unix_epoch(Duration::from_secs(latest_start)))
    }

    fn verify_client_at(&self, chain: &[CertificateDer], time: UnixTime) -> anyhow::Result<Subject> {
        let (leaf, intermediates) = chain.split_first().context("no client certificate was presented")?;
        self.client_verifier.verify_client_cert(leaf, intermediates, time)?;
        Subject::of(leaf)
    }

    /// Checks that `chain` is currently valid for a Holdfast server.
    pub fn verify_server(&self, chain: &[CertificateDer]) -> anyhow::Result<()> {
        let (leaf, intermediates) = chain.split_first().context("no certificate was presented")?;
        let leaf = ParsedCertificate::try_from(leaf)?;
        let algorithms = tls::provider().signature_verification_algorithms.all;
        verify_server_cert_signed_by_trust_anchor(&leaf, &self.store, intermediates, UnixTime::now(), algorithms)?;

        // The signature alone is not enough, because a user's own CA also signs certificates for other services.
        verify_server_name(&leaf, &ServerName::try_from(keys::SERVICE_DNS)?)?;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kubelet_needs_both_the_group_and_a_node_name() {
        for (name, group, is_in_group, node) in [
            ("system:node:edge-1", "system:nodes", true, Some("edge-1")),
            ("system:node:edge-1", "system:masters", false, None),
            ("system:node:../edge-1", "system:nodes", true, None),
            ("edge-1", "system:nodes", true, None),
        ] {
            let subject = Subject { common_name: name.into(), organizations: vec![group.into()] };
            assert_eq!((subject.is_in_kubelet_group(), subject.kubelet_node()), (is_in_group, node), "{subject:?}");
        }
    }
}
