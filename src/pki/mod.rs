//! Certificates: where a server's come from, and whose are believed.

mod authority;
mod cluster;
mod files;
mod secret;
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
pub use self::files::{TlsFiles, from_files};
pub use self::secret::from_secret;
pub use self::trust::{Chain, Roots};

static EXPIRY: LazyLock<IntGaugeVec> = LazyLock::new(|| {
    let help = "When the serving certificate and its CA expire, in Unix time.";
    register_int_gauge_vec!("holdfast_certificate_expiry_timestamp_seconds", help, &["certificate"])
        .expect("unique metric")
});

/// A replica's certificate, and the CA bundle by which others verify it.
#[derive(Debug)]
pub struct Identity {
    key: Arc<CertifiedKey>,
    pub roots: Roots,
    /// PEM, the CA in use first.
    pub bundle: String,
}

/// The identity in force. It changes when a certificate is renewed.
pub type Credentials = watch::Receiver<Arc<Identity>>;

impl Identity {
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
        let expiries = [("serving", validity(&chain[0])?.1), ("ca", validity(&certificates(&bundle)?[0])?.1)];
        let key =
            CertifiedKey::from_der(chain, key, &tls::provider()).context("the key does not fit the certificate")?;
        for (certificate, expiry) in expiries {
            EXPIRY.with_label_values(&[certificate]).set(expiry.as_second());
        }
        Ok(Arc::new(Self { key: Arc::new(key), roots, bundle }))
    }
}

/// Every certificate in `pem`; at least one.
pub fn certificates(pem: &str) -> anyhow::Result<Chain> {
    let found = CertificateDer::pem_slice_iter(pem.as_bytes()).collect::<Result<Vec<_>, _>>()?;
    anyhow::ensure!(!found.is_empty(), "it holds no PEM certificate");
    Ok(found)
}

pub fn validity(certificate: &CertificateDer) -> anyhow::Result<(Timestamp, Timestamp)> {
    let (_, parsed) = x509_parser::parse_x509_certificate(certificate)?;
    let validity = parsed.validity();
    Ok((
        Timestamp::from_second(validity.not_before.timestamp())?,
        Timestamp::from_second(validity.not_after.timestamp())?,
    ))
}
