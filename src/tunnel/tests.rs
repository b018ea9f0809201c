use std::sync::Arc;

use tokio::io::{AsyncReadExt, AsyncWriteExt, duplex};

use super::hub::Seat;
use super::{Address, Hub, Presence, link, peers, wire};

/// Seats an agent that reads each stream to its end and then answers with its `name` and what it read.
async fn agent(hub: &Arc<Hub>, name: &'static str) -> Seat {
    let (near, far) = duplex(1 << 16);
    tokio::spawn(link::serve(far, move |incoming| async move {
        let (mut stream, mut heard) = (incoming.accept()?, name.as_bytes().to_vec());
        stream.read_to_end(&mut heard).await?;
        stream.write_all(&heard).await?;
        Ok(stream.shutdown().await?)
    }));
    let (opener, connection) = link::open(near).await.unwrap();
    tokio::spawn(connection);
    hub.seat("edge".into(), opener)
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
    tokio::spawn(link::serve(far, move |incoming| peers::serve(to.clone(), incoming)));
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
    let (here, there) = (Hub::new(), Hub::new());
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
    let hub = Hub::new();
    let old = agent(&hub, "old").await;
    let _new = agent(&hub, "new").await;
    assert!(old.replaced.is_cancelled());
    drop(old);
    assert_eq!(call(&hub, b"").await, b"new");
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
