use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde_json::{Value, json};

use super::ask::{RESOURCES, View};
use super::entry::file_of;
use super::store::Store;
use super::sweep::sweep;

const ROOMY: usize = 1 << 20;

fn view(plural: &str, name: &str) -> View {
    View::of_one(
        RESOURCES.iter().find(|resource| resource.plural == plural).unwrap(),
        if plural == "persistentvolumes" { "" } else { "shop" },
        name,
    )
}

fn object(name: &str, version: u64, spec: Value) -> Value {
    json!({"metadata": {"name": name, "namespace": "shop", "uid": format!("uid-{name}"), "resourceVersion": version.to_string()}, "spec": spec})
}

fn path(folder: &Path, view: &View, name: &str) -> PathBuf {
    folder.join(&view.0).join(file_of(&object(name, 0, json!({}))))
}

/// What a cache that starts on this folder would answer.
fn after_restart(folder: &Path, view: &View) -> Option<Vec<Value>> {
    let (objects, _) = Store::open(folder.into(), ROOMY).read(view)?;
    Some(objects.iter().map(|json| serde_json::from_slice(json).unwrap()).collect())
}

#[test]
fn disk_follows_any_series_of_lists_and_events_with_unknown_fields() {
    for seed in 0..20 {
        let (folder, pods, mut rng) = (tempfile::tempdir().unwrap(), view("pods", ""), fastrand::Rng::with_seed(seed));
        let (store, mut truth) = (Store::open(folder.path().into(), ROOMY), std::collections::BTreeMap::new());
        assert_eq!(after_restart(folder.path(), &pods), None);
        store.replace(&pods, [].into_iter(), true);
        for version in 1..30 {
            let name = rng.choice(["a", "b", "c"]).unwrap();
            let (pod, is_missed) = (object(name, version, json!({"future": version})), rng.u8(..4) == 0);
            if rng.bool() {
                truth.insert(name, pod.clone())
            } else {
                truth.remove(name)
            };
            match truth.get(name) {
                _ if is_missed => store.replace(&pods, truth.values().cloned(), true),
                Some(_) => store.put(&pods, pod),
                None => store.remove(&pods, &pod),
            }
            if version % 7 == 1 {
                store.flush().unwrap();
                assert_eq!(after_restart(folder.path(), &pods), Some(truth.values().cloned().collect()), "seed {seed}");
            }
        }
    }
}

#[test]
fn heartbeat_and_stale_answer_cause_no_write_and_files_are_private() {
    let (folder, nodes) = (tempfile::tempdir().unwrap(), view("nodes", "n"));
    let store = Store::open(folder.path().into(), ROOMY);
    let hear = |version: u64, status: &str| {
        let mut node = object("n", version, json!({}));
        node["status"] = json!({"conditions": [{"status": status, "lastHeartbeatTime": version}]});
        store.replace(&nodes, [node].into_iter(), false);
        store.flush().unwrap();
        path(folder.path(), &nodes, "n").metadata().unwrap()
    };
    let first = hear(1, "True");
    assert_eq!([hear(5, "True").ino(), hear(4, "False").ino()], [first.ino(); 2]);
    assert_ne!(hear(6, "False").ino(), first.ino());
    assert_eq!([first.mode(), folder.path().join(&nodes.0).metadata().unwrap().mode()].map(|mode| mode & 0o77), [0, 0]);
}

#[test]
fn damaged_file_costs_one_object_and_never_makes_an_empty_list() {
    let (folder, pods) = (tempfile::tempdir().unwrap(), view("pods", ""));
    let (store, both) = (Store::open(folder.path().into(), ROOMY), ["a", "b"].map(|name| object(name, 1, json!({}))));
    store.replace(&pods, both.clone().into_iter(), true);
    store.flush().unwrap();
    std::fs::write(path(folder.path(), &pods, "a"), "holdfast-cache 1 0\n{").unwrap();
    assert_eq!(after_restart(folder.path(), &pods), Some(vec![both[1].clone()]));
    std::fs::write(path(folder.path(), &pods, "b"), "").unwrap();
    assert_eq!(after_restart(folder.path(), &pods), None);

    let store = Store::open(folder.path().into(), ROOMY);
    store.replace(&pods, both.clone().into_iter(), true);
    store.flush().unwrap();
    assert_eq!(after_restart(folder.path(), &pods), Some(both.into()));
}

#[test]
fn object_beyond_the_limit_or_the_disk_is_unknown_rather_than_absent() {
    let (folder, large, small) = (tempfile::tempdir().unwrap(), view("secrets", "large"), view("secrets", "small"));
    let store = Store::open(folder.path().into(), 10_000);
    store.replace(&large, [object("large", 1, json!("x".repeat(20_000)))].into_iter(), true);
    store.replace(&small, [].into_iter(), true);
    store.flush().unwrap();
    assert_eq!([&large, &small].map(|view| after_restart(folder.path(), view)), [None, Some(vec![])]);

    // A file in the folder's place makes every write fail.
    let blocked = folder.path().join(&small.0);
    std::fs::remove_dir_all(&blocked).and_then(|()| std::fs::write(&blocked, "")).unwrap();
    store.put(&small, object("small", 2, json!({})));
    assert!(store.flush().is_err());
    assert_eq!((store.read(&small).unwrap().0.len(), after_restart(folder.path(), &small)), (1, None));
    std::fs::remove_file(&blocked).and_then(|()| store.flush()).unwrap();
    assert_eq!(after_restart(folder.path(), &small).unwrap().len(), 1);
}

#[test]
fn what_only_a_deleted_pod_needed_is_dropped() {
    let folder = tempfile::tempdir().unwrap();
    let (store, pods) = (Store::open(folder.path().into(), ROOMY), view("pods", ""));
    let pod = object(
        "till",
        1,
        json!({"volumes": [{"secret": {"secretName": "key"}}, {"persistentVolumeClaim": {"claimName": "data"}}]}),
    );
    store.replace(&pods, [pod.clone()].into_iter(), true);
    for (view, spec) in [
        (view("secrets", "key"), json!({})),
        (view("persistentvolumeclaims", "data"), json!({"volumeName": "disk"})),
        (
            view("persistentvolumes", "disk"),
            json!({"csi": {"nodePublishSecretRef": {"name": "login", "namespace": "shop"}}}),
        ),
        (view("secrets", "login"), json!({})),
        (View("tokens-1".into()), json!({"boundObjectRef": {"uid": "uid-till"}})),
        (view("secrets", "unused"), json!({})),
    ] {
        store.replace(&view, [object("x", 1, spec)].into_iter(), false);
    }
    let left = || {
        sweep(&store, Duration::ZERO).unwrap();
        store.flush().unwrap();
        folder.path().read_dir().unwrap().count()
    };
    assert_eq!(left(), 6);
    store.remove(&pods, &pod);
    assert_eq!(left(), 1);
}
