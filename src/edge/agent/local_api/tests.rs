//! Tests of the local API over HTTP, with an agent that has no connection to a server.

use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::Duration;

use serde_json::json;
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::task::JoinSet;

use crate::edge::agent::{Agent, AllowedPorts};
use crate::keys::pod::NEED_UPGRADE;

const RESPONSE_TIMEOUT: Duration = Duration::from_secs(30);
const TOKEN_HEADER: &str = "Authorization: Bearer secret";

/// An offline agent that has the token `secret` and the managed pod `shop/till-1`.
struct Fixture {
    agent: Arc<Agent>,
    address: SocketAddr,
    _state_dir: TempDir,
}

impl Fixture {
    async fn start() -> Self {
        let state_dir = tempfile::tempdir().unwrap();
        let token_file = state_dir.path().join("token");
        std::fs::write(&token_file, "secret\n").unwrap();
        let agent = Arc::new(Agent::open(state_dir.path(), AllowedPorts::default(), Some(token_file)).unwrap());

        let pod = json!({
            "metadata": {"namespace": "shop", "name": "till-1", "uid": "uid-1"},
            "status": {"conditions": [{"type": NEED_UPGRADE, "status": "True", "reason": "Available"}]},
        });
        agent.pods.replace("digest".into(), vec![serde_json::value::to_raw_value(&pod).unwrap()]).await;

        let socket = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let address = socket.local_addr().unwrap();
        tokio::spawn(super::serve(socket, agent.clone()).unwrap());
        Self { agent, address, _state_dir: state_dir }
    }

    /// Sends a request such as `GET /pods`, and returns the response's status code and body.
    async fn call(&self, request: &str, headers: &[&str]) -> (u16, String) {
        let headers: String = headers.iter().flat_map(|header| [header, "\r\n"]).collect();
        let request = format!("{request} HTTP/1.0\r\nContent-Length: 0\r\n{headers}\r\n");
        let mut tcp = TcpStream::connect(self.address).await.unwrap();
        tcp.write_all(request.as_bytes()).await.unwrap();

        let mut response = String::new();
        tokio::time::timeout(RESPONSE_TIMEOUT, tcp.read_to_string(&mut response)).await.unwrap().unwrap();
        let (head, body) = response.split_once("\r\n\r\n").unwrap();
        (head.split(' ').nth(1).unwrap().parse().unwrap(), body.to_owned())
    }

    async fn task_count(&self) -> u32 {
        let (status, body) = self.call("GET /metrics", &[]).await;
        assert_eq!(status, 200, "{body}");
        let value = body.lines().find_map(|line| line.strip_prefix("holdfast_tasks "));
        value.expect("the gauge is missing").parse().unwrap()
    }
}

#[tokio::test]
async fn metrics_count_the_agents_tasks_and_need_no_token() {
    let fixture = Fixture::start().await;
    let before = fixture.task_count().await;

    let mut tasks = JoinSet::new();
    for _ in 0..25 {
        tasks.spawn(std::future::pending::<()>());
    }
    assert_eq!(fixture.task_count().await, before + 25);

    tasks.shutdown().await;
    assert_eq!(fixture.task_count().await, before);
}

#[tokio::test]
async fn pods_are_served_only_to_a_local_program_with_the_token() {
    let fixture = Fixture::start().await;
    for (headers, expected) in [
        (&[TOKEN_HEADER][..], 200),
        (&[TOKEN_HEADER, "Host: [::1]:10267", "Sec-Fetch-Site: none"], 200),
        (&[], 401),
        (&["Authorization: Bearer wrong"], 401),
        (&[TOKEN_HEADER, "Host: example.com"], 403),
        (&[TOKEN_HEADER, "Origin: http://localhost"], 403),
        (&[TOKEN_HEADER, "Sec-Fetch-Site: cross-site"], 403),
    ] {
        let (status, body) = fixture.call("GET /pods", headers).await;
        assert_eq!(status, expected, "{headers:?}: {body}");
    }
}

#[tokio::test]
async fn offline_suspension_blocks_upgrades_until_it_is_resumed() {
    let fixture = Fixture::start().await;
    let post = async |verb: &str| {
        let request = format!("POST /openyurt.io/v1/namespaces/shop/pods/till-1/{verb}?revision=abc");
        fixture.call(&request, &[TOKEN_HEADER]).await.0
    };

    assert_eq!(post("suspend").await, 200);
    assert_eq!(post("upgrade").await, 409);
    assert_eq!(post("resume").await, 200);
    assert_eq!(post("upgrade").await, 200);

    let pending = fixture.agent.outbox.pending();
    assert_eq!(pending.len(), 3);
    assert_eq!(pending[2].command.uid, Some("uid-1".into()));
}
