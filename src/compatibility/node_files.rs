//! The files of the agent, the kubelet proxy and the node setup on an edge node.

use std::path::Path;

use serde_json::Value;

use super::fixtures::{Fixtures, assert_keeps, assert_round_trip, files_below, items, string};
use crate::edge::agent::outbox::Outbox;
use crate::edge::agent::pods::Pods;
use crate::edge::agent::{self, inhibit};
use crate::edge::kubeconfig::Kubeconfig;
use crate::edge::kubelet_proxy::request_info::RequestInfo;
use crate::edge::node_setup::{CacheOptions, CacheSetup, change, files, manifests};
use crate::edge::store::key::CacheKey;
use crate::edge::store::{Origin, Store};
use crate::pki::{TlsFiles, tls};

const OBJECTS: &str = "node/cache/objects";
const CACHE_SIZE: usize = 128 << 20;

fn file_name(path: &Path) -> &str {
    path.file_name().unwrap().to_str().unwrap()
}

pub async fn agent_reads_its_pod_list_requests_and_inhibit_files(fixtures: &Fixtures) {
    let copy = fixtures.copy("node/agent");

    let pods = Pods::open(copy.path().join("pods.json")).list().expect("pods.json is unreadable");
    assert_keeps("pods.json", &fixtures.json("node/agent/pods.json"), &pods);

    let requests: Value = fixtures.list("node/agent/requests").iter().map(|path| fixtures.json(path)).collect();
    assert_keeps("requests", &requests, &Outbox::open(copy.path().join("requests")).unwrap().pending());

    let reason = inhibit::reason(&agent::prepare_state_dir(copy.path()).unwrap()).expect("the inhibit file is ignored");
    assert!(reason.contains(fixtures.text("node/agent/inhibit/till").trim()), "{reason}");

    // The clean-up finds the agent's files only if they still have these names.
    agent::clear_state_dir(copy.path()).unwrap();
    assert_eq!(files_below(copy.path()), [copy.path().join("inhibit/till")]);
}

/// Reads every object from the recorded directory, and writes it to an empty one.
pub async fn cached_objects_keep_their_file_names_and_content(fixtures: &Fixtures) {
    let (old, new) = (fixtures.copy(OBJECTS), tempfile::tempdir().unwrap());
    let old_store = Store::open(old.path().into(), CACHE_SIZE);
    let new_store = Store::open(new.path().into(), CACHE_SIZE);

    for directory in std::fs::read_dir(old.path()).unwrap() {
        let key = CacheKey(file_name(&directory.unwrap().path()).to_owned());
        let cached = old_store.read(&key).unwrap_or_else(|| panic!("{key:?} is not found"));
        assert!(cached.is_complete, "{key:?} has an unreadable object");

        new_store.replace(&key, cached.objects.iter().map(|json| serde_json::from_slice(json).unwrap()), Origin::List);
    }
    new_store.flush().unwrap();

    let recorded = fixtures.list(OBJECTS);
    for path in &recorded {
        let written = std::fs::read_to_string(new.path().join(Path::new(path).strip_prefix(OBJECTS).unwrap()));
        assert_eq!(written.ok(), Some(fixtures.text(path)), "{path}");
    }
    assert_eq!(files_below(new.path()).len(), recorded.len());
}

/// With another key, a node that reboots offline after an upgrade would find none of its objects.
pub async fn kubelet_requests_keep_their_cache_keys(fixtures: &Fixtures) {
    for request in items(&fixtures.json("node/cache-keys.json")) {
        let method = string(&request["method"]).parse().unwrap();
        let uri = string(&request["uri"]).parse().unwrap();
        let body = hex::decode(string(&request["bodyHex"])).unwrap();

        let info = RequestInfo::parse(&method, &uri, &body).unwrap_or_else(|| panic!("{uri} is no longer cached"));
        assert_eq!(info.key.0, string(&request["key"]), "{uri}");
    }
}

pub async fn cache_can_serve_with_its_stored_certificate(fixtures: &Fixtures) {
    tls::install_provider();
    let files = TlsFiles::read(fixtures.copy("node/cache/tls").path()).unwrap();

    assert_eq!(files.chain, fixtures.text("node/cache/tls/tls.crt"));
    assert_eq!(files.key, fixtures.text("node/cache/tls/tls.key"));
    assert_eq!(files.ca, fixtures.text("node/cache/tls/ca.crt"));
    tls::server_from_files(&files).unwrap();
}

pub async fn node_setup_files_keep_every_field(fixtures: &Fixtures) {
    let content = |name: &str| {
        // The format's number is added when a file is saved, and belongs to none of the types.
        let mut content = fixtures.json(&format!("node/cache/{name}"));
        assert_eq!(content.as_object_mut().unwrap().remove("format"), Some(1.into()), "{name}");
        content
    };

    assert_round_trip::<change::Change>(files::CHANGE, &content(files::CHANGE));
    assert_round_trip::<change::Outcome>(files::OUTCOME, &content(files::OUTCOME));
    assert_round_trip::<CacheSetup>(files::SWITCHED_SETUP, &content(files::SWITCHED_SETUP));
    assert_round_trip::<CacheSetup>(files::VERIFIED_SETUP, &content(files::VERIFIED_SETUP));
}

pub async fn kubelet_kubeconfig_and_static_pods_are_recognized(fixtures: &Fixtures) {
    let (cache, kubernetes) = (fixtures.copy("node/cache"), fixtures.copy("node/kubernetes"));
    let original_path = cache.path().join(files::ORIGINAL_KUBECONFIG);
    assert!(Kubeconfig::points_at_cache(&kubernetes.path().join("kubelet.conf")));
    assert!(!Kubeconfig::points_at_cache(&original_path));

    let original = Kubeconfig::read(&original_path).unwrap();
    assert_eq!(original.text, fixtures.text("node/cache/kubelet.conf.original"));
    // That release kept no copy of kube-apiserver's address in the file, so only the original can be restored.
    assert!(Kubeconfig::read(&kubernetes.path().join("kubelet.conf")).is_err());

    // A kubelet that keeps that file must find the proxy at the same URL, with the same certificate.
    let proxy_cluster = |text: &str| {
        let document: Value = serde_saphyr::from_str(text).unwrap();
        items(&document["clusters"]).last().unwrap()["cluster"].clone()
    };
    let switched = original.through_cache(&manifests::serving_certificate_path()).unwrap();
    assert_eq!(proxy_cluster(&switched), proxy_cluster(&fixtures.text("node/kubernetes/kubelet.conf")));

    let cache_setup: CacheSetup = fixtures.parse("node/cache/proven.json");
    let wanted = CacheOptions::default().setup(Some(&cache_setup), &cache_setup.image).unwrap();
    assert_ne!(wanted, cache_setup, "convert would leave a proxy's password in this manifest");

    // Under another file name, an upgrade would leave the old static pod running beside the new one.
    let manifest = |path: &Path| fixtures.json(&format!("node/kubernetes/manifests/{}", file_name(path)));
    assert_eq!(manifest(&manifests::guard_path(&cache_setup))["spec"]["containers"][0]["name"], "guard");

    let cache_pod = manifest(&manifests::cache_path(&cache_setup));
    let arguments = items(&cache_pod["spec"]["containers"][0]["args"]);
    for (flag, directory) in [("--objects-dir", files::OBJECTS_DIR), ("--tls-dir", files::TLS_DIR)] {
        let argument = format!("{flag}={}", files::path(directory).display());
        assert!(arguments.contains(&argument.as_str().into()), "the recorded cache does not run with {argument}");
    }
}
