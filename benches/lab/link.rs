//! A host at the far end of a link with a delay. Not every kernel has netem, so packets pass through this process.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixDatagram;
use std::process::{Child, Command};
use std::sync::mpsc::sync_channel;
use std::thread::{sleep, spawn};
use std::time::{Duration, Instant};

use crate::harness::*;

pub struct Link {
    /// This host's address on it.
    pub near: String,
    ends: [Child; 2],
}

impl Link {
    /// `rate`, as tc writes it, limits what the far host sends.
    pub fn new(number: u8, round_trip: Duration, mtu: u32, rate: Option<&str>) -> Self {
        let end = |host: u8, prefix: &[&str]| {
            let (ours, theirs) = UnixDatagram::pair().unwrap();
            let device = format!("TUN:10.78.{number}.{host}/24,tun-name=link{number},iff-no-pi,up");
            let mut socat = Command::new(prefix[0]);
            socat.args(&prefix[1..]).args(["socat", "-b", "65536", &device, "FD:0"]).stdin(OwnedFd::from(theirs));
            (socat.spawn().unwrap(), ours)
        };
        let ((near, here), (far, there)) = (end(1, &["env"]), end(2, &["unshare", "--net"]));
        delay(here.try_clone().unwrap(), there.try_clone().unwrap(), round_trip / 2);
        delay(there, here, round_trip / 2);
        let link = Self { near: format!("10.78.{number}.1"), ends: [near, far] };
        let (far, set) =
            (format!("nsenter -n -t {}", link.host()), format!("ip link set link{number} mtu {mtu} qlen 9000"));
        until(
            || sh(format!("{set}; {far} ip route get {}; {far} {set}; {far} ip link set lo up", link.near)).run(),
            |ran| ran.code == 0 && ran.out.contains(&format!("src 10.78.{number}.2")),
        );
        if let Some(rate) = rate {
            sh(format!("{far} tc qdisc add dev link{number} root tbf rate {rate} burst 16k latency 50ms")).ok();
        }
        link
    }

    /// A process in the far host's network namespace.
    pub fn host(&self) -> u32 {
        self.ends[1].id()
    }
}

fn delay(from: UnixDatagram, to: UnixDatagram, by: Duration) {
    let (sender, packets) = sync_channel(100_000);
    spawn(move || {
        let mut packet = vec![0; 1 << 16];
        while let Ok(length) = from.recv(&mut packet) {
            sender.send((Instant::now() + by, packet[..length].to_vec())).unwrap();
        }
    });
    spawn(move || {
        for (due, packet) in packets {
            sleep(due.saturating_duration_since(Instant::now()));
            let _ = to.send(&packet);
        }
    });
}

impl Drop for Link {
    fn drop(&mut self) {
        self.ends.iter_mut().for_each(|end| drop((end.kill(), end.wait())));
    }
}
