//! Tests of the CA's renewal, and of verification across renewals.

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use rustls::pki_types::UnixTime;

use super::authority::Authority;
use super::{Identity, Roots, certificates, validity};
use crate::keys::SERVICE_DNS;

const DAY: SignedDuration = SignedDuration::from_hours(24);

/// A CA that is valid for 30 days.
fn new_ca(predecessor: Option<&Authority>, created: Timestamp) -> Authority {
    Authority::new(predecessor, DAY * 30, created).unwrap()
}

/// An identity that is valid for one day.
fn issue(ca: &Authority, now: Timestamp) -> Arc<Identity> {
    ca.issue(&[], DAY, now).unwrap().identity
}

#[test]
fn client_with_a_long_expired_ca_accepts_its_fifth_successor() {
    let now = Timestamp::now();
    let first = new_ca(None, now - DAY * 100);
    let mut latest = first.clone();
    for days_ago in [80, 60, 40, 20, 0] {
        latest = new_ca(Some(&latest), now - DAY * days_ago);
    }

    let roots = Roots::from_pem(&first.certificate).unwrap();
    roots.verify_server(&issue(&latest, now).key.cert).unwrap();
}

#[test]
fn at_most_five_cross_signed_certificates_are_kept() {
    let now = Timestamp::now();
    let mut latest = new_ca(None, now);
    for _ in 0..9 {
        latest = new_ca(Some(&latest), now);
    }

    assert_eq!(certificates(&latest.cross_signed).unwrap().len(), 5);
}

#[test]
fn replicas_on_either_side_of_a_renewal_accept_each_other() {
    let now = Timestamp::now();
    let old_ca = new_ca(None, now);
    let before = issue(&old_ca, now);
    let after = issue(&new_ca(Some(&old_ca), now), now);

    before.roots.verify_server(&after.key.cert).unwrap();
    after.roots.verify_server(&before.key.cert).unwrap();
}

#[test]
fn replaced_ca_leaves_the_bundle_after_the_overlap() {
    let now = Timestamp::now();
    let replaced = new_ca(None, now - DAY * 2);
    let renewed = new_ca(Some(&replaced), now - DAY);

    assert_eq!(issue(&renewed, now).bundle, renewed.certificate);
}

#[test]
fn certificate_from_an_unrelated_ca_is_rejected() {
    let now = Timestamp::now();
    let identity = issue(&new_ca(None, now), now);
    let unrelated = Roots::from_pem(&new_ca(None, now).certificate).unwrap();

    assert!(unrelated.verify_server(&identity.key.cert).is_err());
    assert!(unrelated.verify_client(&identity.key.cert).is_err());
    assert!(unrelated.verify_client(&[]).is_err());
}

#[test]
fn renewal_is_due_after_two_thirds_of_the_lifetime() {
    // Certificates store whole seconds.
    let now = Timestamp::from_second(Timestamp::now().as_second()).unwrap();
    let ca = new_ca(None, now);
    let reissue_at = |lifetime| ca.issue(&[], lifetime, now).unwrap().reissue_at;

    assert_eq!(ca.renew_at().unwrap(), now + DAY * 20);
    assert_eq!(reissue_at(DAY * 3), now + DAY * 2);
    assert_eq!(reissue_at(DAY * 300), now + DAY * 20, "a certificate cannot outlive its CA");
}

/// Whether a TLS client that trusts `ca`, and whose clock shows `clock`, accepts `server` under this name.
fn client_accepts(ca: &Authority, server: &Identity, name: &str, clock: Timestamp) -> bool {
    let verifier = Roots::from_pem(&ca.certificate).unwrap().server_verifier;
    let (leaf, intermediates) = server.key.cert.split_first().unwrap();
    let clock = UnixTime::since_unix_epoch(clock.as_duration().unsigned_abs());
    verifier.verify_server_cert(leaf, intermediates, &name.try_into().unwrap(), &[], clock).is_ok()
}

#[test]
fn slow_clock_accepts_a_new_certificate_and_nothing_that_a_correct_clock_rejects() {
    let now = Timestamp::now();
    let first = new_ca(None, now - DAY * 25);
    let server = issue(&new_ca(Some(&first), now), now);

    for clock in [now, now - DAY * 2, now - DAY * 400, Timestamp::UNIX_EPOCH] {
        assert!(client_accepts(&first, &server, SERVICE_DNS, clock), "{clock}");
        assert!(!client_accepts(&first, &server, "other.example", clock), "{clock}");
        assert!(!client_accepts(&new_ca(None, now), &server, SERVICE_DNS, clock), "{clock}");
    }
    assert!(!client_accepts(&first, &server, SERVICE_DNS, now + DAY * 2), "it has expired by that clock");
}

#[test]
fn new_chain_is_valid_for_an_older_agent_whose_clock_is_weeks_behind() {
    let now = Timestamp::now();
    let server = issue(&new_ca(Some(&new_ca(None, now)), now), now);

    assert_eq!(server.key.cert.len(), 2);
    for certificate in &server.key.cert {
        assert!(validity(certificate).unwrap().0 < now - DAY * 29);
    }
}
