//! How agents and gateways reach their peers: by name, by IPv6, directly and through a proxy.

use crate::harness::sockets::{self, assert_echoes, connect};
use crate::harness::*;

#[test]
fn gateway_with_no_api_server_dials_directly_or_through_its_upstream() {
    let env = TestEnv::with_nodes(0);
    let (socket, target, (proxy, requests)) =
        (env.directory.join("gateway.sock"), sockets::local_target(), sockets::proxy());
    env.sh("sed 's/10.77.0.1:6443/127.0.0.1:1/' admin.kubeconfig >$HERE/down").ok();
    let start = "exec holdfast gateway --kubeconfig $HERE/down --socket $HERE/gateway.sock";
    let killed = env.sh(start).spawn();
    assert_echoes(&mut wait_for(|| connect(&socket, &target), Result::is_ok).unwrap());
    assert_has(&connect(&socket, "127.0.0.1:1").unwrap_err(), "503 127.0.0.1:1: Connection refused");
    assert_has(&connect(&socket, "nowhere").unwrap_err(), "400 the target of a CONNECT must be HOST:PORT");
    env.sh(start).fails_with("another program listens there");
    drop(killed);

    let mut gateway = env.sh(format!("{start} --upstream http://{proxy}")).spawn();
    assert_echoes(&mut wait_for(|| connect(&socket, &target), Result::is_ok).unwrap());
    assert_has(&requests.lock(), &format!("CONNECT {target} "));
    gateway.terminate();
    assert!(!socket.exists());
}

#[test]
fn agent_dials_by_name_by_ipv6_and_through_a_proxy() {
    let env = TestEnv::with_nodes(0);
    // The replicas each listen on one IPv4 address.
    let port = sockets::forward_from_loopback(format!("{}:8132", Server::all()[0].ip));
    let (proxy, requests) = sockets::proxy();
    let (_node, flags) = (edge_node("roamer"), flags_as_node("roamer"));
    let proxy_requests = |host: &str, no_proxy: &str| {
        let with_proxy = format!("env HTTPS_PROXY=http://ann:secret@{proxy} NO_PROXY={no_proxy}");
        let agent = start_agent_with(&env, &with_proxy, &format!("{flags} --tunnel-address {host}:{port}"));
        agent.wait_for_log("\"connected\"");
        std::mem::take(&mut *requests.lock())
    };

    assert_eq!(proxy_requests("localhost", "localhost"), "");
    assert_eq!(proxy_requests("[::1]", "::1"), "");
    let target = format!("localhost:{port}");
    assert_eq!(
        proxy_requests("localhost", "example.com"),
        format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\nProxy-Authorization: Basic YW5uOnNlY3JldA==\r\n\r\n")
    );
}

#[test]
fn agent_logs_no_part_of_a_proxy_password() {
    let env = TestEnv::with_nodes(0);
    let flags = flags_as_node("whisperer");

    for password in ["hunter2", "hunter/2", "2@hunter"] {
        let agent = start_agent_with(&env, &format!("env HTTPS_PROXY=http://ann:{password}@127.0.0.1:1"), &flags);
        let log = agent.wait_for_log("cannot connect");
        assert_has(&log, "through the proxy 127.0.0.1:1");
        assert_lacks(&log, "hunter");
    }
}
