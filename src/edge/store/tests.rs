//! Tests of what the store leaves on disk, and of what a restarted process reads back.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::fixture::{LARGE_LIMIT, key, object};
use super::key::CacheKey;
use super::{Origin, Store, entry};

fn object_path(directory: &Path, key: &CacheKey, name: &str) -> PathBuf {
    directory.join(&key.0).join(entry::file_name(&object(name, 0, json!({}))))
}

/// What a store that is opened on this directory reads.
fn after_restart(directory: &Path, key: &CacheKey) -> Option<Vec<Value>> {
    let cached = Store::open(directory.into(), LARGE_LIMIT).read(key)?;
    Some(cached.objects.iter().map(|json| serde_json::from_slice(json).unwrap()).collect())
}

#[test]
fn names_on_disk_stay_the_same() {
    let directory = tempfile::tempdir().unwrap();
    let store = Store::open(directory.path().into(), LARGE_LIMIT);
    store.replace(&key("secrets", "tls.key-1"), [object("tls.key-1", 1, json!({}))], Origin::SingleObject);
    store.flush().unwrap();

    let collection = directory.path().join("secrets-34780a50db648562c8415225");
    assert!(collection.join("tlskey-1.211114f49362e10c7e6a66c1").is_file());
    assert!(collection.join("listed").is_file());
    assert_eq!(CacheKey::for_token("/path", b"body").0, "tokens-ba5dfd849fad208037f988d4");
}

#[test]
fn disk_follows_any_series_of_lists_and_events_with_unknown_fields() {
    for seed in 0..20 {
        let mut random = fastrand::Rng::with_seed(seed);
        let directory = tempfile::tempdir().unwrap();
        let store = Store::open(directory.path().into(), LARGE_LIMIT);
        let pods = key("pods", "");
        let mut expected = BTreeMap::new();
        assert_eq!(after_restart(directory.path(), &pods), None);
        store.replace(&pods, [], Origin::List);

        for version in 1..30 {
            let name = random.choice(["a", "b", "c"]).unwrap();
            let pod = object(name, version, json!({"future": version}));
            let event_is_missed = random.u8(..4) == 0;
            let pod_exists = random.bool();
            if pod_exists {
                expected.insert(name, pod.clone());
            } else {
                expected.remove(name);
            }

            if event_is_missed {
                store.replace(&pods, expected.values().cloned(), Origin::List);
            } else if pod_exists {
                store.put(&pods, pod);
            } else {
                store.remove(&pods, &pod);
            }

            if version % 7 == 1 {
                store.flush().unwrap();
                let expected = expected.values().cloned().collect();
                assert_eq!(after_restart(directory.path(), &pods), Some(expected), "seed {seed}");
            }
        }
    }
}

#[test]
fn heartbeat_and_stale_response_cause_no_write_and_files_are_private() {
    let directory = tempfile::tempdir().unwrap();
    let store = Store::open(directory.path().into(), LARGE_LIMIT);
    let nodes = key("nodes", "n");
    let store_node = |version: u64, status: &str| {
        let mut node = object("n", version, json!({}));
        node["status"] = json!({"conditions": [{"status": status, "lastHeartbeatTime": version}]});
        store.replace(&nodes, [node], Origin::SingleObject);
        store.flush().unwrap();
        object_path(directory.path(), &nodes, "n").metadata().unwrap()
    };

    // Each write gives the file a new inode.
    let first = store_node(1, "True");
    assert_eq!(store_node(5, "True").ino(), first.ino(), "a heartbeat");
    assert_eq!(store_node(4, "False").ino(), first.ino(), "a stale response");
    assert_ne!(store_node(6, "False").ino(), first.ino(), "a real change");

    let collection = directory.path().join(&nodes.0).metadata().unwrap();
    assert_eq!(first.mode() & 0o77, 0);
    assert_eq!(collection.mode() & 0o77, 0);
}

#[test]
fn damaged_file_costs_one_object_and_never_makes_an_empty_list() {
    let directory = tempfile::tempdir().unwrap();
    let store = Store::open(directory.path().into(), LARGE_LIMIT);
    let pods = key("pods", "");
    let both = ["a", "b"].map(|name| object(name, 1, json!({})));
    store.replace(&pods, both.clone(), Origin::List);
    store.flush().unwrap();

    std::fs::write(object_path(directory.path(), &pods, "a"), "holdfast-cache 1 0\n{").unwrap();
    assert_eq!(after_restart(directory.path(), &pods), Some(vec![both[1].clone()]));
    std::fs::write(object_path(directory.path(), &pods, "b"), "").unwrap();
    assert_eq!(after_restart(directory.path(), &pods), None);

    // The next list repairs both files.
    let store = Store::open(directory.path().into(), LARGE_LIMIT);
    store.replace(&pods, both.clone(), Origin::List);
    store.flush().unwrap();
    assert_eq!(after_restart(directory.path(), &pods), Some(both.into()));
}

#[test]
fn object_that_is_too_large_or_cannot_be_written_is_unknown_rather_than_absent() {
    let directory = tempfile::tempdir().unwrap();
    let store = Store::open(directory.path().into(), 10_000);
    let large = key("secrets", "large");
    let small = key("secrets", "small");
    store.replace(&large, [object("large", 1, json!("x".repeat(20_000)))], Origin::List);
    store.replace(&small, [], Origin::List);
    store.flush().unwrap();
    assert_eq!(after_restart(directory.path(), &large), None);
    assert_eq!(after_restart(directory.path(), &small), Some(vec![]));

    // A file in place of the collection's directory makes every write fail.
    let blocked = directory.path().join(&small.0);
    std::fs::remove_dir_all(&blocked).unwrap();
    std::fs::write(&blocked, "").unwrap();
    store.put(&small, object("small", 2, json!({})));
    assert!(store.flush().is_err());
    assert_eq!(store.read(&small).unwrap().objects.len(), 1);
    assert_eq!(after_restart(directory.path(), &small), None);

    std::fs::remove_file(&blocked).unwrap();
    store.flush().unwrap();
    assert_eq!(after_restart(directory.path(), &small).unwrap().len(), 1);
}

#[test]
fn older_copy_is_dropped_when_an_update_does_not_fit() {
    let directory = tempfile::tempdir().unwrap();
    let store = Store::open(directory.path().into(), 20_000);
    let (secret, pods) = (key("secrets", "key"), key("pods", ""));
    let small = |name, version| object(name, version, json!("old"));
    let large = |name, version| object(name, version, json!("x".repeat(20_000)));
    store.replace(&secret, [small("key", 1)], Origin::SingleObject);
    store.replace(&pods, [small("a", 1), small("b", 5)], Origin::List);
    store.flush().unwrap();

    store.replace(&secret, [large("key", 2)], Origin::SingleObject);
    store.put(&pods, large("a", 2));
    // Responses that arrive late change nothing.
    store.replace(&secret, [small("key", 1)], Origin::SingleObject);
    store.put(&pods, large("b", 4));
    assert!(store.read(&secret).is_none());

    store.flush().unwrap();
    assert_eq!(after_restart(directory.path(), &secret), None);
    assert_eq!(after_restart(directory.path(), &pods), Some(vec![small("b", 5)]));
}

#[test]
fn object_that_did_not_fit_is_listed_again_once_there_is_room() {
    let directory = tempfile::tempdir().unwrap();
    let store = Store::open(directory.path().into(), 20_000);
    let list = |name| store.replace(&key("secrets", name), [object(name, 1, json!("x".repeat(12_000)))], Origin::List);
    let second = key("secrets", "second");
    list("first");
    list("second");
    assert!(store.start_watch(&second).is_some(), "another list would not fit either");

    store.remove_collection(&key("secrets", "first"));
    assert!(store.start_watch(&second).is_none());
    list("second");
    assert!(store.start_watch(&second).is_some() && store.read(&second).is_some());
}

#[test]
fn pod_can_still_grow_in_a_store_that_secrets_have_filled() {
    let directory = tempfile::tempdir().unwrap();
    let store = Store::open(directory.path().into(), LARGE_LIMIT);
    let pods = key("pods", "");
    store.replace(&pods, [object("till", 1, json!({}))], Origin::List);
    for number in 0..300 {
        store.replace(&key("secrets", &number.to_string()), [object("key", 1, json!({}))], Origin::List);
    }

    let grown = object("till", 2, json!("x".repeat(9000)));
    store.put(&pods, grown.clone());
    assert_eq!(store.read(&pods).unwrap().objects, [grown.to_string().into_bytes()]);
}
