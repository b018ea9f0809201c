//! Verifies a server's certificate on a machine whose clock may be behind.
//!
//! An edge node without a working real-time clock starts in the past, where a recently issued certificate is not valid
//! yet. Such a chain is verified as of its own start date. That is safe: a trusted CA has signed that date, and a later
//! date can only make more certificates count as expired.
//!
//! A clock that is ahead gets no such allowance, because it cannot be told apart from a certificate that has expired.

use std::sync::Arc;

use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{CertificateError, DigitallySignedStruct, Error, SignatureScheme};

/// A chain with more certificates than this is not followed by rustls either.
const MAX_CHAIN_LENGTH: usize = 7;

#[derive(Debug)]
pub struct SlowClockVerifier(pub Arc<WebPkiServerVerifier>);

impl ServerCertVerifier for SlowClockVerifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer,
        intermediates: &[CertificateDer],
        name: &ServerName,
        ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let verify_at = |time| self.0.verify_server_cert(leaf, intermediates, name, ocsp_response, time);

        // Each certificate of the chain can move the time forward once.
        let mut result = verify_at(now);
        for _ in 0..MAX_CHAIN_LENGTH {
            let Err(Error::InvalidCertificate(CertificateError::NotValidYetContext { not_before, .. })) = result else {
                break;
            };
            result = verify_at(not_before);
        }
        result
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.0.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.0.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_verify_schemes()
    }
}
