//! Certificates change while calls go on.

use crate::admission::web;
use crate::harness::*;

const SYSTEM: &str = "kubectl -n holdfast-system";

/// Calls the webhook that fails closed and the API, again and again.
fn load(scene: &Scene) -> Load {
    scene.apply(&web("a"));
    std::fs::write(scene.folder.join("renamed"), web("b").to_string()).unwrap();
    Load::start(
        scene,
        &format!("kubectl replace --dry-run=server -f $HERE/renamed && kubectl get --raw {API}/namespaces/$NS/pods"),
    )
}

fn served(server: &Server) -> String {
    sh(format!(
        "openssl s_client -connect {}:8132 2>/dev/null | openssl x509 -noout -issuer -serial -ext subjectAltName",
        server.ip
    ))
    .run()
    .out
}

#[test]
fn restart_and_renewal_fail_no_call_and_an_agent_that_missed_it_all_gets_back_in() {
    let scene = Scene::alone();
    let (_reinstall, away) = (scene.reinstall_afterwards(), &scene.nodes[0]);
    assert_has(&served(&Server::all()[0]), "IP Address:10.77.0.21");
    let (agent, load) = (away.agent_pid(), load(&scene));
    away.cut();
    let lifetimes = "HOLDFAST_CA_LIFETIME=18s HOLDFAST_CERTIFICATE_LIFETIME=6s";
    sh(format!(
        "{SYSTEM} set env deployment/holdfast-server {lifetimes}; {SYSTEM} rollout status deployment/holdfast-server"
    ))
    .ok();
    let servers = Server::all();

    let stored = || sh(format!("{SYSTEM} get secret holdfast-ca -o json")).run().out;
    sh(format!("{SYSTEM} delete secret holdfast-ca")).ok();
    let mut seen = until_has(stored, "ca.crt");
    for _ in 0..2 {
        let before = servers.iter().map(served).collect::<Vec<_>>();
        seen = until(stored, |now| *now != seen);
        until(|| servers.iter().map(served).collect::<Vec<_>>(), |now| now[0] != before[0] && now[1] != before[1]);
    }
    // It holds the first CA still, and only the tunnel is opened to it.
    let _no_kubelet = {
        away.sh("nft 'table ip mute { chain out { type filter hook output priority 0; tcp dport 6443 drop; }; }'").ok();
        Undo(format!("nsenter --net=/run/netns/lab-{away} nft delete table ip mute"))
    };
    away.heal();
    until(|| servers.iter().any(|server| server.holds(away)), |held| *held);
    assert_eq!(away.agent_pid(), agent);
    load.assert_no_call_failed();
    assert_eq!(
        Server::all().iter().map(|server| &server.name).collect::<Vec<_>>(),
        [&servers[0].name, &servers[1].name]
    );
    let expiry = metric(&servers[0].metrics(), r#"holdfast_certificate_expiry_timestamp_seconds{certificate="ca"}"#);
    assert!(expiry > 0.0 && expiry < jiff::Timestamp::now().as_second() as f64 + 20.0);
}

#[test]
fn files_from_the_users_own_ca_are_used_and_reloaded() {
    let scene = Scene::alone();
    let _reinstall = scene.reinstall_afterwards();
    let key = "-newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes";
    scene.sh(format!("cd $HERE; openssl req -x509 {key} -subj /CN=own-ca -keyout ca.key -out ca.crt")).ok();
    let issue = |serial: u32| {
        let extensions = "-addext basicConstraints=CA:FALSE -addext subjectAltName=DNS:holdfast.holdfast-system.svc";
        let files = "--from-file tls.crt --from-file tls.key --from-file ca.crt";
        scene.sh(format!(
            "cd $HERE; openssl req -x509 {key} {extensions} -subj /CN=holdfast -set_serial {serial} -CA ca.crt -CAkey ca.key -keyout tls.key -out tls.crt
             {SYSTEM} create secret generic $NS {files} --dry-run=client -o json | kubectl apply -f -"
        )).ok();
    };
    issue(1);
    scene.sh("holdfast install --tls-secret $NS").ok();
    let (servers, load) = (Server::all(), load(&scene));
    assert_has(&served(&servers[0]), "own-ca\nserial=01");
    issue(2);
    // A change to a pod makes its kubelet refresh the volumes now rather than within a minute.
    sh(format!("{SYSTEM} annotate --overwrite pods -l app.kubernetes.io/name=holdfast sync={}", scene.namespace)).ok();
    for server in &servers {
        until_has(|| served(server), "serial=02");
    }
    load.assert_no_call_failed();
    until(|| servers.iter().any(|server| server.holds(&scene.nodes[0])), |held| *held);
}
