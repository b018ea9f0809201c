//! Flow control, half-close and leaks, with the test as kube-apiserver.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::sync::atomic::Ordering;

use super::fixture::{self, connected_replicas, scrape_gateway, socket, with_tunnel};
use crate::harness::*;
use sockets::{self, ECHO, FLOOD, FLOODED, REPLY_LAST, RESET, assert_echoes, connect};

#[derive(Debug)]
struct Usage {
    descriptors: usize,
    mebibytes: usize,
    tasks: f64,
}

/// Of the node's agent, the gateway and each replica.
fn usage(node: &Node) -> Vec<Usage> {
    let of = |pid: String, scrape: Scrape| Usage {
        descriptors: descriptors(&pid),
        mebibytes: mebibytes(&pid, "RssAnon") as usize,
        tasks: scrape.value("holdfast_tasks"),
    };
    let own = [
        of(node.agent_pid(), node.scrape(10267)),
        of(Node::worker().pid_of("gateway\0--kubeconfig"), scrape_gateway()),
    ];
    own.into_iter().chain(Server::all().iter().map(|server| of(server.pid(), server.scrape()))).collect()
}

#[test]
fn reply_after_a_half_close_arrives_whole_and_a_reset_ends_the_stream() {
    let env = with_tunnel(|| TestEnv::with_nodes(1));
    let target = sockets::target_on(&env.nodes[0]);
    let (mut sent, mut back) = (vec![0; 20 << 20], Vec::new());
    fastrand::Rng::with_seed(1).fill(&mut sent);
    let mut stream = connect(&socket(), &target).unwrap();
    stream.write_all(REPLY_LAST).and_then(|()| stream.write_all(&sent)).unwrap();
    stream.shutdown(Shutdown::Write).and_then(|()| stream.read_to_end(&mut back)).unwrap();
    assert!(back == sent, "{} of {} bytes came back", back.len(), sent.len());

    let mut stream = connect(&socket(), &target).unwrap();
    stream.write_all(RESET).unwrap();
    assert!(stream.read_to_end(&mut back).is_ok_and(|length| length <= 4));
    assert!(stream.write_all(b"more").is_err(), "a reset closes both directions");
}

#[test]
fn hundred_clients_that_stop_reading_hold_up_nobody_and_take_bounded_memory() {
    let env = with_tunnel(TestEnv::exclusive);
    let (node, before) = (&env.nodes[0], usage(&env.nodes[0]));
    let target = sockets::target_on(node);
    let mut stalled: Vec<_> = (0..100).map(|_| connect(&socket(), &target).unwrap()).collect();
    stalled.iter_mut().for_each(|stream| stream.write_all(FLOOD).unwrap());
    let mut last = 0;
    wait_for(
        || {
            assert_echoes(&mut connect(&socket(), &target).unwrap());
            fixture::ping(node).ok();
            let now = FLOODED.load(Ordering::Relaxed);
            (std::mem::replace(&mut last, now), now)
        },
        |(earlier, now)| earlier == now && *now > 100 << 19,
    );
    let after = usage(node);
    println!("before: {before:?}\nstalled: {after:?}");
    assert!(before.iter().zip(&after).all(|(before, after)| after.mebibytes < before.mebibytes + 200));
    stalled[0].read_exact(&mut vec![0; 32 << 20]).unwrap();
}

#[test]
fn ten_thousand_opened_aborted_and_rejected_streams_leave_nothing() {
    let env = with_tunnel(TestEnv::exclusive);
    let (node, socket) = (&env.nodes[0], socket());
    let (target, forbidden) = (sockets::target_on(node), format!("{}:9", node.ip()));
    let one = |number: usize| match number % 5 {
        0 => assert_echoes(&mut connect(&socket, &target).unwrap()),
        1 => assert_has(&connect(&socket, &forbidden).unwrap_err(), "allow-list"),
        2 => connect(&socket, &target).unwrap().write_all(if number % 500 == 2 { FLOOD } else { ECHO }).unwrap(),
        3 => connect(&socket, &target).unwrap().write_all(RESET).unwrap(),
        _ => std::os::unix::net::UnixStream::connect(&socket)
            .unwrap()
            .write_all(format!("CONNECT {target} HTTP/1.1\r\n\r\n").as_bytes())
            .unwrap(),
    };
    let churn = |count: usize| {
        std::thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(|| (0..count / 4).for_each(one)))))
    };
    // Until each agent has a replica to itself, rebalancing may move this one, which would start a new session.
    wait_for(|| connected_replicas(&env), |replicas| replicas.len() == env.nodes.len());
    churn(500);
    let (before, session) = (usage(node), node.session());
    churn(10_000);
    // kube-apiserver's own connections come and go meanwhile.
    let is_back = |(before, now): (&Usage, &Usage)| {
        now.descriptors <= before.descriptors + 4
            && now.tasks <= before.tasks + 6.0
            && now.mebibytes <= before.mebibytes + 8
    };
    println!("before: {before:?}");
    println!("after: {:?}", wait_for(|| usage(node), |now| before.iter().zip(now).all(is_back)));
    assert_eq!(node.session()["since"], session["since"]);
}
