//! Opens TCP connections.
//!
//! A name can have addresses that drop every packet, such as an IPv6 address on a network without IPv6. So, as in Go's
//! clients and RFC 8305, the next address is tried after a short delay while the earlier attempts continue.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::net::{TcpSocket, TcpStream, ToSocketAddrs, lookup_host};
use tokio::time::{sleep, timeout};

/// The firewall mark by which Holdfast's nftables rules recognize Holdfast's own connections. It has none of the bits
/// that kube-proxy and the common CNI plugins use.
pub const FIREWALL_MARK: u32 = 0x68;

/// How long an attempt runs alone before the next one starts.
const NEXT_ATTEMPT_DELAY: Duration = Duration::from_millis(300);
/// The resolver gives each name server 5 s, so this lets it get past two that are down.
const RESOLVE_TIMEOUT: Duration = Duration::from_secs(12);

/// Opens a TCP connection. `time_limit` applies to each of a name's addresses, and does not include resolving it.
pub async fn connect_tcp(address: impl ToSocketAddrs, time_limit: Duration) -> io::Result<TcpStream> {
    connect(address, time_limit, false).await
}

/// As [`connect_tcp`], with [`FIREWALL_MARK`] on the connection's packets. That needs the capability `NET_ADMIN`.
pub async fn connect_marked(address: impl ToSocketAddrs, time_limit: Duration) -> io::Result<TcpStream> {
    connect(address, time_limit, true).await
}

async fn connect(address: impl ToSocketAddrs, time_limit: Duration, is_marked: bool) -> io::Result<TcpStream> {
    let resolved = within(RESOLVE_TIMEOUT, "no answer from DNS", lookup_host(address)).await?;
    connect_to_any(alternate_families(resolved.collect()), time_limit, is_marked).await
}

async fn connect_to_any(addresses: Vec<SocketAddr>, time_limit: Duration, is_marked: bool) -> io::Result<TcpStream> {
    let attempt = move |address: SocketAddr| async move {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        if is_marked {
            set_mark(&socket)?;
        }
        within(time_limit, "no answer", socket.connect(address)).await
    };

    let attempts: Vec<_> = addresses.into_iter().map(attempt).collect();
    let mut errors = Vec::new();
    let connected = first_success(attempts, |error| errors.push(error)).await;
    // An address of a family that this host lacks fails first, and says the least.
    connected.ok_or_else(|| errors.pop().unwrap_or_else(|| io::Error::other("the name has no address")))
}

#[cfg(target_os = "linux")]
fn set_mark(socket: &TcpSocket) -> io::Result<()> {
    socket2::SockRef::from(socket).set_mark(FIREWALL_MARK)
}

#[cfg(not(target_os = "linux"))]
fn set_mark(_: &TcpSocket) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

async fn within<T>(limit: Duration, message: &str, work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    let timed_out = |_| io::Error::new(io::ErrorKind::TimedOut, format!("{message} within {limit:?}"));
    timeout(limit, work).await.map_err(timed_out)?
}

/// Keeps the resolver's order within each IP family, and lets the two families take turns.
fn alternate_families(mut addresses: Vec<SocketAddr>) -> Vec<SocketAddr> {
    let mut seen_by_family = [0; 2];
    addresses.sort_by_cached_key(|address| {
        let seen = &mut seen_by_family[usize::from(address.is_ipv4())];
        *seen += 1;
        *seen
    });
    addresses
}

/// Starts each attempt when the one before it has failed or is slow. Returns the first success, and cancels the rest.
pub async fn first_success<T, E, F>(attempts: Vec<F>, mut on_failure: impl FnMut(E)) -> Option<T>
where
    F: Future<Output = Result<T, E>>,
{
    let mut waiting = attempts.into_iter();
    let mut running = FuturesUnordered::new();
    loop {
        running.extend(waiting.next());
        tokio::select! {
            finished = running.next() => match finished? {
                Ok(value) => return Some(value),
                Err(error) => on_failure(error),
            },
            () = sleep(NEXT_ATTEMPT_DELAY), if waiting.len() > 0 => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::Instant;

    use super::*;

    /// Each attempt takes this many milliseconds and then succeeds or fails. Returns the winner and the time taken.
    async fn race(attempts: &[(u64, bool)]) -> (Option<usize>, u128) {
        let attempt = |(index, &(millis, succeeds)): (usize, &(u64, bool))| async move {
            sleep(Duration::from_millis(millis)).await;
            if succeeds { Ok(index) } else { Err(()) }
        };
        let started = Instant::now();
        let winner = first_success(attempts.iter().enumerate().map(attempt).collect(), drop).await;
        (winner, started.elapsed().as_millis())
    }

    #[tokio::test(start_paused = true)]
    async fn next_attempt_starts_after_a_failure_or_300_ms_and_a_slow_one_can_still_win() {
        assert_eq!(race(&[(4000, false), (10, true)]).await, (Some(1), 310));
        assert_eq!(race(&[(5, false), (10, true)]).await, (Some(1), 15));
        assert_eq!(race(&[(900, true), (4000, false)]).await, (Some(0), 900));
        assert_eq!(race(&[(4000, false), (4000, false)]).await, (None, 4300));
        assert_eq!(race(&[]).await, (None, 0));
    }

    #[test]
    fn second_family_does_not_wait_for_every_address_of_the_first() {
        let parse = |text: &str| text.split(' ').map(|address| address.parse().unwrap()).collect::<Vec<_>>();
        assert_eq!(
            alternate_families(parse("[::1]:1 [::2]:1 [::3]:1 127.0.0.1:1 127.0.0.2:1")),
            parse("[::1]:1 127.0.0.1:1 [::2]:1 127.0.0.2:1 [::3]:1")
        );
    }
}
