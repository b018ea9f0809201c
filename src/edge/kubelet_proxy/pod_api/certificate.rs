//! The certificate of the pods' listener, and the CA that the proxy adds to `kube-root-ca.crt` on this node.
//!
//! The CA's key is discarded once it has signed that one certificate, so it can vouch for no other server. Both last
//! until the node reboots, which also restarts every pod that trusts them.

use std::net::IpAddr;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, KeyUsagePurpose};
use serde::{Deserialize, Serialize};

use crate::edge::kubelet_proxy::boot_files::BootFiles;
use crate::pki::{TlsFiles, valid_at_any_date};

const FILE: &str = "pod-api-tls.json";

#[derive(Serialize, Deserialize)]
struct Saved {
    address: IpAddr,
    ca: String,
    certificate: String,
    key: String,
}

pub fn load_or_create(boot_files: &BootFiles, address: IpAddr) -> anyhow::Result<TlsFiles> {
    let saved = match boot_files.load::<Saved>(FILE).filter(|saved| saved.address == address) {
        Some(saved) => saved,
        None => create(address).inspect(|created| boot_files.save(FILE, created))?,
    };
    Ok(TlsFiles { chain: saved.certificate, key: saved.key, ca: saved.ca })
}

fn create(address: IpAddr) -> Result<Saved, rcgen::Error> {
    let mut ca = valid_at_any_date(CertificateParams::default());
    ca.distinguished_name.push(DnType::CommonName, "Holdfast node-local CA");
    ca.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    ca.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    let ca = CertifiedIssuer::self_signed(ca, KeyPair::generate()?)?;

    let mut leaf = valid_at_any_date(CertificateParams::new([address.to_string()])?);
    leaf.distinguished_name.push(DnType::CommonName, "Holdfast kubelet proxy");
    // Python's TLS client requires this extension.
    leaf.use_authority_key_identifier_extension = true;
    let key = KeyPair::generate()?;

    Ok(Saved { address, ca: ca.pem(), certificate: leaf.signed_by(&key, &ca)?.pem(), key: key.serialize_pem() })
}
