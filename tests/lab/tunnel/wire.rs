//! Plain sockets: a caller as kube-apiserver is one, a target on a node, and a proxy.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock};
use std::thread::spawn;
use std::time::Duration;

use parking_lot::Mutex;

use crate::harness::Node;

pub const ECHO: &[u8] = b"e";
/// Sends without end.
pub const FLOOD: &[u8] = b"f";
/// Reads to the end, and only then sends it all back.
pub const REPLY_LAST: &[u8] = b"l";
/// Sends a little, and resets the connection.
pub const RESET: &[u8] = b"r";

/// Bytes that every flood together has got rid of.
pub static FLOODED: AtomicU64 = AtomicU64::new(0);

fn read_head(stream: &mut impl Read) -> io::Result<String> {
    let (mut head, mut byte) = (String::new(), [0]);
    while !head.ends_with("\r\n\r\n") {
        stream.read_exact(&mut byte)?;
        head.push(byte[0].into());
    }
    Ok(head)
}

/// The connection, or the refusal's status line.
pub fn connect(socket: &Path, target: &str) -> Result<UnixStream, String> {
    let mut stream = UnixStream::connect(socket).map_err(|error| error.to_string())?;
    stream.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    stream.write_all(format!("CONNECT {target} HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n").as_bytes()).unwrap();
    let head = read_head(&mut stream).unwrap();
    if head.starts_with("HTTP/1.1 200 ") { Ok(stream) } else { Err(head.lines().next().unwrap().into()) }
}

#[track_caller]
pub fn assert_echoes(stream: &mut UnixStream) {
    let mut heard = [0; 5];
    stream.write_all(&[ECHO, b"hello"].concat()).and_then(|()| stream.read_exact(&mut heard)).unwrap();
    assert_eq!(&heard, b"hello");
}

fn serve(mut stream: TcpStream) -> io::Result<()> {
    let (mut order, mut heard) = ([0], Vec::new());
    stream.read_exact(&mut order)?;
    match &order[..] {
        ECHO => io::copy(&mut &stream, &mut &stream).map(drop),
        FLOOD => loop {
            FLOODED.fetch_add(stream.write(&[7; 16 << 10])? as u64, Ordering::Relaxed);
        },
        REPLY_LAST => stream.read_to_end(&mut heard).and_then(|_| stream.write_all(&heard)),
        _ => stream.write_all(b"part").and_then(|()| socket2::SockRef::from(&stream).set_linger(Some(Duration::ZERO))),
    }
}

fn accept_all(
    listener: TcpListener,
    serve: impl Fn(TcpStream) -> io::Result<()> + Clone + Send + 'static,
) -> SocketAddr {
    let address = listener.local_addr().unwrap();
    spawn(move || {
        for stream in listener.incoming().flatten() {
            let serve = serve.clone();
            spawn(move || serve(stream));
        }
    });
    address
}

/// A target on this host's loopback.
pub fn local_target() -> String {
    accept_all(TcpListener::bind("127.0.0.1:0").unwrap(), serve).to_string()
}

/// A target on the node's port 9100, which is on the allow-list.
pub fn target_on(node: &Node) -> String {
    static STARTED: LazyLock<Mutex<Vec<String>>> = LazyLock::new(Mutex::default);
    let mut started = STARTED.lock();
    if !started.contains(&node.0) {
        let namespace = std::fs::File::open(format!("/run/netns/lab-{node}")).unwrap();
        let bind = move || {
            rustix::thread::move_into_link_name_space(namespace.as_fd(), None).unwrap();
            TcpListener::bind("127.0.0.1:9100").unwrap()
        };
        accept_all(spawn(bind).join().unwrap(), serve);
        started.push(node.0.clone());
    }
    format!("{}:9100", node.ip())
}

/// A CONNECT proxy on loopback, and the requests that it has had.
pub fn proxy() -> (SocketAddr, Arc<Mutex<String>>) {
    let requests = Arc::new(Mutex::new(String::new()));
    let seen = requests.clone();
    let address = accept_all(TcpListener::bind("127.0.0.1:0").unwrap(), move |mut caller| {
        let head = read_head(&mut caller)?;
        seen.lock().push_str(&head);
        let target = TcpStream::connect(head.split(' ').nth(1).unwrap())?;
        caller.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
        let pass =
            |mut from: &TcpStream, mut to: &TcpStream| io::copy(&mut from, &mut to).and(to.shutdown(Shutdown::Write));
        std::thread::scope(|scope| {
            scope.spawn(|| pass(&caller, &target));
            pass(&target, &caller)
        })
    });
    (address, requests)
}
