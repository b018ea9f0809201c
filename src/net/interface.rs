//! Adds an IPv4 address to the host's loopback interface, and removes it. Both need the capability `NET_ADMIN`.

use std::net::Ipv4Addr;

use anyhow::Context;

#[derive(Clone, Copy)]
enum Change {
    Add,
    Remove,
}

/// Succeeds if the interface already has the address.
pub async fn add_local_address(address: Ipv4Addr) -> anyhow::Result<()> {
    apply(Change::Add, address).await.with_context(|| format!("cannot add the address {address} to the interface lo"))
}

/// Succeeds if the interface does not have the address.
pub async fn remove_local_address(address: Ipv4Addr) -> anyhow::Result<()> {
    apply(Change::Remove, address).await.with_context(|| format!("cannot remove the address {address} from lo"))
}

#[cfg(target_os = "linux")]
async fn apply(change: Change, address: Ipv4Addr) -> anyhow::Result<()> {
    use rtnetlink::packet_route::address::AddressScope;

    /// It is the same in every network namespace.
    const LOOPBACK_INDEX: u32 = 1;

    let (connection, handle, _) = rtnetlink::new_connection()?;
    let _connection = tokio_util::task::AbortOnDropHandle::new(tokio::spawn(connection));

    let mut add = handle.address().add(LOOPBACK_INDEX, address.into(), 32).replace();
    // With this scope, the host never chooses the address as the source of a packet to another machine.
    add.message_mut().header.scope = AddressScope::Host;

    let result = match change {
        Change::Add => add.execute().await,
        Change::Remove => handle.address().del(add.message_mut().clone()).execute().await,
    };
    match result {
        Err(rtnetlink::Error::NetlinkError(error)) if error.to_io().kind() == std::io::ErrorKind::AddrNotAvailable => {
            Ok(())
        }
        other => Ok(other?),
    }
}

#[cfg(not(target_os = "linux"))]
async fn apply(_: Change, _: Ipv4Addr) -> anyhow::Result<()> {
    anyhow::bail!("this needs Linux")
}
