use std::sync::Arc;

use tokio::io::{AsyncReadExt, AsyncWriteExt, duplex};

use super::hub::Seat;
use super::{Address, Hub, Presence, link, peers, wire};

/// Seats an agent that reads each stream to its end and then answers with its `name` and what it read.
async fn agent(hub: &Arc<Hub>, name: &'static str) -> Seat {
    let (near, far) = duplex(1 << 16);
    tokio::spawn(link::serve(far, link::Limits::AGENT, move |incoming| async move {
        let (mut stream, mut heard) = (incoming.accept()?, name.as_bytes().to_vec());
        stream.read_to_end(&mut heard).await?;
        stream.write_all(&heard).await?;
        Ok(stream.shutdown().await?)
    }));
    let (opener, connection) = link::open(near, link::Limits::AGENT).await.unwrap();
    tokio::spawn(connection);
    hub.seat("edge".into(), name.into(), opener)
}

async fn call(hub: &Hub, message: &[u8]) -> Vec<u8> {
    let (mut stream, mut answer) = (hub.open(&"edge".into(), "/echo").await.unwrap(), Vec::new());
    stream.write_all(message).await.unwrap();
    stream.shutdown().await.unwrap();
    stream.read_to_end(&mut answer).await.unwrap();
    answer
}

fn connect(from: &Arc<Hub>, to: &Arc<Hub>) {
    let ((near, far), from, to) = (duplex(1 << 16), from.clone(), to.clone());
    tokio::spawn(link::serve(far, link::Limits::PEER, move |incoming| peers::serve(to.clone(), incoming, false)));
    tokio::spawn(async move { peers::mirror(&from, near).await });
}

async fn until_connected(hub: &Hub, connected: bool) {
    let mut changed = hub.changed.subscribe();
    while (hub.presence(&"edge".into()) == Presence::Connected) != connected {
        tokio::time::timeout(std::time::Duration::from_secs(20), changed.changed()).await.unwrap().unwrap();
    }
}

#[tokio::test]
async fn reply_after_half_close_arrives_whole_through_another_replica() {
    let (here, there) = (Hub::new(None), Hub::new(None));
    connect(&here, &there);
    let seat = agent(&there, "").await;
    until_connected(&here, true).await;
    let mut message = vec![0; 3 << 20];
    fastrand::Rng::with_seed(1).fill(&mut message);
    assert!(call(&here, &message).await == message);

    drop(seat);
    until_connected(&here, false).await;
    let error = here.open(&"edge".into(), "/echo").await.err().unwrap();
    assert_eq!(error.to_string(), "the agent of node edge is not connected");
}

#[tokio::test]
async fn end_of_a_replaced_session_leaves_the_new_one() {
    let hub = Hub::new(None);
    let old = agent(&hub, "old").await;
    let _new = agent(&hub, "new").await;
    assert!(old.superseded.is_cancelled());
    drop(old);
    assert_eq!(call(&hub, b"").await, b"new");
}

#[tokio::test]
async fn stream_beyond_the_limit_is_refused_until_one_ends() {
    let (hub, node, mut streams) = (Hub::new(None), "edge".into(), Vec::new());
    let _seat = agent(&hub, "").await;
    for _ in 0..500 {
        streams.push(hub.open(&node, "/echo").await.unwrap());
    }
    let error = hub.open(&node, "/echo").await.err().unwrap();
    assert_eq!(error.to_string(), "the limit of 500 streams on one connection is reached");
    streams.pop();
    assert_eq!(call(&hub, b"again").await, b"again");
}

#[tokio::test(start_paused = true)]
async fn silent_link_is_given_up_at_both_ends_within_15_seconds_and_a_quiet_one_is_kept() {
    use std::time::Duration;
    use tokio::io::{copy, copy_bidirectional};
    use tokio::time::timeout;

    for (millis, survivor) in (600_100..606_000).step_by(500).flat_map(|millis| (0..3).map(move |way| (millis, way))) {
        let ((near, mut middle), (mut other_middle, far)) = (duplex(1 << 16), duplex(1 << 16));
        let serving = tokio::spawn(link::serve(far, link::Limits::AGENT, async |_| Ok(())));
        let opening = tokio::spawn(async {
            link::open(near, link::Limits::AGENT).await.map(async |(_opener, carry)| carry.await).unwrap().await
        });
        let wire = copy_bidirectional(&mut middle, &mut other_middle);
        assert!(timeout(Duration::from_millis(millis), wire).await.is_err());
        // The link dies in one direction, or in both.
        let remains = async {
            match survivor {
                0 => drop(copy(&mut middle, &mut other_middle).await),
                1 => drop(copy(&mut other_middle, &mut middle).await),
                _ => {}
            }
        };
        let ends = timeout(Duration::from_secs(15), async { tokio::join!(serving, opening, remains) }).await;
        let (served, opened, ()) = ends.unwrap_or_else(|_| panic!("direction {survivor} left after {millis} ms"));
        assert!([served, opened].into_iter().all(|end| end.unwrap().to_string().contains("silent")));
    }
}

#[tokio::test]
async fn overlong_message_is_refused_before_it_is_read() {
    let error = wire::receive::<wire::Hello>(&mut &b"GET / HTTP/1.1"[..], wire::SMALL).await.err().unwrap();
    assert_eq!(error.to_string(), "a message is longer than 32768 bytes");
}

#[test]
fn addresses_are_read_as_people_type_them() {
    let list = Address::list(" Tunnel.Example.com., 10.0.0.1:443 [::1]:9 ::2,[::3],").unwrap();
    assert_eq!(Address::join(&list), "tunnel.example.com:8132,10.0.0.1:443,[::1]:9,[::2]:8132,[::3]:8132");
    for (text, cause) in
        [("https://a.example", "is a URL"), ("a.example:0", "port"), ("a:b", "port"), (":80", "DNS name")]
    {
        assert!(text.parse::<Address>().unwrap_err().contains(cause), "{text}");
    }
}
