//! The CA and the serving certificates are renewed while calls go on.

use crate::harness::*;

#[test]
fn renewal_fails_no_call_and_an_agent_that_missed_it_reconnects() {
    let env = TestEnv::exclusive();
    let offline = &env.nodes[0];
    let agent = offline.agent_pid();
    offline.disconnect();
    let control = simulated::replicas().take_over();
    control.restart("--ca-lifetime 12s --certificate-lifetime 6s");
    let servers = Server::all();
    let pids = || servers.iter().map(Server::pid).collect::<Vec<_>>();
    let original_pids = pids();
    let load = Load::on_webhook_and_api(&env);

    // The CA in the Secret still has the usual lifetime, so a new one has to take its place.
    let secret = "/api/v1/namespaces/holdfast-system/secrets/holdfast-ca";
    call("DELETE", secret, "").is(200, "");
    let mut ca = wait_for_some(|| find(secret))["data"].take();
    let certificates = || servers.iter().map(Server::certificate).collect::<Vec<_>>();
    for _ in 0..2 {
        let before = certificates();
        ca = wait_for(|| read(secret)["data"].take(), |now| *now != ca);
        wait_for(certificates, |now| now.iter().zip(&before).all(|(now, before)| now != before));
    }

    // Nothing has updated this agent's files, so it still trusts only the first CA.
    offline.reconnect();
    offline.connected_server();
    assert_eq!(offline.agent_pid(), agent);
    load.assert_no_call_failed();
    assert_eq!(pids(), original_pids);

    let left = seconds_left(&servers[0], "ca");
    assert!(left > -14.0 && left < 14.0, "{left}");

    // With the usual flags, the next renewal gives the usual lifetimes. Other tests must not start before that.
    drop(control);
    for server in &servers {
        wait_for(|| seconds_left(server, "serving"), |left| *left > 3600.0);
    }
}

fn seconds_left(server: &Server, certificate: &str) -> f64 {
    let metric = format!(r#"holdfast_certificate_expiry_timestamp_seconds{{certificate="{certificate}"}}"#);
    server.scrape().value(&metric) - jiff::Timestamp::now().as_second() as f64
}
