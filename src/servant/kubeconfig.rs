//! The kubelet's kubeconfig: what the cache needs from it, and the same pointed at the cache.

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::cache;

/// A certificate or key.
#[derive(Debug, PartialEq)]
pub enum Pem {
    File(PathBuf),
    Embedded(String),
}

impl Pem {
    pub fn read(&self) -> anyhow::Result<String> {
        match self {
            Self::File(path) => {
                std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))
            }
            Self::Embedded(text) => Ok(text.clone()),
        }
    }
}

pub struct Kubeconfig {
    pub text: String,
    pub server: String,
    pub server_name: Option<String>,
    pub proxy: Option<String>,
    pub ca: Pem,
    pub certificate: Pem,
    pub key: Pem,
    document: Value,
    /// The place of the current context's cluster in the list.
    cluster: usize,
}

fn cache_url() -> String {
    format!("https://127.0.0.1:{}", cache::PORT)
}

impl Kubeconfig {
    pub fn is_ours(path: &Path) -> bool {
        std::fs::read_to_string(path).is_ok_and(|text| text.contains(&cache_url()))
    }

    pub fn read(path: &Path) -> anyhow::Result<Self> {
        let text = std::fs::read_to_string(path)
            .with_context(|| format!("cannot read {}; name the file with --kubelet-kubeconfig", path.display()))?;
        Self::parse(text, path.parent().unwrap_or(path)).with_context(|| format!("cannot use {}", path.display()))
    }

    fn parse(text: String, folder: &Path) -> anyhow::Result<Self> {
        let document: Value = serde_saphyr::from_str(&text).ok().context("it is not YAML")?;
        let find = |list: &str, name: &Value| {
            let place = document[list]
                .as_array()
                .into_iter()
                .flatten()
                .position(|entry| name.is_string() && entry["name"] == *name);
            place.with_context(|| format!("its {list} lack the current one"))
        };
        let context = &document["contexts"][find("contexts", &document["current-context"])?]["context"];
        let place = find("clusters", &context["cluster"])?;
        let (cluster, user) =
            (&document["clusters"][place]["cluster"], &document["users"][find("users", &context["user"])?]["user"]);
        let string =
            |section: &Value, field: &str| section[field].as_str().filter(|text| !text.is_empty()).map(str::to_owned);
        let pem = |section: &Value, field: &str| match string(section, &format!("{field}-data")) {
            Some(data) => anyhow::Ok(Pem::Embedded(String::from_utf8(BASE64_STANDARD.decode(data.trim())?)?)),
            None => Ok(Pem::File(
                folder
                    .join(string(section, field).with_context(|| format!("it has no {field}, which the cache needs"))?),
            )),
        };
        let server = string(cluster, "server").context("it names no server")?;
        ensure!(
            server != cache_url(),
            "it points at the cache, and the original is lost; put kube-apiserver's URL and CA back"
        );
        let (server_name, proxy) = (string(cluster, "tls-server-name"), string(cluster, "proxy-url"));
        let (ca, certificate, key) =
            (pem(cluster, "certificate-authority")?, pem(user, "client-certificate")?, pem(user, "client-key")?);
        Ok(Self { text, server, server_name, proxy, ca, certificate, key, cluster: place, document })
    }

    /// `trusted` is the cache's certificate.
    pub fn through_cache(&self, trusted: &Path) -> anyhow::Result<String> {
        let mut document = self.document.clone();
        document["clusters"][self.cluster]["cluster"] =
            json!({"server": cache_url(), "certificate-authority": trusted});
        Ok(serde_saphyr::to_string(&document)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const KUBEADM: &str = "
current-context: here
contexts: [{name: other, context: {cluster: a, user: u}}, {name: here, context: {cluster: b, user: u}}]
clusters: [{name: a, cluster: {server: 'https://a'}}, {name: b, cluster: {server: 'https://b:6443', certificate-authority-data: Q0E=}}]
users: [{name: u, user: {client-certificate: pki/current.pem, client-key: /var/current.pem}}]";

    fn parse(text: &str) -> anyhow::Result<Kubeconfig> {
        Kubeconfig::parse(text.into(), Path::new("/etc/kubernetes"))
    }

    #[test]
    fn only_the_current_cluster_is_pointed_at_the_cache() {
        let read = parse(&KUBEADM.replace('\n', "\r\n")).unwrap();
        assert_eq!(
            [&read.ca, &read.certificate],
            [&Pem::Embedded("CA".into()), &Pem::File("/etc/kubernetes/pki/current.pem".into())]
        );
        let changed = read.through_cache(Path::new("/cache.crt")).unwrap();
        assert!(changed.contains("https://a") && !changed.contains("https://b") && changed.contains("pki/current.pem"));
        assert!(parse(&changed).err().unwrap().to_string().contains("points at the cache"));
    }

    #[test]
    fn kubelet_without_a_certificate_is_refused() {
        for (text, cause) in [
            (&*KUBEADM.replace("client-certificate", "token"), "no client-certificate"),
            ("{", "not YAML"),
            ("a: b", "contexts lack"),
        ] {
            assert!(parse(text).err().unwrap().to_string().contains(cause), "{text}");
        }
    }
}
