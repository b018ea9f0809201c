//! The TCP server on a node, at which every measured stream ends.
//!
//! It sends [`GREETING`] to each client. The client's first byte then chooses what follows: after `FLOOD` the server
//! sends without end, and otherwise it echoes.

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::thread::spawn;

use crate::harness::sockets::FLOOD;
use crate::standalone::TARGET_PORT;

/// Lets a client see that its stream has reached the server.
pub const GREETING: &[u8] = b"!";
/// The size of the buffers of both the server and its clients.
pub const BUFFER_SIZE: usize = 256 << 10;

/// Starts it in the network namespace of the process `netns_pid`. It runs until this process exits.
pub fn start(netns_pid: u32) {
    spawn(move || {
        let netns = File::open(format!("/proc/{netns_pid}/ns/net")).unwrap();
        rustix::thread::move_into_link_name_space(netns.as_fd(), None).unwrap();

        let listener = TcpListener::bind(("0.0.0.0", TARGET_PORT)).unwrap();
        for mut stream in listener.incoming().flatten() {
            stream.set_nodelay(true).unwrap();
            stream.write_all(GREETING).unwrap();
            // An error only means that the client has closed its stream.
            spawn(move || serve(stream));
        }
    });
}

fn serve(mut stream: TcpStream) -> io::Result<()> {
    let mut mode = [0];
    stream.read_exact(&mut mode)?;
    let mut buffer = vec![7; BUFFER_SIZE];

    if mode == FLOOD {
        loop {
            stream.write_all(&buffer)?;
        }
    }

    loop {
        let length = stream.read(&mut buffer)?;
        if length == 0 {
            return Ok(());
        }
        stream.write_all(&buffer[..length])?;
    }
}
