//! Holdfast's own CA.
//!
//! Each CA is also signed by the one before it, and servers present those links. So whoever still trusts only an
//! earlier CA, such as an agent that was offline, accepts the new one, and a renewal needs no waiting period.

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair, KeyUsagePurpose,
};
use time::OffsetDateTime;

use super::{Identity, certificates, validity};
use crate::keys;

/// An edge node's clock may be this far behind.
const BACKDATE: SignedDuration = SignedDuration::from_hours(24);
/// rustls follows at most six intermediates.
const MAX_LINKS: usize = 5;
/// A link must outlive the CA that signed it, or a long absence would lock an agent out.
const LINK_LIFETIME: SignedDuration = SignedDuration::from_hours(24 * 365 * 20);
/// How long a replaced CA stays in the bundle, for replicas that have not yet seen its successor.
const OVERLAP: SignedDuration = SignedDuration::from_mins(10);

#[derive(Clone, Copy, Debug)]
pub struct Lifetimes {
    pub ca: SignedDuration,
    pub certificate: SignedDuration,
}

/// All in PEM.
#[derive(Clone, PartialEq)]
pub struct Authority {
    pub certificate: String,
    pub key: String,
    /// The CA that this one replaced, if any.
    pub previous: String,
    /// Each CA as signed by its predecessor, newest first.
    pub links: String,
}

impl Authority {
    pub fn new(predecessor: Option<&Self>, lifetime: SignedDuration, now: Timestamp) -> anyhow::Result<Self> {
        let key = KeyPair::generate()?;
        // Verifiers look an issuer up by name, so no two CAs share one.
        let name = format!("holdfast-ca-{}-{:08x}", now.as_second(), fastrand::u32(..));
        let ca_params = |lifetime| {
            let mut params = params(&name, Vec::new(), now, now.checked_add(lifetime)?)?;
            params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
            params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::DigitalSignature];
            anyhow::Ok(params)
        };
        let mut links = String::new();
        if let Some(old) = predecessor {
            links = ca_params(LINK_LIFETIME)?.signed_by(&key, &old.issuer()?)?.pem();
            links.extend(old.links.split_inclusive("-----END CERTIFICATE-----\n").take(MAX_LINKS - 1));
        }
        Ok(Self {
            certificate: ca_params(lifetime)?.self_signed(&key)?.pem(),
            key: key.serialize_pem(),
            previous: predecessor.map(|old| old.certificate.clone()).unwrap_or_default(),
            links,
        })
    }

    fn issuer(&self) -> anyhow::Result<Issuer<'static, KeyPair>> {
        Ok(Issuer::from_ca_cert_pem(&self.certificate, KeyPair::from_pem(&self.key)?)?)
    }

    /// When it was made and when it expires.
    fn life(&self) -> anyhow::Result<(Timestamp, Timestamp)> {
        let (from, until) = validity(&certificates(&self.certificate)?[0])?;
        Ok((from.checked_add(BACKDATE)?, until))
    }

    /// Goes by the CA's own lifetime, so that replicas with different settings do not take turns at renewing it.
    pub fn renewal(&self) -> anyhow::Result<Timestamp> {
        let (made, expiry) = self.life()?;
        Ok(two_thirds(made, expiry))
    }

    /// A new key and certificate for one replica, and the time at which to call this again.
    pub fn issue(
        &self,
        hosts: &[String],
        lifetime: SignedDuration,
        now: Timestamp,
    ) -> anyhow::Result<(Arc<Identity>, Timestamp)> {
        let (made, ca_expiry) = self.life()?;
        let expiry = now.checked_add(lifetime)?.min(ca_expiry);
        let names = [keys::SERVICE_DNS.to_owned()].into_iter().chain(hosts.iter().cloned()).collect();
        let mut params = params(keys::SERVICE_DNS, names, now, expiry)?;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
        let key = KeyPair::generate()?;
        let chain = params.signed_by(&key, &self.issuer()?)?.pem() + &self.links;

        let (mut bundle, mut again) = (self.certificate.clone(), two_thirds(now, expiry));
        if !self.previous.is_empty() && now < made + OVERLAP {
            bundle += &self.previous;
            again = again.min(made + OVERLAP);
        }
        Ok((Identity::from_pem(&chain, &key.serialize_pem(), bundle)?, again))
    }
}

fn two_thirds(from: Timestamp, until: Timestamp) -> Timestamp {
    until - until.duration_since(from) / 3
}

fn params(name: &str, hosts: Vec<String>, now: Timestamp, expiry: Timestamp) -> anyhow::Result<CertificateParams> {
    let mut params = CertificateParams::new(hosts)?;
    params.distinguished_name.push(DnType::CommonName, name);
    params.not_before = OffsetDateTime::from_unix_timestamp((now - BACKDATE).as_second())?;
    params.not_after = OffsetDateTime::from_unix_timestamp(expiry.as_second())?;
    params.use_authority_key_identifier_extension = true;
    Ok(params)
}
