//! Plain sockets for tunnel tests: a client that sends CONNECT as kube-apiserver does, a target, and an HTTP proxy.
//!
//! The first byte that a client sends to a target chooses what the target does.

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

use super::Node;

/// Sends back what it reads.
pub const ECHO: &[u8] = b"e";
/// Sends without end.
pub const FLOOD: &[u8] = b"f";
/// Reads to the end, and only then sends it all back.
pub const REPLY_LAST: &[u8] = b"l";
/// Sends a little, and resets the connection.
pub const RESET: &[u8] = b"r";

/// The bytes that all flooding targets together have written.
pub static FLOODED: AtomicU64 = AtomicU64::new(0);

fn read_head(stream: &mut impl Read) -> io::Result<String> {
    let (mut head, mut byte) = (String::new(), [0]);
    while !head.ends_with("\r\n\r\n") {
        stream.read_exact(&mut byte)?;
        head.push(byte[0].into());
    }
    Ok(head)
}

/// The connection, or the status line of the rejection.
pub fn connect(socket: &Path, target: &str) -> Result<UnixStream, String> {
    let mut stream = UnixStream::connect(socket).map_err(|error| error.to_string())?;
    stream.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    stream.write_all(format!("CONNECT {target} HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n").as_bytes()).unwrap();
    let head = read_head(&mut stream).unwrap();
    if head.starts_with("HTTP/1.1 200 ") { Ok(stream) } else { Err(head.lines().next().unwrap().into()) }
}

#[track_caller]
pub fn assert_echoes(stream: &mut UnixStream) {
    let mut received = [0; 5];
    stream.write_all(&[ECHO, b"hello"].concat()).and_then(|()| stream.read_exact(&mut received)).unwrap();
    assert_eq!(&received, b"hello");
}

fn serve(mut stream: TcpStream) -> io::Result<()> {
    let (mut mode, mut received) = ([0], Vec::new());
    stream.read_exact(&mut mode)?;
    match &mode[..] {
        ECHO => io::copy(&mut &stream, &mut &stream).map(drop),
        FLOOD => loop {
            FLOODED.fetch_add(stream.write(&[7; 16 << 10])? as u64, Ordering::Relaxed);
        },
        REPLY_LAST => stream.read_to_end(&mut received).and_then(|_| stream.write_all(&received)),
        _ => stream.write_all(b"part").and_then(|()| socket2::SockRef::from(&stream).set_linger(Some(Duration::ZERO))),
    }
}

pub(super) fn accept_all(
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

/// Moves the calling thread into the node's network namespace.
pub(super) fn enter_network_of(node: &Node) {
    let namespace = std::fs::File::open(format!("/run/netns/lab-{node}")).unwrap();
    rustix::thread::move_into_link_name_space(namespace.as_fd(), None).unwrap();
}

/// A target on the node's port 9100, which is on the allow-list.
pub fn target_on(node: &Node) -> String {
    static STARTED: LazyLock<Mutex<Vec<String>>> = LazyLock::new(Mutex::default);
    let mut started = STARTED.lock();
    if !started.contains(&node.0) {
        let bind = || {
            enter_network_of(node);
            TcpListener::bind("127.0.0.1:9100").unwrap()
        };
        let listener = std::thread::scope(|scope| scope.spawn(bind).join().unwrap());
        accept_all(listener, serve);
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
        relay(&caller, &target)
    });
    (address, requests)
}

/// Forwards a port, on both IPv4 and IPv6, to `target`. Returns the port.
pub fn forward_from_loopback(target: String) -> u16 {
    let port = accept_all(TcpListener::bind("127.0.0.1:0").unwrap(), forward_to(target.clone())).port();
    accept_all(TcpListener::bind(("::1", port)).unwrap(), forward_to(target)).port()
}

/// Forwards `address` to `target`, as a load balancer would.
pub fn forward(address: &str, target: String) {
    accept_all(TcpListener::bind(address).unwrap(), forward_to(target));
}

fn forward_to(target: String) -> impl Fn(TcpStream) -> io::Result<()> + Clone {
    move |caller| relay(&caller, &TcpStream::connect(&target)?)
}

fn relay(caller: &TcpStream, target: &TcpStream) -> io::Result<()> {
    let copy =
        |mut from: &TcpStream, mut to: &TcpStream| io::copy(&mut from, &mut to).and(to.shutdown(Shutdown::Write));
    std::thread::scope(|scope| {
        scope.spawn(|| copy(caller, target));
        copy(target, caller)
    })
}
