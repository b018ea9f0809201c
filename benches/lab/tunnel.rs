//! The tunnel beside `ssh -R`. Each carries a caller on a Unix socket to a TCP port on the node, through two processes.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread::{scope, sleep, spawn};
use std::time::{Duration, Instant};

use crate::figure::Target::{AtLeast, AtMost};
use crate::figure::{Figure, Target, interleave, median, quantile, spread};
use crate::harness::*;
use crate::link::Link;
use crate::outside::{self, Agents, Replica, TARGET_PORT};
use crate::wire::{ECHO, FLOOD};

const CHUNK: usize = 256 << 10;
const SSHD: &str = "$(command -v sshd) -D -e -f /dev/null -h $PWD/ssh-key -p 2222 -o AuthorizedKeysFile=$PWD/ssh-key.pub \
    -o PasswordAuthentication=no -o StrictModes=no -o PidFile=none";
/// With a terminal, since ssh sets `TCP_NODELAY` only then.
const SSH: &str = "ssh -tt -F /dev/null -p 2222 -i ssh-key -c aes128-gcm@openssh.com -o StrictHostKeyChecking=no \
    -o UserKnownHostsFile=/dev/null -o ExitOnForwardFailure=yes -o ConnectionAttempts=20";

trait Duplex: Read + Write + Send {}
impl<T: Read + Write + Send> Duplex for T {}

enum Door {
    Holdfast { node: String },
    Ssh { socket: PathBuf },
    Direct,
}

struct Way {
    name: &'static str,
    door: Door,
    /// The processes that carry its bytes.
    pids: Vec<u32>,
}

impl Way {
    /// Returns once the target's first byte is here.
    fn open(&self) -> Box<dyn Duplex> {
        let (mut stream, greeting): (Box<dyn Duplex>, &[u8]) = match &self.door {
            Door::Holdfast { node } => {
                let mut stream = UnixStream::connect(outside::socket()).unwrap();
                stream.write_all(format!("CONNECT {node}:{TARGET_PORT} HTTP/1.1\r\n\r\n").as_bytes()).unwrap();
                (Box::new(stream), b"HTTP/1.1 200 OK\r\n\r\n!")
            }
            Door::Ssh { socket } => (Box::new(UnixStream::connect(socket).unwrap()), b"!"),
            Door::Direct => (Box::new(TcpStream::connect(("127.0.0.1", TARGET_PORT)).unwrap()), b"!"),
        };
        let mut heard = vec![0; greeting.len()];
        stream.read_exact(&mut heard).unwrap();
        assert_eq!(heard, greeting);
        stream
    }

    fn cpu_seconds(&self) -> f64 {
        let threads =
            self.pids.iter().flat_map(|pid| std::fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten());
        let stats = threads.filter_map(|thread| std::fs::read_to_string(thread.path().join("schedstat")).ok());
        stats.map(|stat| stat.split(' ').next().unwrap().parse::<f64>().unwrap() / 1e9).sum()
    }

    /// Runs `work` while `streams` download all they can, and lets it see how many bytes have come.
    fn while_flooded<T>(&self, streams: usize, warm_up: Duration, work: impl FnOnce(&AtomicU64) -> T) -> T {
        let (bytes, done) = (AtomicU64::new(0), AtomicBool::new(false));
        scope(|scope| {
            for _ in 0..streams {
                scope.spawn(|| {
                    let (mut stream, mut buffer) = (self.open(), vec![0; CHUNK]);
                    stream.write_all(FLOOD).unwrap();
                    while !done.load(Relaxed) {
                        bytes.fetch_add(stream.read(&mut buffer).unwrap() as u64, Relaxed);
                    }
                });
            }
            sleep(warm_up);
            let result = work(&bytes);
            done.store(true, Relaxed);
            result
        })
    }

    /// MiB a second, and CPU seconds for a GiB.
    fn bulk(&self, streams: usize, warm_up: Duration) -> [f64; 2] {
        self.while_flooded(streams, warm_up, |bytes| {
            let (started, before, cpu) = (Instant::now(), bytes.load(Relaxed), self.cpu_seconds());
            sleep(Duration::from_secs(2));
            let mebibytes = (bytes.load(Relaxed) - before) as f64 / f64::from(1 << 20);
            [mebibytes / started.elapsed().as_secs_f64(), (self.cpu_seconds() - cpu) / mebibytes * 1024.0]
        })
    }

    fn echoes(&self, count: usize) -> [f64; 2] {
        let (mut stream, mut message) = (self.open(), [7; 64]);
        stream.write_all(ECHO).unwrap();
        timed(count, || stream.write_all(&message).and_then(|()| stream.read_exact(&mut message)).unwrap())
    }
}

/// p50 and p99, in microseconds.
fn timed<T>(count: usize, mut work: impl FnMut() -> T) -> [f64; 2] {
    let once = |_| {
        let (started, _result) = (Instant::now(), work());
        started.elapsed().as_secs_f64() * 1e6
    };
    let times: Vec<_> = (0..count).map(once).collect();
    [median(&times), quantile(&times, 0.99)]
}

/// It greets each caller with one byte, and then echoes or floods.
fn start_target(host: u32) {
    let serve = |mut stream: TcpStream| -> io::Result<()> {
        let mut buffer = vec![0];
        stream.read_exact(&mut buffer)?;
        let floods = buffer == FLOOD;
        buffer.resize(CHUNK, 7);
        loop {
            let length = if floods { CHUNK } else { stream.read(&mut buffer)? };
            if length == 0 {
                return Ok(());
            }
            stream.write_all(&buffer[..length])?;
        }
    };
    spawn(move || {
        let namespace = std::fs::File::open(format!("/proc/{host}/ns/net")).unwrap();
        rustix::thread::move_into_link_name_space(namespace.as_fd(), None).unwrap();
        for mut stream in TcpListener::bind(("127.0.0.1", TARGET_PORT)).unwrap().incoming().flatten() {
            stream.set_nodelay(true).and_then(|()| stream.write_all(b"!")).unwrap();
            spawn(move || serve(stream));
        }
    });
}

struct Bench {
    server: Replica,
    sshd: Background,
    agents: Agents,
    clients: Vec<(Background, Undo)>,
}

impl Bench {
    /// Holdfast's way and ssh's to the host of the process `host`, which reaches this one at `near`.
    fn ways_to(&mut self, node: &str, host: u32, near: &str) -> Vec<Way> {
        start_target(host);
        let registered =
            fake_node(json!({"metadata": {"name": node, "labels": {"openyurt.io/is-edge-worker": "true"}}}));
        self.agents.start(node, host, near);
        let socket = lab_dir().join(format!("ssh-{node}.sock"));
        let forward = format!("-R {}:127.0.0.1:{TARGET_PORT} {near} 'echo forwarding; sleep 3600'", socket.display());
        let ssh = sh(format!("exec nsenter -n -t {host} {SSH} {forward}")).spawn();
        until_has(|| ssh.log(), "forwarding");
        until(|| Node(node.into()).session(), |session| session["roundTripMicros"].is_u64());
        let session = sh(format!("pgrep --newest --parent {}", self.sshd.pid())).ok().parse().unwrap();
        let ours = vec![self.server.process.pid(), self.agents.processes.last().unwrap().id()];
        let theirs = Way { name: "ssh", door: Door::Ssh { socket }, pids: vec![ssh.pid(), session] };
        self.clients.push((ssh, registered));
        vec![Way { name: "Holdfast", door: Door::Holdfast { node: node.into() }, pids: ours }, theirs]
    }
}

/// One figure for each column of the ways' results that is named.
fn compare(ways: &[Way], results: &[Vec<[f64; 2]>], columns: [Option<(&str, Target, &str)>; 2]) -> Vec<Figure> {
    let figure = |(column, wanted): (usize, Option<(&str, Target, &str)>)| {
        let (name, target, unit) = wanted?;
        let sides =
            ways.iter().zip(results).map(|(way, rounds)| (way.name, rounds.iter().map(|row| row[column]).collect()));
        let sides: Vec<(_, Vec<_>)> = sides.filter(|(_, values): &(_, Vec<f64>)| median(values) > 0.0).collect();
        Some(Figure::ratio(&format!("tunnel: {name}, over ssh's"), target, unit, &sides))
    };
    columns.into_iter().enumerate().filter_map(figure).collect()
}

pub fn measure() -> Vec<Figure> {
    outside::install();
    sh("ssh-keygen -q -t ed25519 -N '' -f ssh-key; mkdir -p /run/sshd").ok();
    let server = Replica::start("", &format!("--socket {}", outside::socket().display()));
    let mut bench =
        Bench { server, sshd: sh(format!("exec {SSHD}")).spawn(), agents: Agents::new(), clients: Vec::new() };
    let mut figures = Vec::new();

    let mut ways = bench.ways_to("near", std::process::id(), "127.0.0.1");
    ways.push(Way { name: "direct", door: Door::Direct, pids: Vec::new() });
    for (streams, what) in [(1, "one stream"), (32, "32 streams")] {
        let results = interleave(5, &ways, |way| way.bulk(streams, Duration::from_millis(300)));
        let (speed, cost) = (format!("throughput of {what}"), format!("CPU per byte of {what}"));
        figures.extend(compare(
            &ways,
            &results,
            [Some((&speed, AtLeast(2.0), "MiB/s")), Some((&cost, AtMost(1.0), "s/GiB"))],
        ));
    }
    let quick = |name| Some((name, AtMost(0.8), "µs"));
    let results = interleave(15, &ways, |way| way.echoes(3000));
    figures.extend(compare(&ways, &results, [quick("echo p50"), quick("echo p99")]));
    let results = interleave(15, &ways, |way| timed(500, || way.open()));
    figures.extend(compare(&ways, &results, [quick("new stream p50"), quick("new stream p99")]));

    let far = Link::new(1, Duration::from_millis(100), 30_000, None);
    let ways = bench.ways_to("far", far.host(), &far.near);
    let results = interleave(3, &ways, |way| way.bulk(1, Duration::from_secs(2)));
    figures.extend(compare(&ways, &results, [Some(("throughput at 100 ms", AtLeast(1.0), "MiB/s")), None]));
    let trips: Vec<_> = (0..5).map(|_| timed(3, || ways[0].open())[0] / 1e5).collect();
    figures.push(Figure::new("tunnel: round trips for a new stream", median(&trips), AtMost(1.1), spread(&trips)));

    let slow = Link::new(2, Duration::from_millis(20), 1500, Some("20mbit"));
    let ways = bench.ways_to("slow", slow.host(), &slow.near);
    let results = interleave(3, &ways, |way| way.while_flooded(1, Duration::from_secs(2), |_| way.echoes(20)));
    figures.extend(compare(&ways, &results, [None, Some(("echo p99 on a full link", AtMost(1.0), "µs"))]));
    figures
}
