//! Certificates and TLS configuration, shared by the servers, the gateway, the edge components and `doctor`.
//!
//! A server replica's certificate comes from one of two sources, [`from_secret`] or [`from_files`]. Both return
//! [`Credentials`], which follow renewals.
//!
//! | File | Purpose |
//! |---|---|
//! | `authority` | Holdfast's own CA |
//! | `secret` | The default source: that CA, shared in a Secret |
//! | `files` | The other source: files from cert-manager or the user's own CA |
//! | `trust` | Verifying a certificate chain against a set of CAs |
//! | `cluster` | The cluster's CAs, for authenticating kubelets and kube-apiserver |
//! | `tls` | rustls configurations for servers and clients |

pub(crate) mod authority;
mod cluster;
mod files;
pub(crate) mod secret;
#[cfg(test)]
mod tests;
pub mod tls;
mod trust;

use std::sync::{Arc, LazyLock};

use anyhow::Context;
use jiff::Timestamp;
use prometheus::{IntGaugeVec, register_int_gauge_vec};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;
use tokio::sync::watch;

pub use self::authority::Lifetimes;
pub use self::cluster::ClusterTrust;
pub use self::files::{TlsFiles, from_files, read_file};
pub use self::secret::from_secret;
pub use self::trust::{Chain, Roots, Subject};

static EXPIRY: LazyLock<IntGaugeVec> = LazyLock::new(|| {
    let help = "When the serving certificate and its CA expire, in Unix time.";
    register_int_gauge_vec!("holdfast_certificate_expiry_timestamp_seconds", help, &["certificate"])
        .expect("unique metric")
});

/// A replica's certificate and key, and the CA bundle with which others verify it.
#[derive(Debug)]
pub struct Identity {
    key: Arc<CertifiedKey>,
    /// The parsed `bundle`, with which this replica verifies the others.
    pub roots: Roots,
    /// The CAs in PEM, with the current one first.
    pub bundle: String,
}

/// The identity in use. It changes when the certificate is renewed.
pub type Credentials = watch::Receiver<Arc<Identity>>;

impl Identity {
    /// Parses an identity, checks that a replica can use it, and reports its expiry in the metrics.
    fn from_pem(chain: &str, key: &str, bundle: String) -> anyhow::Result<Arc<Self>> {
        let chain = certificates(chain).context("cannot read the certificate")?;
        let key = PrivateKeyDer::from_pem_slice(key.as_bytes()).context("cannot read the private key")?;
        let roots = Roots::from_pem(&bundle).context("cannot read the CA bundle")?;

        roots.verify_server(&chain).with_context(|| {
            format!("the certificate must be valid now for {} and be signed by the CA", crate::keys::SERVICE_DNS)
        })?;
        roots
            .verify_client(&chain)
            .context("the certificate must allow client authentication, for use between replicas")?;

        let (_, serving_expiry) = validity(&chain[0])?;
        let (_, ca_expiry) = validity(&certificates(&bundle)?[0])?;
        let key = CertifiedKey::from_der(chain, key, &tls::provider())
            .context("the private key does not match the certificate")?;

        EXPIRY.with_label_values(&["serving"]).set(serving_expiry.as_second());
        EXPIRY.with_label_values(&["ca"]).set(ca_expiry.as_second());
        Ok(Arc::new(Self { key: Arc::new(key), roots, bundle }))
    }
}

/// Parses every certificate in `pem`. It fails if there is none, so the result is never empty.
pub fn certificates(pem: &str) -> anyhow::Result<Chain> {
    let found = CertificateDer::pem_slice_iter(pem.as_bytes()).collect::<Result<Vec<_>, _>>()?;
    anyhow::ensure!(!found.is_empty(), "it contains no PEM certificate");
    Ok(found)
}

/// The certificate's `notBefore` and `notAfter`, in that order.
pub fn validity(certificate: &CertificateDer) -> anyhow::Result<(Timestamp, Timestamp)> {
    let (_, parsed) = x509_parser::parse_x509_certificate(certificate)?;
    let not_before = Timestamp::from_second(parsed.validity().not_before.timestamp())?;
    let not_after = Timestamp::from_second(parsed.validity().not_after.timestamp())?;
    Ok((not_before, not_after))
}

/// For a certificate on an edge node, which may boot with its clock in 1970 or far ahead.
pub fn valid_at_any_date(mut params: rcgen::CertificateParams) -> rcgen::CertificateParams {
    params.not_before = rcgen::date_time_ymd(1970, 1, 1);
    params.not_after = rcgen::date_time_ymd(9000, 1, 1);
    params
}
