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
    let server = format!("{}:8132", Server::all()[0].ip);
    let port = sockets::forward_from_loopback(server.clone());
    let (proxy, requests) = sockets::proxy();
    let (_node, flags) = (edge_node("roamer"), flags_as_node("roamer"));
    let proxy_requests = |address: &str, no_proxy: &str| {
        let with_proxy = format!("env HTTPS_PROXY=http://ann:secret@{proxy} NO_PROXY='{no_proxy}'");
        let agent = start_agent_with(&env, &with_proxy, &format!("{flags} --tunnel-address {address}"));
        agent.wait_for_log("\"connected\"");
        std::mem::take(&mut *requests.lock())
    };

    assert_eq!(proxy_requests(&format!("localhost:{port}"), ""), "");
    assert_eq!(proxy_requests(&format!("[::1]:{port}"), ""), "");
    assert_eq!(proxy_requests(&server, &server), "");
    assert_eq!(proxy_requests(&server, "*"), "");
    assert_eq!(
        proxy_requests(&server, "example.com"),
        format!("CONNECT {server} HTTP/1.1\r\nHost: {server}\r\nProxy-Authorization: Basic YW5uOnNlY3JldA==\r\n\r\n")
    );
}

#[test]
fn address_that_drops_packets_does_not_keep_the_agent_from_a_names_next_one() {
    let env = TestEnv::with_nodes(0);
    let port = sockets::forward_from_loopback(format!("{}:8132", Server::all()[0].ip));
    let (_node, flags) = (edge_node("dual-stack"), flags_as_node("dual-stack"));
    env.afterwards("nft delete table ip6 dead");
    env.sh(format!(
        "nft 'table ip6 dead {{ chain input {{ type filter hook input priority 0; tcp dport {port} counter drop; }}; }}'
        printf '::1 localhost\\n127.0.0.1 localhost\\n' >$HERE/hosts"
    ))
    .ok();

    let with_hosts = r#"unshare --mount sh -c 'mount --bind $HERE/hosts /etc/hosts && exec "$@"' -"#;
    let agent = start_agent_with(&env, with_hosts, &format!("{flags} --tunnel-address localhost:{port}"));
    agent.wait_for_log("\"connected\"");
    assert_lacks(&sh("nft list table ip6 dead").ok(), "packets 0 ");
}

#[test]
fn agent_and_command_line_work_through_a_socks5_proxy() {
    let env = TestEnv::with_nodes(0);
    let open = sh("exec microsocks -i 127.0.0.1 -p 21080").spawn();
    let with_password = sh("exec microsocks -i 127.0.0.1 -p 21081 -u ann -P 'p@ss'").spawn();
    let (_node, flags) = (edge_node("socks"), flags_as_node("socks"));

    let tunnel = format!("{flags} --tunnel-address {}", Server::all()[0].ip);
    let agent = start_agent_with(&env, "env HTTPS_PROXY=socks5://ann:p%40ss@127.0.0.1:21081", &tunnel);
    agent.wait_for_log("\"connected\"");
    with_password.wait_for_log(":8132");

    env.sh("kubectl config set-cluster lab --proxy-url socks5://127.0.0.1:21080").ok();
    env.sh("holdfast nodes").wait_for_output("socks");
    open.wait_for_log("10.77.0.1:6443");
}

#[test]
fn agent_logs_no_part_of_a_proxy_password() {
    let env = TestEnv::with_nodes(0);
    let flags = format!("{} --tunnel-address {}", flags_as_node("whisperer"), Server::all()[0].ip);

    for password in ["hunter2", "hunter/2", "2@hunter"] {
        let agent = start_agent_with(&env, &format!("env HTTPS_PROXY=http://ann:{password}@127.0.0.1:1"), &flags);
        let log = agent.wait_for_log("cannot connect");
        assert_has(&log, "through the proxy 127.0.0.1:1");
        assert_lacks(&log, "hunter");
    }
}
