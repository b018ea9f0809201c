//! rustls configurations for Holdfast's TLS servers and clients.
//!
//! A replica's server configuration looks up its certificate at each handshake, so a renewal needs no new listener.
//! Server configurations leave the verification of client certificates to the caller: see [`server`].

use std::sync::{Arc, LazyLock};

use anyhow::Context;
use rustls::client::WantsClientCert;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{CryptoProvider, aws_lc_rs, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::server::{ClientHello, NoServerSessionStorage, ResolvesServerCert};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{
    ClientConfig, ConfigBuilder, ConfigSide, DigitallySignedStruct, DistinguishedName, Error, ServerConfig,
    SignatureScheme, WantsVerifier, WantsVersions,
};

use super::{Credentials, Identity, Roots, TlsFiles, certificates};

/// The crypto provider of every configuration here.
pub fn provider() -> Arc<CryptoProvider> {
    static PROVIDER: LazyLock<Arc<CryptoProvider>> = LazyLock::new(|| {
        let mut provider = aws_lc_rs::default_provider();
        // Move AES-128 to the front. It is faster than AES-256, and Go's TLS in the rest of the cluster prefers it too.
        provider.cipher_suites.sort_by_key(|suite| suite.suite() != rustls::CipherSuite::TLS13_AES_128_GCM_SHA256);
        Arc::new(provider)
    });
    PROVIDER.clone()
}

/// Sets the process's default provider. rustls could not choose one if a dependency ever enabled a second.
pub fn install_provider() {
    let _ = aws_lc_rs::default_provider().install_default();
}

/// The configuration of a replica's listeners. It always presents the current certificate in `credentials`.
///
/// It asks for a client certificate and checks that the client has its private key, but it **does not verify the
/// chain**. One port serves callers from several CAs, each of which can be rotated. So before acting on a connection,
/// the caller must verify the client's chain against the [`Roots`] for that client's role.
pub fn server(credentials: Credentials) -> ServerConfig {
    server_config(Arc::new(CurrentCertificate(credentials)))
}

/// Like [`server`], but with a fixed certificate from `files`. It **does not verify the client's chain** either.
pub fn server_from_files(files: &TlsFiles) -> anyhow::Result<ServerConfig> {
    Ok(server_config(certificate_and_key(files)?))
}

/// The configuration with which a replica connects to another, presenting its own certificate.
pub fn replica_client(identity: &Identity) -> ClientConfig {
    let certificate = Arc::new(SingleCertAndKey::from(identity.key.clone()));
    client_builder(&identity.roots).with_client_cert_resolver(certificate)
}

/// The configuration of a client without a certificate, such as one that authenticates with a token.
pub fn client_without_certificate(roots: &Roots) -> ClientConfig {
    client_builder(roots).with_no_client_auth()
}

/// The configuration of a client that trusts the CA in `files` and presents the certificate in them.
pub fn client_from_files(files: &TlsFiles) -> anyhow::Result<ClientConfig> {
    let roots = Roots::from_pem(&files.ca)?;
    let certificate = certificate_and_key(files)?;
    Ok(client_builder(&roots).with_client_cert_resolver(certificate))
}

/// The configuration of a client that presents the certificate in `files`, to a server whose own is a client
/// certificate too. As [`server`], it **does not verify the chain**.
pub fn peer_client(files: &TlsFiles) -> anyhow::Result<ClientConfig> {
    let builder = ClientConfig::builder_with_provider(provider()).with_protocol_versions(&[&rustls::version::TLS13])?;
    let builder = builder.dangerous().with_custom_certificate_verifier(Arc::new(SignatureOnlyVerifier));
    Ok(builder.with_client_cert_resolver(certificate_and_key(files)?))
}

fn server_config(certificate: Arc<dyn ResolvesServerCert>) -> ServerConfig {
    let mut config = with_default_versions(ServerConfig::builder_with_provider(provider()))
        .with_client_cert_verifier(Arc::new(SignatureOnlyVerifier))
        .with_cert_resolver(certificate);

    // Resumption is off, because a resumed session would keep using a certificate that has since been replaced.
    config.session_storage = Arc::new(NoServerSessionStorage {});
    config.send_tls13_tickets = 0;
    config
}

fn client_builder(roots: &Roots) -> ConfigBuilder<ClientConfig, WantsClientCert> {
    let builder = with_default_versions(ClientConfig::builder_with_provider(provider()));
    builder.dangerous().with_custom_certificate_verifier(roots.server_verifier.clone())
}

fn with_default_versions<S: ConfigSide>(builder: ConfigBuilder<S, WantsVersions>) -> ConfigBuilder<S, WantsVerifier> {
    builder.with_safe_default_protocol_versions().expect("the default provider has suites for the default versions")
}

fn certificate_and_key(files: &TlsFiles) -> anyhow::Result<Arc<SingleCertAndKey>> {
    let key = PrivateKeyDer::from_pem_slice(files.key.as_bytes()).context("there is no private key")?;
    let chain = certificates(&files.chain)?;
    let certified = CertifiedKey::from_der(chain, key, &provider())?;
    Ok(Arc::new(certified.into()))
}

/// Resolves to whichever certificate is in use at the time of the handshake.
#[derive(Debug)]
struct CurrentCertificate(Credentials);

impl ResolvesServerCert for CurrentCertificate {
    fn resolve(&self, _: ClientHello) -> Option<Arc<CertifiedKey>> {
        Some(self.0.borrow().key.clone())
    }
}

/// Accepts any certificate, or a client without one, and verifies only the handshake's signature. See [`server`].
#[derive(Debug)]
struct SignatureOnlyVerifier;

impl ClientCertVerifier for SignatureOnlyVerifier {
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

impl ServerCertVerifier for SignatureOnlyVerifier {
    fn verify_server_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        ClientCertVerifier::verify_tls12_signature(self, message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        ClientCertVerifier::verify_tls13_signature(self, message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        ClientCertVerifier::supported_verify_schemes(self)
    }
}
