//! Reads the kubelet's client certificate from the kubelet's own files.
//!
//! The files are read on each use, because a kubelet renews its certificate, and can be restarted with a changed
//! kubeconfig.

use std::sync::Arc;

use anyhow::Context;
use jiff::Timestamp;
use rustls::pki_types::CertificateDer;

use super::upstream::{ClientIdentity, Upstream};
use crate::edge::kubeconfig::Pem;
use crate::k8s::NodeName;
use crate::pki::{Subject, certificates, validity};

pub struct KubeletCredentials {
    /// The values of `--kubelet-certificate`: each is `FILE` or `FILE,KEY`.
    pub files: Vec<String>,
    /// It knows the kubelet's kubeconfig.
    pub upstream: Arc<Upstream>,
}

/// One of the kubelet's certificates, with its key.
pub struct KubeletCertificate {
    pub identity: Arc<ClientIdentity>,
    pub expires: Timestamp,
    leaf: CertificateDer<'static>,
}

impl KubeletCertificate {
    fn read(certificate: &Pem, key: &Pem) -> Option<Self> {
        let chain = certificate.read().ok()?;
        let leaf = certificates(&chain).ok()?.into_iter().next()?;
        let (_, expires) = validity(&leaf).ok()?;
        Some(Self { identity: Arc::new(ClientIdentity { chain, key: key.read().ok()? }), expires, leaf })
    }

    pub fn node(&self) -> Option<NodeName> {
        Subject::of(&self.leaf).ok()?.kubelet_node().map(Into::into)
    }
}

impl KubeletCredentials {
    /// Finds the certificate that a client has presented, if it is the kubelet's.
    pub fn find(&self, presented: &CertificateDer) -> Option<KubeletCertificate> {
        self.all().find(|certificate| certificate.leaf == *presented)
    }

    /// The certificate that lasts longest, which is the one that the kubelet has renewed last.
    pub fn newest(&self) -> anyhow::Result<KubeletCertificate> {
        self.all().max_by_key(|certificate| certificate.expires).context("cannot read the kubelet's certificate")
    }

    fn all(&self) -> impl Iterator<Item = KubeletCertificate> {
        let from_flags = self.files.iter().map(|files| {
            let (certificate, key) = files.split_once(',').unwrap_or((files, files));
            (Pem::File(certificate.into()), Pem::File(key.into()))
        });
        let kubeconfig = self.upstream.reload_kubeconfig();
        let from_kubeconfig = kubeconfig.map(|kubeconfig| (kubeconfig.certificate, kubeconfig.key));

        from_flags.chain(from_kubeconfig).filter_map(|(certificate, key)| KubeletCertificate::read(&certificate, &key))
    }
}
