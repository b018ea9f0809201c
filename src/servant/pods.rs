//! The two static pods, and the files that the cache's needs.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::Context;
use serde_json::{Value, json};

use super::HOST_ROOT;
use super::kubeconfig::{Kubeconfig, Pem};
use super::setup::{CacheSetup, file, write};
use crate::cache::{METRICS_PORT, short_hash};
use crate::keys;

pub const OBJECTS: &str = "objects";
pub const TLS: &str = "tls";

pub fn guard_path(setup: &CacheSetup) -> PathBuf {
    setup.static_pods.join("holdfast-guard.yaml")
}

pub fn cache_path(setup: &CacheSetup) -> PathBuf {
    setup.static_pods.join("holdfast-cache.yaml")
}

/// The one that the cache shows the kubelet.
pub fn certificate() -> PathBuf {
    file(TLS).join("tls.crt")
}

/// `mounts` are the host's path, the container's, and whether it is read-only.
fn pod(component: &str, mut container: Value, mounts: &[(&Path, &Path, bool)]) -> Value {
    let named = || mounts.iter().zip((0..).map(|index| format!("host-{index}")));
    container["volumeMounts"] = named()
        .map(|((_, inside, read_only), name)| json!({"name": name, "mountPath": inside, "readOnly": read_only}))
        .collect();
    let volumes: Vec<_> = named().map(|((host, ..), name)| json!({"name": name, "hostPath": {"path": host}})).collect();
    (container["name"], container["imagePullPolicy"]) = (component.into(), "IfNotPresent".into());
    let labels = keys::label::of(component);
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        // Not Holdfast's own namespace, which an uninstall removes.
        "metadata": {"name": format!("holdfast-{component}"), "namespace": "kube-system", "labels": labels},
        "spec": {
            "hostNetwork": true,
            "dnsPolicy": "Default",
            "priorityClassName": "system-node-critical",
            "priority": 2_000_001_000,
            "securityContext": {"runAsUser": 0},
            "containers": [container],
            "volumes": volumes,
        },
    })
}

pub fn guard(image: &str, change: &str) -> Value {
    let container =
        json!({"image": image, "args": ["node-servant", "guard", change], "securityContext": {"privileged": true}});
    let mut pod = pod("guard", container, &[(Path::new("/"), Path::new(HOST_ROOT), false)]);
    // A kubelet starts no static pod while one of the same name is still stopping, which can take it minutes.
    pod["metadata"]["name"] = format!("holdfast-guard-{change}").into();
    // systemd takes orders only from its own PID namespace.
    pod["spec"]["hostPID"] = true.into();
    pod
}

/// Writes the cache's files, and returns its pod and that pod's ID.
pub fn cache(
    setup: &CacheSetup,
    kubelet: &Kubeconfig,
    environment: &BTreeMap<String, String>,
) -> anyhow::Result<(Value, String)> {
    let (tls, objects) = (file(TLS), file(OBJECTS));
    for folder in [&tls, &objects] {
        std::fs::DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(folder)
            .with_context(|| format!("cannot create {}", folder.display()))?;
    }
    if !certificate().exists() {
        // Valid at any date: a node that reboots offline may have lost its clock.
        let made = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()])?;
        write(&tls.join("tls.key"), &made.signing_key.serialize_pem())
            .and_then(|()| write(&certificate(), &made.cert.pem()))?;
    }
    write(&tls.join("ca.crt"), &kubelet.ca.read()?)?;
    let place = |pem: &Pem, name: &str| match pem {
        Pem::File(path) => Ok(path.clone()),
        Pem::Embedded(text) => write(&tls.join(name), text).map(|()| tls.join(name)),
    };
    let own = [place(&kubelet.certificate, "kubelet.crt")?, place(&kubelet.key, "kubelet.key")?];
    // A kubelet that renews its certificate puts it here, whatever its kubeconfig says.
    let renewed = setup.certificates.join("kubelet-client-current.pem");
    let files =
        own.iter().chain([&renewed]).flat_map(|path| [path.clone(), path.canonicalize().unwrap_or(path.clone())]);
    let folders: BTreeSet<_> = files
        .filter_map(|path| Some(path.parent().filter(|folder| folder.is_dir())?.to_owned()))
        .chain([tls.clone()])
        .collect();
    let mounts: Vec<_> =
        folders.iter().map(|folder| (&**folder, &**folder, true)).chain([(&*objects, &*objects, false)]).collect();

    let mut arguments = vec![
        "cache".to_owned(),
        format!("--server={}", kubelet.server),
        format!("--tls-dir={}", tls.display()),
        format!("--objects-dir={}", objects.display()),
        format!("--max-size={}", setup.max_size),
        format!("--kubelet-certificate={},{}", own[0].display(), own[1].display()),
        format!("--kubelet-certificate={}", renewed.display()),
    ];
    arguments.extend(kubelet.server_name.iter().map(|name| format!("--server-name={name}")));
    let mut environment = environment.clone();
    environment.extend(kubelet.proxy.clone().map(|proxy| ("HTTPS_PROXY".into(), proxy)));
    let id = short_hash(&[json!([setup.image, arguments, environment, folders]).to_string().as_bytes()]);
    arguments.push(format!("--id={id}"));
    let container = json!({
        "image": setup.image,
        "args": arguments,
        "env": environment.iter().map(|(name, value)| json!({"name": name, "value": value})).collect::<Vec<_>>(),
        "livenessProbe": {"httpGet": {"host": "127.0.0.1", "path": "/healthz", "port": METRICS_PORT}, "timeoutSeconds": 5},
        "resources": {"requests": {"cpu": "10m", "memory": "24Mi"}},
        "securityContext": {"allowPrivilegeEscalation": false, "readOnlyRootFilesystem": true, "capabilities": {"drop": ["ALL"]}},
    });
    Ok((pod("cache", container, &mounts), id))
}
