//! The client side of the tunnel benchmark. It opens streams to the [target server](super::target_server) through
//! Holdfast, through ssh or directly, and measures all three with the same code.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::os::unix::net::UnixStream;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread::{scope, sleep};
use std::time::{Duration, Instant};

use super::target_server::{BUFFER_SIZE, GREETING};
use crate::harness::sockets::{ECHO, FLOOD};
use crate::sampling::{cpu_seconds, median, quantile};
use crate::standalone::TARGET_PORT;

const DOWNLOAD_TIME: Duration = Duration::from_secs(2);
const ECHO_SIZE: usize = 64;
/// The server's response to CONNECT, followed by [`GREETING`].
const CONNECT_RESPONSE_AND_GREETING: &[u8] = b"HTTP/1.1 200 OK\r\n\r\n!";

pub trait Stream: Read + Write + Send {}
impl<T: Read + Write + Send> Stream for T {}

/// Where a client connects.
pub enum Endpoint {
    /// The Unix socket of a server or a gateway, with a CONNECT request for this node.
    Connect {
        socket: PathBuf,
        node: String,
    },
    Unix(PathBuf),
    Tcp(SocketAddr),
}

/// One of the compared paths to the target server.
pub struct Transport {
    pub label: &'static str,
    pub endpoint: Endpoint,
    /// The processes that carry its bytes, whose CPU time is counted.
    pub pids: Vec<u32>,
}

pub struct Download {
    pub mebibytes_per_second: f64,
    pub cpu_seconds_per_gibibyte: f64,
}

pub struct Latency {
    pub p50_micros: f64,
    pub p95_micros: f64,
    pub p99_micros: f64,
}

impl Transport {
    pub fn direct() -> Self {
        Self { label: "direct", endpoint: Endpoint::Tcp(([127, 0, 0, 1], TARGET_PORT).into()), pids: Vec::new() }
    }

    /// Opens a stream, and returns once the target server's first byte has arrived.
    pub fn open(&self) -> Box<dyn Stream> {
        let (mut stream, expected): (Box<dyn Stream>, &[u8]) = match &self.endpoint {
            Endpoint::Connect { socket, node } => {
                let mut stream = UnixStream::connect(socket).unwrap();
                stream.write_all(format!("CONNECT {node}:{TARGET_PORT} HTTP/1.1\r\n\r\n").as_bytes()).unwrap();
                (Box::new(stream), CONNECT_RESPONSE_AND_GREETING)
            }
            Endpoint::Unix(socket) => (Box::new(UnixStream::connect(socket).unwrap()), GREETING),
            Endpoint::Tcp(address) => (Box::new(TcpStream::connect(address).unwrap()), GREETING),
        };

        let mut received = vec![0; expected.len()];
        stream.read_exact(&mut received).unwrap();
        assert_eq!(received, expected);
        stream
    }

    /// Times `count` echoes, one after another on one stream.
    pub fn echo_latency(&self, count: usize) -> Latency {
        let mut stream = self.open();
        stream.write_all(ECHO).unwrap();

        let mut message = [7; ECHO_SIZE];
        measure_latency(count, || {
            stream.write_all(&message).unwrap();
            stream.read_exact(&mut message).unwrap();
        })
    }

    /// Measures this many streams together, while each downloads as fast as it can.
    pub fn download(&self, streams: usize, warm_up: Duration) -> Download {
        self.while_downloading(streams, warm_up, |received_bytes| {
            let started = Instant::now();
            let bytes_at_start = received_bytes.load(Relaxed);
            let cpu_at_start = self.cpu_seconds();

            sleep(DOWNLOAD_TIME);

            let mebibytes = (received_bytes.load(Relaxed) - bytes_at_start) as f64 / f64::from(1 << 20);
            let seconds = started.elapsed().as_secs_f64();
            let cpu_seconds = self.cpu_seconds() - cpu_at_start;
            Download {
                mebibytes_per_second: mebibytes / seconds,
                cpu_seconds_per_gibibyte: cpu_seconds / mebibytes * 1024.0,
            }
        })
    }

    /// Starts downloads on this many streams, and calls `measure` after `warm_up` with their running total of bytes.
    pub fn while_downloading<T>(&self, streams: usize, warm_up: Duration, measure: impl FnOnce(&AtomicU64) -> T) -> T {
        let received_bytes = AtomicU64::new(0);
        let is_done = AtomicBool::new(false);

        scope(|scope| {
            for _ in 0..streams {
                scope.spawn(|| self.download_until(&is_done, &received_bytes));
            }
            sleep(warm_up);

            // The scope waits for the downloads, so they must also stop after a panic.
            let result = catch_unwind(AssertUnwindSafe(|| measure(&received_bytes)));
            is_done.store(true, Relaxed);
            result.unwrap_or_else(|panic| resume_unwind(panic))
        })
    }

    fn download_until(&self, is_done: &AtomicBool, received_bytes: &AtomicU64) {
        let mut stream = self.open();
        let mut buffer = vec![0; BUFFER_SIZE];
        stream.write_all(FLOOD).unwrap();

        while !is_done.load(Relaxed) {
            let length = stream.read(&mut buffer).unwrap();
            assert!(length > 0, "a download through {} ended early", self.label);
            received_bytes.fetch_add(length as u64, Relaxed);
        }
    }

    /// The CPU time that the threads of its processes have used so far.
    fn cpu_seconds(&self) -> f64 {
        self.pids.iter().map(cpu_seconds).sum()
    }
}

/// Times `count` calls of `operation`.
pub fn measure_latency<T>(count: usize, mut operation: impl FnMut() -> T) -> Latency {
    let mut micros = Vec::with_capacity(count);
    for _ in 0..count {
        let started = Instant::now();
        // The result is dropped after the clock is read, so that closing a stream is not timed.
        let _result = operation();
        micros.push(started.elapsed().as_secs_f64() * 1e6);
    }
    Latency { p50_micros: median(&micros), p95_micros: quantile(&micros, 0.95), p99_micros: quantile(&micros, 0.99) }
}
