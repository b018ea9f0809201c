//! Reads from the kubelet's kubeconfig what the kubelet proxy needs, and makes a copy that points at the proxy.
//!
//! The copy keeps every field, including the cluster with kube-apiserver's address and CA. It adds a second cluster for
//! the proxy, and makes that the current one. The proxy goes on reading the first, so an operator changes the address or
//! the CA in the same way as on any other node.

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::KUBELET_PROXY_PORT;
use crate::k8s::to_yaml;
use crate::pki::read_file;

/// The proxy's cluster has the name of the real one, followed by this.
const CACHE_CLUSTER_SUFFIX: &str = "-via-holdfast-cache";

/// A certificate or key, which a kubeconfig either refers to or contains.
#[derive(Debug, PartialEq)]
pub enum Pem {
    File(PathBuf),
    Embedded(String),
}

impl Pem {
    /// Takes the PEM from `FIELD-data` in `section`, or else from `FIELD`, which is a path relative to `directory`.
    fn from_field(section: &Value, field: &str, directory: &Path) -> anyhow::Result<Self> {
        if let Some(encoded) = string_field(section, &format!("{field}-data")) {
            let decoded = BASE64_STANDARD.decode(encoded.trim())?;
            return Ok(Self::Embedded(String::from_utf8(decoded)?));
        }

        let path = string_field(section, field)
            .with_context(|| format!("it has no {field}, which the kubelet proxy needs"))?;
        Ok(Self::File(directory.join(path)))
    }

    pub fn read(&self) -> anyhow::Result<String> {
        match self {
            Self::File(path) => read_file(path),
            Self::Embedded(text) => Ok(text.clone()),
        }
    }
}

/// A kubeconfig that points at kube-apiserver, with the cluster and the user of its current context.
pub struct Kubeconfig {
    /// The text to restore. It is the file's exact content, unless that points at the kubelet proxy.
    pub text: String,
    pub server: String,
    pub server_name: Option<String>,
    pub proxy: Option<String>,
    pub ca: Pem,
    pub certificate: Pem,
    pub key: Pem,
    document: Value,
    /// The index of the current context in `contexts`.
    context_index: usize,
}

impl Kubeconfig {
    /// Whether the file at `path` is one that [`Self::through_cache`] has made.
    pub fn points_at_cache(path: &Path) -> bool {
        std::fs::read_to_string(path).is_ok_and(|text| text.contains(&cache_url()))
    }

    /// For a file that points at the kubelet proxy, this gives the kubeconfig without that change.
    ///
    /// It fails if the user has no client certificate, or if the file does not say where kube-apiserver is.
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        let text = std::fs::read_to_string(path)
            .with_context(|| format!("cannot read {}; name the file with --kubelet-kubeconfig", path.display()))?;
        let directory = path.parent().unwrap_or(path);
        Self::parse(text, directory).with_context(|| format!("cannot use {}", path.display()))
    }

    fn parse(text: String, directory: &Path) -> anyhow::Result<Self> {
        // The parser's error is dropped, because it can quote the file, which may contain a private key.
        let mut document: Value = serde_saphyr::from_str(&text).ok().context("it is not YAML")?;

        let context_index = index_by_name(&document, "contexts", &document["current-context"])?;
        let text = if remove_cache_cluster(&mut document, context_index) { to_yaml(&document)? } else { text };

        let context = &document["contexts"][context_index]["context"];
        let cluster_index = index_by_name(&document, "clusters", &context["cluster"])?;
        let cluster = &document["clusters"][cluster_index]["cluster"];
        let user_index = index_by_name(&document, "users", &context["user"])?;
        let user = &document["users"][user_index]["user"];

        let server = string_field(cluster, "server").context("it names no server")?;
        ensure!(
            server != cache_url(),
            "it points at the kubelet proxy, and the original is lost; put kube-apiserver's URL and CA back"
        );

        Ok(Self {
            text,
            server,
            server_name: string_field(cluster, "tls-server-name"),
            proxy: string_field(cluster, "proxy-url"),
            ca: Pem::from_field(cluster, "certificate-authority", directory)?,
            certificate: Pem::from_field(user, "client-certificate", directory)?,
            key: Pem::from_field(user, "client-key", directory)?,
            context_index,
            document,
        })
    }

    /// Returns the text of a kubeconfig that points at the kubelet proxy, and trusts only the proxy's certificate.
    pub fn through_cache(&self, cache_certificate: &Path) -> anyhow::Result<String> {
        let mut document = self.document.clone();
        let current_cluster = &mut document["contexts"][self.context_index]["context"]["cluster"];
        let name = format!("{}{CACHE_CLUSTER_SUFFIX}", current_cluster.as_str().unwrap_or_default());
        *current_cluster = name.as_str().into();

        let cluster = json!({"server": cache_url(), "certificate-authority": cache_certificate});
        let clusters = document["clusters"].as_array_mut().context("it has no clusters")?;
        clusters.push(json!({"name": name, "cluster": cluster}));

        // With the quotes, the usual `sed 's/server: .*/.../'` changes kube-apiserver's address and not the proxy's.
        let url = cache_url();
        Ok(to_yaml(&document)?.replace(&format!("server: {url}"), &format!("\"server\": {url}")))
    }

    /// Whether the two say the same, however they are formatted.
    pub fn is_equivalent_to(&self, other: &Self) -> bool {
        self.document == other.document
    }
}

/// Undoes [`Kubeconfig::through_cache`]. Returns whether there was anything to undo.
fn remove_cache_cluster(document: &mut Value, context_index: usize) -> bool {
    let Some(current_cluster) = document.pointer_mut(&format!("/contexts/{context_index}/context/cluster")) else {
        return false;
    };
    let Some(real_name) = current_cluster.as_str().and_then(|name| name.strip_suffix(CACHE_CLUSTER_SUFFIX)) else {
        return false;
    };

    let real_name = Value::from(real_name);
    let cache_name = std::mem::replace(current_cluster, real_name);
    if let Some(clusters) = document["clusters"].as_array_mut() {
        clusters.retain(|cluster| cluster["name"] != cache_name);
    }
    true
}

fn cache_url() -> String {
    format!("https://127.0.0.1:{}", KUBELET_PROXY_PORT)
}

/// Finds the entry called `name` in one of the lists `contexts`, `clusters` and `users`.
fn index_by_name(document: &Value, list: &str, name: &Value) -> anyhow::Result<usize> {
    let mut entries = document[list].as_array().into_iter().flatten();
    let index = entries.position(|entry| name.is_string() && entry["name"] == *name);
    index.with_context(|| format!("its {list} lack the current one"))
}

/// An empty string counts as missing.
fn string_field(section: &Value, field: &str) -> Option<String> {
    section[field].as_str().filter(|text| !text.is_empty()).map(str::to_owned)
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

    fn parse_error(text: &str) -> String {
        parse(text).err().expect("the kubeconfig was accepted").to_string()
    }

    #[test]
    fn only_the_current_cluster_is_pointed_at_the_cache() {
        let original = parse(&KUBEADM.replace('\n', "\r\n")).unwrap();
        assert_eq!(original.ca, Pem::Embedded("CA".into()));
        assert_eq!(original.certificate, Pem::File("/etc/kubernetes/pki/current.pem".into()));

        let changed = original.through_cache(Path::new("/cache.crt")).unwrap();
        let as_the_kubelet_reads_it: Value = serde_saphyr::from_str(&changed).unwrap();
        assert_eq!(as_the_kubelet_reads_it["contexts"][0]["context"]["cluster"], "a");
        assert_eq!(
            as_the_kubelet_reads_it["contexts"][1]["context"]["cluster"],
            as_the_kubelet_reads_it["clusters"][2]["name"]
        );
        assert_eq!(as_the_kubelet_reads_it["clusters"][2]["cluster"]["server"], cache_url());
        assert!(parse(&changed).unwrap().is_equivalent_to(&original));
    }

    #[test]
    fn long_ca_stays_on_the_line_of_its_key() {
        let ca = format!("certificate-authority-data: {}", "QUJD".repeat(400));
        let original = parse(&KUBEADM.replace("certificate-authority-data: Q0E=", &ca)).unwrap();

        let changed = original.through_cache(Path::new("/cache.crt")).unwrap();
        assert!(changed.contains(&ca) && parse(&changed).unwrap().text.contains(&ca), "{changed}");
    }

    #[test]
    fn new_address_in_a_file_that_points_at_the_cache_is_read_and_restored() {
        let changed = parse(KUBEADM).unwrap().through_cache(Path::new("/cache.crt")).unwrap();
        assert!(!changed.contains("server: https://127"), "{changed}");

        let moved = parse(&changed.replace("https://b:6443", "https://c:6443")).unwrap();
        assert_eq!(moved.server, "https://c:6443");
        assert!(moved.text.contains("https://c:6443") && !moved.text.contains("127.0.0.1"), "{}", moved.text);
    }

    #[test]
    fn unusable_kubeconfig_is_rejected_with_the_cause() {
        let without_certificate = KUBEADM.replace("client-certificate", "token");

        assert!(parse_error(&without_certificate).contains("no client-certificate"));
        assert!(parse_error(&KUBEADM.replace("https://b:6443", &cache_url())).contains("points at the kubelet proxy"));
        assert!(parse_error("{").contains("not YAML"));
        assert!(parse_error("a: b").contains("contexts lack"));
    }
}
