//! The gateway's other listeners and ways out.

use super::rig;
use super::wire::{self, assert_echoes, connect};
use crate::harness::*;

#[test]
fn gateway_with_no_api_server_dials_directly_or_through_its_upstream() {
    let scene = rig::scene(Some(0));
    let (socket, target, (proxy, requests)) = (scene.folder.join("gateway.sock"), wire::local_target(), wire::proxy());
    scene.sh("sed 's/10.77.0.1:6443/127.0.0.1:1/' admin.kubeconfig >$HERE/down").ok();
    let start = "exec holdfast gateway --kubeconfig $HERE/down --socket $HERE/gateway.sock";
    let killed = scene.sh(start).spawn();
    assert_echoes(&mut until(|| connect(&socket, &target), Result::is_ok).unwrap());
    assert_has(&connect(&socket, "127.0.0.1:1").unwrap_err(), "503 127.0.0.1:1: Connection refused");
    assert_has(&connect(&socket, "nowhere").unwrap_err(), "400 the target of a CONNECT must be HOST:PORT");
    scene.sh(start).fails_with("another program listens there");
    drop(killed);

    let mut gateway = scene.sh(format!("{start} --upstream http://{proxy}")).spawn();
    assert_echoes(&mut until(|| connect(&socket, &target), Result::is_ok).unwrap());
    assert_has(&requests.lock(), &format!("CONNECT {target} "));
    gateway.signal("TERM");
    assert_eq!((gateway.wait(), socket.exists()), (0, false));
}

#[test]
fn server_offers_the_same_listener_with_mutual_tls() {
    let scene = rig::scene(None);
    let node = &scene.nodes[0];
    scene.sh("mkdir $HERE/tls; cp $PKI/apiserver.crt $HERE/tls/tls.crt; cp $PKI/apiserver.key $HERE/tls/tls.key; cp $PKI/ca.crt $HERE/tls").ok();
    let ports = "--bind 127.0.0.1 --port 0 --tunnel-port 28132 --metrics-port 28080 --drain 0";
    let mut server = scene
        .sh(format!("exec holdfast server {ports} --node-metrics --listen 127.0.0.1:28131 --listen-tls-dir $HERE/tls"))
        .spawn();
    until_has(
        || sh("curl -s http://127.0.0.1:28080/metrics").run().out,
        &format!("holdfast_tunnel_node_connected{{node=\"{node}\"}} 1"),
    );

    let call = |caller: &str| {
        let proxy = format!(
            "--proxy https://127.0.0.1:28131 --proxy-cacert $PKI/ca.crt --proxy-cert $PKI/{caller}.crt --proxy-key $PKI/{caller}.key"
        );
        sh(format!(
            "curl -sS {proxy} --cacert $PKI/ca.crt --cert $PKI/admin.crt --key $PKI/admin.key https://{node}:10250/healthz"
        ))
    };
    until(|| call("apiserver").run(), |output| output.out == "ok");
    call("edge-2").fails_with("403");
    call("front-proxy-client").fails_with("403");

    // That listener is also a fine upstream.
    let upstream = "--upstream https://127.0.0.1:28131 --upstream-tls-dir $HERE/tls";
    let _gateway = scene.sh(format!("exec holdfast gateway --socket $HERE/gateway.sock {upstream}")).spawn();
    for target in [wire::local_target(), wire::target_on(node)] {
        assert_echoes(&mut until(|| connect(&scene.folder.join("gateway.sock"), &target), Result::is_ok).unwrap());
    }
    server.signal("TERM");
    assert_eq!(server.wait(), 0);
}
