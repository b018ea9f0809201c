//! Builds the static pod manifests of the guard and the kubelet proxy, and writes the TLS files that the proxy's pod
//! mounts.
//!
//! The kubelet proxy's manifest contains an ID, which is a hash of its settings and of the change that wrote it. The
//! running proxy reports that ID in a metric, so the guard can tell a new proxy from the one that it replaces. The
//! settings alone would not do: if someone has edited the manifest, the kubelet replaces a proxy that has the same ones.
//!
//! Anyone who can read pods sees a static pod's manifest in its mirror pod. So nothing secret goes into a manifest, or
//! into that hash.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use serde_json::{Value, json};

use super::change::Change;
use super::files::{self, OBJECTS_DIR, RUNTIME_DIR, TLS_DIR};
use super::{CacheSetup, HOST_ROOT};
use crate::edge::kubeconfig::{Kubeconfig, Pem};
use crate::edge::kubelet_proxy::{IN_USE_PATH, METRICS_PORT, PROXY_CREDENTIALS_FILE, variable};
use crate::edge::store::key::short_hash;
use crate::edge::{name_servers, offline_api, site_file};
use crate::keys;
use crate::net::proxy::URL_VARIABLES;
use crate::parse::split_credentials;
use crate::pki::{self, valid_at_any_date};

/// The value of the PriorityClass `system-node-critical`.
const NODE_CRITICAL_PRIORITY: i32 = 2_000_001_000;

/// The kubelet proxy's static pod.
pub struct CachePod {
    pub manifest: Value,
    /// The ID that this pod will report in `holdfast_cache_info`.
    pub id: String,
}

/// A hostPath volume and its mount.
struct HostMount<'a> {
    host_path: &'a Path,
    mount_path: &'a Path,
    read_only: bool,
}

/// The files in which the kubelet proxy looks for the kubelet's client certificate.
struct KubeletCredentials {
    certificate: PathBuf,
    key: PathBuf,
    /// A kubelet that renews its certificate puts it here with its key, whatever its kubeconfig says.
    renewed: PathBuf,
}

/// The existing directories that hold these files, and those that hold their targets if they are symbolic links.
///
/// Directories are mounted instead of files, so that the kubelet proxy sees a file that is replaced.
fn directories_of(paths: &[&PathBuf]) -> BTreeSet<PathBuf> {
    let mut directories = BTreeSet::new();
    for file in paths {
        for path in [file, &files::resolve_links(file)] {
            directories.extend(path.parent().filter(|parent| parent.is_dir()).map(Path::to_owned));
        }
    }
    directories
}

pub fn guard_path(setup: &CacheSetup) -> PathBuf {
    setup.static_pods.join("holdfast-guard.yaml")
}

pub fn cache_path(setup: &CacheSetup) -> PathBuf {
    setup.static_pods.join("holdfast-cache.yaml")
}

/// The certificate that the kubelet proxy presents to the kubelet.
pub fn serving_certificate_path() -> PathBuf {
    files::path(TLS_DIR).join("tls.crt")
}

/// The manifest of the guard that applies one change.
pub fn guard_pod(image: &str, change_id: &str) -> Value {
    let container = json!({
        "image": image,
        "args": ["node-servant", "guard", change_id],
        "securityContext": {"privileged": true},
    });
    let host_root = HostMount { host_path: Path::new("/"), mount_path: Path::new(HOST_ROOT), read_only: false };

    let mut pod = static_pod("guard", container, &[host_root]);
    // A kubelet starts no static pod while one of the same name is still stopping, which can take minutes.
    pod["metadata"]["name"] = format!("holdfast-guard-{change_id}").into();
    // systemd accepts commands only from its own PID namespace.
    pod["spec"]["hostPID"] = true.into();
    pod
}

/// Creates the kubelet proxy's directories and TLS files, and returns its pod. It does not write the manifest.
pub fn prepare_cache_pod(setup: &CacheSetup, kubeconfig: &Kubeconfig, change: &Change) -> anyhow::Result<CachePod> {
    files::create_directory(&files::path(TLS_DIR))?;
    files::create_directory(&files::path(OBJECTS_DIR))?;
    files::create_directory(Path::new(keys::STATE_DIR))?;
    ensure_serving_certificate()?;
    files::write(&files::path(TLS_DIR).join("ca.crt"), &kubeconfig.ca.read()?)?;

    let credentials = KubeletCredentials {
        certificate: ensure_in_file(&kubeconfig.certificate, "kubelet.crt")?,
        key: ensure_in_file(&kubeconfig.key, "kubelet.key")?,
        renewed: setup.certificates.join("kubelet-client-current.pem"),
    };

    let mut environment = change.environment.clone();
    if let Some(proxy) = &kubeconfig.proxy {
        environment.insert("HTTPS_PROXY".into(), proxy.clone());
    }
    let proxy_credentials_path = files::path(TLS_DIR).join(PROXY_CREDENTIALS_FILE);
    match take_proxy_credentials(&mut environment) {
        Some(proxy_credentials) => files::write(&proxy_credentials_path, &proxy_credentials)?,
        None => files::remove(&proxy_credentials_path)?,
    }

    Ok(cache_pod(setup, kubeconfig, &credentials, &environment, change))
}

/// Removes the user name and password from each proxy URL, and returns those of the URL that takes precedence.
fn take_proxy_credentials(environment: &mut BTreeMap<String, String>) -> Option<String> {
    let mut urls = URL_VARIABLES.iter().filter_map(|name| environment.get(*name));
    let url_in_effect = urls.find(|url| !url.is_empty());
    let credentials = url_in_effect.and_then(|url| split_credentials(url.trim()).1.map(str::to_owned));

    for value in environment.values_mut() {
        *value = split_credentials(value).0;
    }
    credentials
}

fn ensure_serving_certificate() -> anyhow::Result<()> {
    // An earlier release made one that starts in 1975, which a kubelet rejects if its clock has been reset.
    let existing = pki::read_file(&serving_certificate_path()).and_then(|pem| pki::certificates(&pem));
    let start = existing.ok().and_then(|chain| Some(pki::validity(chain.first()?).ok()?.0));
    if start == Some(Timestamp::UNIX_EPOCH) {
        return Ok(());
    }

    let key = rcgen::KeyPair::generate()?;
    let certificate = valid_at_any_date(rcgen::CertificateParams::new(["127.0.0.1".to_owned()])?).self_signed(&key)?;
    // The key is written first, so that a valid certificate never exists without it.
    files::write(&files::path(TLS_DIR).join("tls.key"), &key.serialize_pem())?;
    files::write(&serving_certificate_path(), &certificate.pem())
}

/// Returns the path of a PEM's file. An embedded PEM is first written to the TLS directory as `name`.
fn ensure_in_file(pem: &Pem, name: &str) -> anyhow::Result<PathBuf> {
    match pem {
        Pem::File(path) => Ok(path.clone()),
        Pem::Embedded(text) => {
            let path = files::path(TLS_DIR).join(name);
            files::write(&path, text)?;
            Ok(path)
        }
    }
}

fn cache_pod(
    setup: &CacheSetup,
    kubeconfig: &Kubeconfig,
    credentials: &KubeletCredentials,
    environment: &BTreeMap<String, String>,
    change: &Change,
) -> CachePod {
    let tls_dir = files::path(TLS_DIR);
    let objects_dir = files::path(OBJECTS_DIR);

    let mut arguments = vec![
        "cache".to_owned(),
        format!("--server={}", kubeconfig.server),
        format!("--tls-dir={}", tls_dir.display()),
        format!("--objects-dir={}", objects_dir.display()),
        format!("--max-size={}", setup.max_size),
        format!("--kubelet-certificate={},{}", credentials.certificate.display(), credentials.key.display()),
        format!("--kubelet-certificate={}", credentials.renewed.display()),
    ];
    if let Some(name) = &kubeconfig.server_name {
        arguments.push(format!("--server-name={name}"));
    }

    let mut environment = environment.clone();
    // Otherwise glibc keeps free memory apart for each thread.
    environment.insert("MALLOC_ARENA_MAX".into(), "1".into());
    let mut read_files = vec![&credentials.certificate, &credentials.key, &credentials.renewed];
    if setup.reads_kubeconfig() {
        environment.insert(variable::KUBECONFIG.into(), setup.kubeconfig.display().to_string());
        read_files.push(&setup.kubeconfig);
        if let Pem::File(ca) = &kubeconfig.ca {
            read_files.push(ca);
        }
    }

    let mut read_only_dirs = directories_of(&read_files);
    read_only_dirs.insert(tls_dir);
    if setup.serves_pods() {
        let site_file = Path::new(keys::STATE_DIR).join(site_file::NAME);
        environment.insert(variable::POD_API_ADDRESS.into(), offline_api::ADDRESS.to_string());
        environment.insert(variable::OFFLINE_API.into(), setup.offline_api.to_string());
        environment.insert(variable::SITE_FILE.into(), site_file.display().to_string());
        environment.insert(variable::RUNTIME_DIR.into(), RUNTIME_DIR.into());
        read_only_dirs.insert(keys::STATE_DIR.into());
    }

    let same_path = |path, read_only| HostMount { host_path: path, mount_path: path, read_only };
    let mut mounts: Vec<_> = read_only_dirs.iter().map(|directory| same_path(directory.as_path(), true)).collect();
    mounts.push(same_path(objects_dir.as_path(), false));
    mounts.extend(setup.serves_pods().then(|| same_path(Path::new(RUNTIME_DIR), false)));

    let hashed_settings =
        json!([change.id, setup.image, arguments, environment, read_only_dirs, change.name_servers]).to_string();
    let id = short_hash(&[hashed_settings.as_bytes()]);
    arguments.push(format!("--id={id}"));

    let env: Vec<_> = environment.iter().map(|(name, value)| json!({"name": name, "value": value})).collect();
    let mut container = json!({
        "image": setup.image,
        "args": arguments,
        "env": env,
        "livenessProbe": {
            "httpGet": {"host": "127.0.0.1", "path": "/healthz", "port": METRICS_PORT},
            "timeoutSeconds": 5,
        },
        "resources": {"requests": {"cpu": "10m", "memory": "24Mi"}},
        "securityContext": {
            "allowPrivilegeEscalation": false,
            "readOnlyRootFilesystem": true,
            "capabilities": {"drop": ["ALL"]},
        },
    });
    if setup.reads_kubeconfig() {
        let in_use = json!({"host": "127.0.0.1", "path": IN_USE_PATH, "port": METRICS_PORT});
        container["readinessProbe"] = json!({"httpGet": in_use, "periodSeconds": 3, "timeoutSeconds": 5});
    }
    if setup.serves_pods() {
        // For the link-local address.
        container["securityContext"]["capabilities"]["add"] = json!(["NET_ADMIN"]);
    }

    let mut manifest = static_pod("cache", container, &mounts);
    name_servers::add_to(&mut manifest, &change.name_servers);
    CachePod { manifest, id }
}

/// Wraps one container in a pod that runs as root on the host's network.
fn static_pod(component: &str, mut container: Value, mounts: &[HostMount]) -> Value {
    let mut volumes = Vec::new();
    let mut volume_mounts = Vec::new();
    for (index, mount) in mounts.iter().enumerate() {
        let name = format!("host-{index}");
        let kind = if mount.host_path == Path::new(RUNTIME_DIR) { "DirectoryOrCreate" } else { "" };
        volumes.push(json!({"name": name, "hostPath": {"path": mount.host_path, "type": kind}}));
        volume_mounts.push(json!({"name": name, "mountPath": mount.mount_path, "readOnly": mount.read_only}));
    }
    container["volumeMounts"] = volume_mounts.into();
    container["name"] = component.into();
    container["imagePullPolicy"] = "IfNotPresent".into();

    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "name": format!("holdfast-{component}"),
            "namespace": keys::KUBE_SYSTEM,
            "labels": keys::label::for_component(component),
        },
        "spec": {
            "hostNetwork": true,
            "dnsPolicy": "Default",
            "priorityClassName": "system-node-critical",
            "priority": NODE_CRITICAL_PRIORITY,
            "securityContext": {"runAsUser": 0, "seLinuxOptions": {"type": keys::SELINUX_HOST_ACCESS}},
            "containers": [container],
            "volumes": volumes,
        },
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_variable_keeps_its_password_and_the_one_in_effect_is_returned() {
        let variables = |upper: &str, lower: &str| {
            BTreeMap::from([("HTTPS_PROXY".to_owned(), upper.to_owned()), ("https_proxy".into(), lower.into())])
        };

        for (upper, stripped, expected) in
            [("http://ann:1@a", "http://a", Some("ann:1")), ("http://a", "http://a", None), ("", "", Some("bob:2"))]
        {
            let mut environment = variables(upper, "bob:2@b:3128");
            assert_eq!(take_proxy_credentials(&mut environment).as_deref(), expected);
            assert_eq!(environment, variables(stripped, "b:3128"));
        }
    }
}
