//! The gateway: beside a kube-apiserver, it takes that server's connections and reaches edge nodes through the replicas.

mod redirect;

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Context, anyhow, ensure};
use futures::FutureExt;
use k8s_openapi::api::authentication::v1::TokenRequest;
use k8s_openapi::api::core::v1::{ConfigMap, ServiceAccount};
use kube::api::PostParams;
use kube::{Api, Client};
use serde_json::json;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use tracing::info;

use crate::cluster::{describe, replicas};
use crate::keys::{self, entry, object};
use crate::pki::{Roots, tls};
use crate::tunnel::egress::{self, Router};
use crate::tunnel::peers::{Dialer, follow_peers};
use crate::tunnel::wire::Hello;
use crate::tunnel::{Address, Hub, dial};
use crate::web::probes::{self, Health};

#[derive(clap::Args)]
pub struct Options {
    /// Redirect this host's connections to edge nodes' tunnel ports here, with nftables
    #[arg(long)]
    port_record: bool,
    /// Serve /metrics, /healthz and /readyz here [default: nowhere]
    #[arg(long, value_name = "IP:PORT")]
    metrics_address: Option<SocketAddr>,
    #[command(flatten)]
    egress: egress::Options,
}

pub async fn run(options: Options, client: Client, stop: CancellationToken) -> anyhow::Result<()> {
    ensure!(
        options.egress.listens() || options.port_record,
        "say how kube-apiserver gets here: --socket, --listen or --port-record"
    );
    let (mut tasks, hub) = (JoinSet::new(), Hub::new(None));
    let router = egress::start(&mut tasks, options.egress, &client, hub.clone())?;
    let replicas = replicas::watch(&mut tasks, &client);
    crate::tunnel::thread::with(|| tasks.spawn(follow_peers(hub, dialer(client, router.clone()), replicas)));
    if let Some(address) = options.metrics_address {
        let (socket, health) = (std::net::TcpListener::bind(address), Arc::new(Health::default()));
        health.set_ready(true);
        tasks.spawn(probes::serve(socket.with_context(|| format!("cannot listen on {address}"))?, health)?.map(drop));
    }
    // Last, so that no other failure leaves the table behind.
    if options.port_record {
        redirect::start(&mut tasks, router).await?;
    }
    info!(version = env!("CARGO_PKG_VERSION"), "gateway started");
    let ended = stop.run_until_cancelled(tasks.join_next()).await;
    tasks.shutdown().await;
    if options.port_record {
        redirect::remove().await?;
    }
    ended.map_or(Ok(()), |ended| Err(anyhow!("a part of the gateway stopped: {ended:?}")))
}

fn dialer(client: Client, router: Arc<Router>) -> Dialer {
    Arc::new(move |address: Address| {
        let (client, router) = (client.clone(), router.clone());
        Box::pin(async move {
            let socket = router.dial_direct(&address).await?;
            let (ca, token) =
                credentials(client).await.map_err(|error| anyhow!("cannot get credentials: {}", describe(error)))?;
            let (tls, hello) =
                (tls::trusting_only(&Roots::from_pem(&ca)?), Hello { replica: true, token, ..Default::default() });
            Ok(dial::greet(socket, &address, tls, hello).await?.0)
        })
    })
}

/// The servers' CA and a short-lived token. A token works with any source of certificates, and needs no Secret.
async fn credentials(client: Client) -> kube::Result<(String, Option<String>)> {
    let connection = Api::<ConfigMap>::namespaced(client.clone(), keys::NAMESPACE).get(object::CONNECTION).await?;
    let request = json!({"spec": {"audiences": [keys::TOKEN_AUDIENCE], "expirationSeconds": 600}});
    let accounts = Api::<ServiceAccount>::namespaced(client, keys::NAMESPACE);
    let granted: TokenRequest =
        accounts.create_subresource("token", object::GATEWAY, &PostParams::default(), &request).await?;
    let ca = connection.data.and_then(|mut data| data.remove(entry::CA)).unwrap_or_default();
    Ok((ca, granted.status.and_then(|status| status.token.into())))
}
