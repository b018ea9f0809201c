//! An idle TCP connection to a neighbour's kubelet, which ends when that kubelet or its machine stops.
//!
//! A new connection for each check would miss a quick restart, and fill the kubelet's log with failed handshakes.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::CONNECT_TIMEOUT;
use crate::net::connect_tcp;

const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(1);
const KEEPALIVE_PROBES: u32 = 3;
/// A kubelet closes a silent connection after four hours, which would look like a restart.
const MAX_AGE: Duration = Duration::from_hours(3);

pub struct KubeletConnection {
    tcp: TcpStream,
    max_age: Duration,
}

impl KubeletConnection {
    pub async fn open(addresses: &[SocketAddr]) -> io::Result<Self> {
        Ok(Self { tcp: connect(addresses).await?, max_age: MAX_AGE })
    }

    pub async fn until_kubelet_stops(mut self) {
        while timeout(self.max_age, self.tcp.read(&mut [0])).await.is_err() {
            // The old connection stays open until the new one is, so that the kubelet is never unobserved.
            let Ok(address) = self.tcp.peer_addr() else { return };
            let Ok(replacement) = connect(&[address]).await else { return };
            self.tcp = replacement;
        }
    }
}

async fn connect(addresses: &[SocketAddr]) -> io::Result<TcpStream> {
    let tcp = connect_tcp(addresses, CONNECT_TIMEOUT).await?;
    let keepalive = TcpKeepalive::new().with_time(KEEPALIVE_INTERVAL).with_interval(KEEPALIVE_INTERVAL);
    SockRef::from(&tcp).set_tcp_keepalive(&keepalive.with_retries(KEEPALIVE_PROBES))?;
    Ok(tcp)
}

#[cfg(test)]
mod tests {
    use tokio::net::TcpListener;

    use super::*;

    #[tokio::test]
    async fn old_connection_is_replaced_and_that_is_not_taken_for_a_restart() {
        let kubelet = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let mut connection = KubeletConnection::open(&[kubelet.local_addr().unwrap()]).await.unwrap();
        connection.max_age = Duration::from_millis(10);

        let three_are_replaced = async {
            for _ in 0..3 {
                let (mut tcp, _) = kubelet.accept().await.unwrap();
                assert_eq!(tcp.read(&mut [0]).await.unwrap(), 0);
            }
        };
        tokio::select! {
            () = connection.until_kubelet_stops() => panic!("the kubelet has not stopped"),
            () = three_are_replaced => {}
        }
    }
}
