use jiff::{SignedDuration, Timestamp};

use super::authority::Authority;
use super::{Roots, certificates};

const DAY: SignedDuration = SignedDuration::from_hours(24);

fn ca(predecessor: Option<&Authority>, made: Timestamp) -> Authority {
    Authority::new(predecessor, DAY * 30, made).unwrap()
}

#[test]
fn holder_of_a_long_expired_ca_accepts_its_fifth_successor() {
    let now = Timestamp::now();
    let first = ca(None, now - DAY * 100);
    let last = (0..5).rev().fold(first.clone(), |old, age| ca(Some(&old), now - DAY * 20 * age));
    let (identity, _) = last.issue(&[], DAY, now).unwrap();
    Roots::from_pem(&first.certificate).unwrap().verify_server(&identity.key.cert).unwrap();
}

#[test]
fn links_stay_bounded() {
    let now = Timestamp::now();
    let last = (0..9).fold(ca(None, now), |old, _| ca(Some(&old), now));
    assert_eq!(certificates(&last.links).unwrap().len(), 5);
}

#[test]
fn replicas_on_either_side_of_a_renewal_accept_each_other() {
    let now = Timestamp::now();
    let old = ca(None, now);
    let (behind, _) = old.issue(&[], DAY, now).unwrap();
    let (ahead, _) = ca(Some(&old), now).issue(&[], DAY, now).unwrap();
    behind.roots.verify_server(&ahead.key.cert).unwrap();
    ahead.roots.verify_server(&behind.key.cert).unwrap();
}

#[test]
fn replaced_ca_leaves_the_bundle() {
    let now = Timestamp::now();
    let renewed = ca(Some(&ca(None, now - DAY * 2)), now - DAY);
    assert_eq!(renewed.issue(&[], DAY, now).unwrap().0.bundle, renewed.certificate);
}

#[test]
fn unrelated_ca_is_refused() {
    let now = Timestamp::now();
    let (identity, _) = ca(None, now).issue(&[], DAY, now).unwrap();
    let other = Roots::from_pem(&ca(None, now).certificate).unwrap();
    assert!(other.verify_server(&identity.key.cert).is_err());
    assert!(other.verify_client(&identity.key.cert).is_err());
    assert!(other.verify_client(&[]).is_err());
}

#[test]
fn renewal_comes_after_two_thirds_of_a_life() {
    let now = Timestamp::from_second(Timestamp::now().as_second()).unwrap();
    let authority = ca(None, now);
    assert_eq!(authority.renewal().unwrap(), now + DAY * 20);
    assert_eq!(authority.issue(&[], DAY * 3, now).unwrap().1, now + DAY * 2);
    assert_eq!(authority.issue(&[], DAY * 300, now).unwrap().1, now + DAY * 20, "it cannot outlive its CA");
}
