//! Tests of which entries the record keeps, saves and refuses.

use serde_json::json;

use super::*;

const RETENTION: SignedDuration = SignedDuration::from_mins(10);

fn at(second: i64) -> Timestamp {
    Timestamp::from_second(1_800_000_000 + second).unwrap()
}

fn entry(node_ports: std::ops::Range<i32>, version: u64, second: i64) -> Entry {
    let ports: Vec<_> = node_ports.map(|node_port| json!({"port": 80, "nodePort": node_port})).collect();
    let spec = serde_json::from_value(json!({"type": "NodePort", "ports": ports})).unwrap();
    Entry::new(spec, ResourceVersion(version), at(second))
}

fn first_port(record: &Record, key: &ServiceKey, second: i64) -> Option<i32> {
    let Lookup::Found(entry) = record.look_up(key, at(second)) else { return None };
    entry.spec.held_ports().next()
}

/// Applies the record's changes to `data`, as a write of the ConfigMap would.
fn save(record: &mut Record, data: &mut BTreeMap<String, String>, second: i64) {
    record.load(None, data.clone());
    for (ServiceKey(key), change) in record.changes(at(second)) {
        match change {
            Some(text) => data.insert(key, text),
            None => data.remove(&key),
        };
    }
    record.load(None, data.clone());
}

#[test]
fn newest_release_wins_in_whichever_order_the_replicas_save() {
    let key = ServiceKey::new("shop", "web");
    // The replica with the older release has a watch that lags, so it has the later time.
    let releases = [entry(30001..30002, 5, 2), entry(30002..30003, 9, 1)];
    for order in [[0, 1], [1, 0]] {
        let mut data = BTreeMap::new();
        let mut reader = Record::new(RETENTION);
        for index in order {
            let mut record = Record::new(RETENTION);
            record.add(&key, releases[index].clone()).unwrap();
            save(&mut record, &mut data, 3);
            assert!(!record.needs_saving(at(3)));
        }
        reader.load(None, data);
        assert_eq!([3, 600, 601].map(|second| first_port(&reader, &key, second)), [Some(30002), Some(30002), None]);
    }
}

#[test]
fn release_is_saved_once_and_again_when_it_is_repeated_later() {
    let key = ServiceKey::new("shop", "web");
    let mut record = Record::new(RETENTION);
    // An older server wrote this, without a version.
    let text = json!({"format": 1, "at": at(0), "spec": entry(30001..30002, 0, 0).spec}).to_string();
    record.load(None, [(key.0.clone(), text)].into());

    for (second, is_unsaved) in [(1, false), (500, true)] {
        record.add(&key, entry(30001..30002, 7, second)).unwrap();
        assert_eq!(record.is_unsaved(&key), is_unsaved);
    }
    assert_eq!(first_port(&record, &key, 1000), Some(30001));
}

#[test]
fn damaged_entry_is_reported_and_then_removed() {
    let key = ServiceKey::new("shop", "web");
    let mut record = Record::new(RETENTION);
    record.load(None, [(key.0.clone(), "{".into())].into());
    assert!(matches!(record.look_up(&key, at(0)), Lookup::Damaged));
    assert_eq!(record.changes(at(0)), [(key, None)].into());
}

#[test]
fn flood_in_one_namespace_is_refused_and_leaves_room_for_500_services_of_another() {
    let mut record = Record::new(RETENTION);
    let mut add = |namespace: &str, number: usize, ports: i32, second| {
        record.add(&ServiceKey::new(namespace, &format!("service-{number}")), entry(30000..30000 + ports, 1, second))
    };

    add("shop", 0, 1, 0).unwrap();
    let accepted = (0..1000).filter(|number| add("flood", *number, 20, 1).is_ok()).count();
    assert!((300..1000).contains(&accepted), "{accepted}");
    assert!((1..=500).all(|number| add("shop", number, 1, 2).is_ok()));
    assert_eq!([add("flood", 0, 20, 60), add("flood", 999, 20, 60)], [Ok(()), Err(NoRoom)]);

    let look_up = |namespace, name| record.look_up(&ServiceKey::new(namespace, name), at(61));
    assert!(matches!(look_up("shop", "service-0"), Lookup::Found(_)));
    assert!(matches!(look_up("shop", "new"), Lookup::Absent));
    assert!(matches!(look_up("flood", "service-999"), Lookup::PossiblyRefused));
    assert_eq!(record.add(&ServiceKey::new("flood", "later"), entry(30000..30020, 1, 700)), Ok(()));
}

#[test]
fn accepted_entry_is_never_lost_and_the_config_map_never_overflows() {
    for seed in 0..5 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut replicas = [Record::new(RETENTION), Record::new(RETENTION)];
        let mut data = BTreeMap::new();
        let mut accepted = Vec::new();

        for number in 0..300 {
            let index = random.usize(..2);
            let key = ServiceKey::new(&format!("tenant-{}", random.u8(..4)), &format!("service-{number}"));
            if replicas[index].add(&key, entry(30000..30001 + random.i32(0..200), 1, 0)).is_ok() {
                accepted.push((index, key));
            }
            if random.u8(..40) == 0 {
                save(&mut replicas[index], &mut data, 0);
                assert!(data.iter().map(|(key, text)| key.len() + text.len()).sum::<usize>() <= CONFIG_MAP_BYTES);
            }
        }

        assert!((50..300).contains(&accepted.len()), "seed {seed}: {}", accepted.len());
        for (index, key) in accepted {
            assert_eq!(first_port(&replicas[index], &key, 0), Some(30000), "seed {seed}: {key:?}");
        }
    }
}
