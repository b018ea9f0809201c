//! rustls settings that follow a certificate's renewal without a new listener.

use std::sync::{Arc, LazyLock};

use anyhow::Context;
use rustls::client::WantsClientCert;
use rustls::client::danger::HandshakeSignatureValid;
use rustls::crypto::{CryptoProvider, aws_lc_rs, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::server::{ClientHello, NoServerSessionStorage, ResolvesServerCert};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{
    ClientConfig, ConfigBuilder, ConfigSide, DigitallySignedStruct, DistinguishedName, Error, ServerConfig,
    SignatureScheme, WantsVerifier, WantsVersions,
};

use super::{Credentials, Identity, Roots, TlsFiles, certificates};

pub fn provider() -> Arc<CryptoProvider> {
    static PROVIDER: LazyLock<Arc<CryptoProvider>> = LazyLock::new(|| {
        let mut provider = aws_lc_rs::default_provider();
        // The faster one, which Go's TLS in the rest of the cluster prefers too.
        provider.cipher_suites.sort_by_key(|suite| suite.suite() != rustls::CipherSuite::TLS13_AES_128_GCM_SHA256);
        Arc::new(provider)
    });
    PROVIDER.clone()
}

/// Keeps rustls from guessing, should a dependency ever enable a second provider.
pub fn install_provider() {
    let _ = aws_lc_rs::default_provider().install_default();
}

fn with_versions<S: ConfigSide>(builder: ConfigBuilder<S, WantsVersions>) -> ConfigBuilder<S, WantsVerifier> {
    builder.with_safe_default_protocol_versions().expect("the default provider has suites for the default versions")
}

fn trusting(roots: &Roots) -> ConfigBuilder<ClientConfig, WantsClientCert> {
    with_versions(ClientConfig::builder_with_provider(provider())).with_root_certificates(roots.store.clone())
}

/// Asks for a client certificate and has the client prove that it holds the key, but **trusts none**.
///
/// One port serves callers from several CAs, each of which can change, so whoever acts on a connection first checks
/// its chain against the [`Roots`] of that caller's role.
pub fn server(credentials: Credentials) -> ServerConfig {
    presenting(Arc::new(Current(credentials)))
}

/// As [`server`], with a certificate that is not Holdfast's.
pub fn server_of(files: &TlsFiles) -> anyhow::Result<ServerConfig> {
    Ok(presenting(key_pair(&files.chain, &files.key)?))
}

fn key_pair(chain: &str, key: &str) -> anyhow::Result<Arc<SingleCertAndKey>> {
    let key = PrivateKeyDer::from_pem_slice(key.as_bytes()).context("there is no private key")?;
    Ok(Arc::new(CertifiedKey::from_der(certificates(chain)?, key, &provider())?.into()))
}

fn presenting(certificate: Arc<dyn ResolvesServerCert>) -> ServerConfig {
    let builder = with_versions(ServerConfig::builder_with_provider(provider()));
    let mut config = builder.with_client_cert_verifier(Arc::new(KeyHolder)).with_cert_resolver(certificate);
    // A resumed session would carry on a certificate that has since been replaced.
    config.session_storage = Arc::new(NoServerSessionStorage {});
    config.send_tls13_tickets = 0;
    config
}

/// For a replica that dials another.
pub fn replica(identity: &Identity) -> ClientConfig {
    let key = Arc::new(SingleCertAndKey::from(identity.key.clone()));
    trusting(&identity.roots).with_client_cert_resolver(key)
}

/// For a caller that proves itself by a token.
pub fn trusting_only(roots: &Roots) -> ClientConfig {
    trusting(roots).with_no_client_auth()
}

pub fn client_of(files: &TlsFiles) -> anyhow::Result<ClientConfig> {
    Ok(trusting(&Roots::from_pem(&files.ca)?).with_client_cert_resolver(key_pair(&files.chain, &files.key)?))
}

#[derive(Debug)]
struct Current(Credentials);

impl ResolvesServerCert for Current {
    fn resolve(&self, _: ClientHello) -> Option<Arc<CertifiedKey>> {
        Some(self.0.borrow().key.clone())
    }
}

#[derive(Debug)]
struct KeyHolder;

impl ClientCertVerifier for KeyHolder {
    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        Ok(ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, certificate, signature, &provider().signature_verification_algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, certificate, signature, &provider().signature_verification_algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        provider().signature_verification_algorithms.supported_schemes()
    }
}
