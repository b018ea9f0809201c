//! An agent's connection over a network that the test controls.

use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, copy, duplex, split};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, timeout};

use super::super::http2::{self, Incoming, Limits, Opener};

/// An HTTP/2 ping, and likewise its answer.
const PING_SIZE: usize = 17;
const METERED: Duration = Duration::from_secs(60);

struct Link {
    opener: Opener,
    ends: [JoinHandle<anyhow::Error>; 2],
    server_side: DuplexStream,
    agent_side: DuplexStream,
}

/// The directions in which a link delivers data.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Working {
    BothWays,
    ToServer,
    ToAgent,
    Neither,
}

async fn serve(incoming: Incoming) -> anyhow::Result<()> {
    if incoming.path() == "/metered" {
        incoming.keepalive.set_interval(Some(METERED));
    }
    let is_upload = incoming.path() == "/upload";
    let mut stream = incoming.accept()?;
    while is_upload && stream.write_u8(0).await.is_ok() {
        sleep(Duration::from_millis(100)).await;
    }
    Ok(())
}

impl Link {
    async fn new() -> Self {
        let ((server_io, server_side), (agent_side, agent_io)) = (duplex(1 << 16), duplex(1 << 16));
        let (opener, connection) = http2::open(server_io, Limits::AGENT).await.unwrap();
        let ends = [tokio::spawn(connection), tokio::spawn(http2::serve(agent_io, Limits::AGENT, serve))];
        let mut link = Self { opener, ends, server_side, agent_side };
        link.run(Working::BothWays, Duration::from_millis(100)).await;
        link
    }

    fn open(&self, path: &'static str) -> JoinHandle<anyhow::Result<super::super::Stream>> {
        let opener = self.opener.clone();
        tokio::spawn(async move { opener.open(path).await })
    }

    /// Returns the number of bytes that have reached the agent. As in TCP, a close arrives in a direction that works.
    async fn run(&mut self, working: Working, time: Duration) -> usize {
        let (mut from_server, mut to_server) = split(&mut self.server_side);
        let (mut from_agent, mut to_agent) = split(&mut self.agent_side);
        let mut delivered = 0;

        let downstream = async {
            let mut buffer = [0; 4096];
            if !matches!(working, Working::BothWays | Working::ToAgent) {
                return;
            }
            loop {
                match from_server.read(&mut buffer).await.unwrap() {
                    0 => return drop(to_agent.shutdown().await),
                    length => delivered += to_agent.write(&buffer[..length]).await.unwrap_or(0),
                }
            }
        };
        let upstream = async {
            if matches!(working, Working::BothWays | Working::ToServer) {
                let _ = copy(&mut from_agent, &mut to_server).await;
                let _ = to_server.shutdown().await;
            }
        };
        let _ = timeout(time, async { tokio::join!(downstream, upstream, std::future::pending::<()>()) }).await;
        delivered
    }

    fn have_ended(&self) -> [bool; 2] {
        self.ends.each_ref().map(JoinHandle::is_finished)
    }
}

#[tokio::test(start_paused = true)]
async fn idle_link_carries_one_ping_at_a_time_and_both_ends_detect_a_dead_one_within_15_seconds() {
    // The failures fall at different points of the ping interval.
    for idle_millis in (594_100..603_000).step_by(700) {
        for working in [Working::ToServer, Working::ToAgent, Working::Neither] {
            let mut link = Link::new().await;
            let delivered = link.run(Working::BothWays, Duration::from_millis(idle_millis)).await;
            assert_eq!((delivered, link.have_ended()), (66 * PING_SIZE, [false; 2]));

            link.run(working, Duration::from_secs(15)).await;
            assert_eq!(link.have_ended(), [true; 2], "{working:?} after {idle_millis} ms");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn metered_link_is_pinged_rarely_and_probed_as_soon_as_a_call_waits() {
    let mut link = Link::new().await;
    link.opener.keepalive.set_interval(Some(METERED));
    // An agent that has not been told, or is of an earlier release, goes on pinging by itself.
    assert_eq!(link.run(Working::BothWays, Duration::from_secs(101)).await, 10 * PING_SIZE);

    link.open("/metered");
    link.run(Working::BothWays, Duration::from_secs(1)).await;
    assert_eq!(link.run(Working::BothWays, 10 * METERED).await, 10 * PING_SIZE);

    let (started, call) = (Instant::now(), link.open("/dial"));
    assert!(call.await.unwrap().is_err());
    assert_eq!(started.elapsed(), Duration::from_secs(10));
}

#[tokio::test(start_paused = true)]
async fn agent_that_only_sends_is_pinged_so_that_it_needs_no_ping_of_its_own() {
    let mut link = Link::new().await;
    let upload = link.open("/upload");
    link.run(Working::BothWays, Duration::from_secs(1)).await;
    let _stream = upload.await.unwrap().unwrap();

    assert_eq!(link.run(Working::BothWays, Duration::from_secs(90)).await, 10 * PING_SIZE);
}
