//! Holdfast's own CA: creating it, renewing it and issuing serving certificates from it. This file does no I/O.
//!
//! Each new CA is cross-signed by the CA that it replaces, and servers present those cross-signed certificates as
//! intermediates. A client that trusts only an earlier CA, such as an agent that was offline during a renewal,
//! therefore accepts the new one. So a renewal needs no waiting period.

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair, KeyUsagePurpose,
};
use time::OffsetDateTime;

use super::{Identity, certificates, validity};
use crate::keys;

/// A CA is valid from this long before it is created. This cannot change, because a stored CA's age is derived from it.
const CA_BACKDATE: SignedDuration = SignedDuration::from_hours(24);
/// The same for the certificates that a server presents. Older agents check them against a clock that may be behind.
const CHAIN_BACKDATE: SignedDuration = SignedDuration::from_hours(30 * 24);
/// rustls follows at most six intermediates.
const MAX_CROSS_SIGNED: usize = 5;
/// A cross-signed certificate must outlive the CA that signed it, or an agent could not connect after a long time
/// offline.
const CROSS_SIGNED_LIFETIME: SignedDuration = SignedDuration::from_hours(24 * 365 * 20);
/// How long a replaced CA stays in the bundle, for the sake of replicas that have not yet seen its successor.
const OVERLAP: SignedDuration = SignedDuration::from_mins(10);
const PEM_END: &str = "-----END CERTIFICATE-----\n";

/// How long newly created certificates are valid.
#[derive(Clone, Copy, Debug)]
pub struct Lifetimes {
    pub ca: SignedDuration,
    /// For a replica's serving certificate.
    pub certificate: SignedDuration,
}

/// A CA and its history. Every field is PEM.
#[derive(Clone, PartialEq)]
pub struct Authority {
    /// The CA's self-signed certificate.
    pub certificate: String,
    pub key: String,
    /// The certificate of the CA that this one replaced. It is empty for the first CA.
    pub previous: String,
    /// This CA and those before it, each signed by its predecessor, newest first.
    pub cross_signed: String,
}

/// The result of [`Authority::issue`].
pub struct Issued {
    pub identity: Arc<Identity>,
    /// When to issue again, either to renew the certificate or to drop the replaced CA from the bundle.
    pub reissue_at: Timestamp,
}

/// A CA's lifetime, not counting [`CA_BACKDATE`].
struct Lifespan {
    created: Timestamp,
    expires: Timestamp,
}

impl Authority {
    /// Creates a CA, which `predecessor` cross-signs if there is one.
    pub fn new(predecessor: Option<&Self>, lifetime: SignedDuration, now: Timestamp) -> anyhow::Result<Self> {
        let key = KeyPair::generate()?;
        // Verifiers look up an issuer by name, so no two CAs may have the same one.
        let name = format!("holdfast-ca-{}-{:08x}", now.as_second(), fastrand::u32(..));
        let certificate = ca_params(&name, now - CA_BACKDATE, now.checked_add(lifetime)?)?.self_signed(&key)?.pem();

        let mut previous = String::new();
        let mut cross_signed = String::new();
        if let Some(predecessor) = predecessor {
            previous.clone_from(&predecessor.certificate);

            let params = ca_params(&name, now - CHAIN_BACKDATE, now + CROSS_SIGNED_LIFETIME)?;
            cross_signed = params.signed_by(&key, &predecessor.issuer()?)?.pem();
            let earlier = predecessor.cross_signed.split_inclusive(PEM_END);
            cross_signed.extend(earlier.take(MAX_CROSS_SIGNED - 1));
        }

        Ok(Self { certificate, key: key.serialize_pem(), previous, cross_signed })
    }

    /// When this CA is due for renewal.
    ///
    /// This depends on the CA's own lifetime and not on the configured one. Otherwise replicas with different settings
    /// would keep replacing each other's CA.
    pub fn renew_at(&self) -> anyhow::Result<Timestamp> {
        let lifespan = self.lifespan()?;
        Ok(two_thirds_between(lifespan.created, lifespan.expires))
    }

    /// Issues a new key and serving certificate for one replica. It is valid for [`keys::SERVICE_DNS`] and for `hosts`,
    /// and never outlives the CA.
    pub fn issue(&self, hosts: &[String], lifetime: SignedDuration, now: Timestamp) -> anyhow::Result<Issued> {
        let ca = self.lifespan()?;
        let expires = now.checked_add(lifetime)?.min(ca.expires);

        let mut names = vec![keys::SERVICE_DNS.to_owned()];
        names.extend_from_slice(hosts);
        let mut params = base_params(keys::SERVICE_DNS, names, now - CHAIN_BACKDATE, expires)?;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];

        let key = KeyPair::generate()?;
        let leaf = params.signed_by(&key, &self.issuer()?)?.pem();
        let chain = leaf + &self.cross_signed;

        let mut bundle = self.certificate.clone();
        let mut reissue_at = two_thirds_between(now, expires);
        if !self.previous.is_empty() && now < ca.created + OVERLAP {
            bundle += &self.previous;
            reissue_at = reissue_at.min(ca.created + OVERLAP);
        }

        let identity = Identity::from_pem(&chain, &key.serialize_pem(), bundle)?;
        Ok(Issued { identity, reissue_at })
    }

    fn issuer(&self) -> anyhow::Result<Issuer<'static, KeyPair>> {
        let key = KeyPair::from_pem(&self.key)?;
        Ok(Issuer::from_ca_cert_pem(&self.certificate, key)?)
    }

    fn lifespan(&self) -> anyhow::Result<Lifespan> {
        let (not_before, not_after) = validity(&certificates(&self.certificate)?[0])?;
        Ok(Lifespan { created: not_before.checked_add(CA_BACKDATE)?, expires: not_after })
    }
}

fn two_thirds_between(start: Timestamp, end: Timestamp) -> Timestamp {
    end - end.duration_since(start) / 3
}

fn ca_params(name: &str, valid_from: Timestamp, expires: Timestamp) -> anyhow::Result<CertificateParams> {
    let mut params = base_params(name, Vec::new(), valid_from, expires)?;
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::DigitalSignature];
    Ok(params)
}

/// The parameters that CA certificates and serving certificates have in common.
fn base_params(
    common_name: &str,
    alternative_names: Vec<String>,
    valid_from: Timestamp,
    expires: Timestamp,
) -> anyhow::Result<CertificateParams> {
    let mut params = CertificateParams::new(alternative_names)?;
    params.distinguished_name.push(DnType::CommonName, common_name);
    params.not_before = OffsetDateTime::from_unix_timestamp(valid_from.as_second())?;
    params.not_after = OffsetDateTime::from_unix_timestamp(expires.as_second())?;
    params.use_authority_key_identifier_extension = true;
    Ok(params)
}
