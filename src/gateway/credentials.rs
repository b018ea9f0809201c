//! The gateway's two credentials, which are both tokens of its service account.
//!
//! For each handshake with a server it requests a short-lived token. A static pod has no token that the kubelet renews,
//! so with `--renew-token` the gateway also renews the one with which it calls kube-apiserver.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow};
use k8s_openapi::api::authentication::v1::TokenRequest;
use k8s_openapi::api::core::v1::{ConfigMap, ServiceAccount};
use kube::api::PostParams;
use kube::{Api, Client};
use serde_json::json;
use tracing::{info, warn};

use crate::disk;
use crate::k8s::{Backoff, describe_any};
use crate::keys::{self, entry, object};
use crate::net::Address;
use crate::pki::{Roots, tls};
use crate::tunnel::egress::Router;
use crate::tunnel::transport::dial::{self, Connection};
use crate::tunnel::transport::wire::Hello;

/// The shortest lifetime that a TokenRequest allows.
const HANDSHAKE_TOKEN_LIFETIME: Duration = Duration::from_mins(10);
/// How long a control-plane host can be switched off before its gateway needs a new token.
const API_TOKEN_LIFETIME: Duration = Duration::from_hours(90 * 24);
/// kube-apiserver can be configured to shorten a token's lifetime, but not to less than an hour.
const RENEWAL_INTERVAL: Duration = Duration::from_mins(30);

/// Connects to a replica by the route that kube-apiserver would take.
///
/// It authenticates with a token, because that works with every source of certificates and needs no access to a Secret.
pub async fn connect_to_replica(client: Client, router: Arc<Router>, address: Address) -> anyhow::Result<Connection> {
    let socket = router.dial_direct(&address).await?;

    let fetch = async {
        let connection = Api::<ConfigMap>::namespaced(client.clone(), keys::NAMESPACE).get(object::CONNECTION).await?;
        let server_ca = connection.data.and_then(|mut data| data.remove(entry::CA)).unwrap_or_default();
        Ok((server_ca, request_token(&client, &[keys::TOKEN_AUDIENCE], HANDSHAKE_TOKEN_LIFETIME).await?))
    };
    let (server_ca, token) = fetch.await.map_err(|error| anyhow!("cannot get credentials: {}", describe_any(error)))?;

    let tls = tls::client_without_certificate(&Roots::from_pem(&server_ca)?);
    let hello = Hello { replica: true, token: Some(token), ..Default::default() };
    let (connection, _name) = dial::greet(socket, &address, tls, hello).await?;
    Ok(connection)
}

/// Keeps replacing the token in `file`, from which the client reloads it. It never returns.
pub async fn keep_token_renewed(client: Client, file: PathBuf) {
    let mut backoff = Backoff::default();
    loop {
        let renew = async {
            let token = request_token(&client, &[], API_TOKEN_LIFETIME).await?;
            let file = file.clone();
            Ok(disk::run_blocking(move || disk::write_atomically(&file, token.as_bytes())).await?)
        };

        match renew.await {
            Ok(()) => {
                info!("renewed the token");
                backoff.reset();
                tokio::time::sleep(RENEWAL_INTERVAL).await;
            }
            Err(error) => {
                warn!(file = %file.display(), error = describe_any(error), "cannot renew the token; retrying");
                backoff.sleep().await;
            }
        }
    }
}

/// Requests a token of the gateway's service account. With no audience, it is for kube-apiserver.
pub async fn request_token(client: &Client, audiences: &[&str], lifetime: Duration) -> anyhow::Result<String> {
    let service_accounts = Api::<ServiceAccount>::namespaced(client.clone(), keys::NAMESPACE);
    let request = json!({"spec": {"audiences": audiences, "expirationSeconds": lifetime.as_secs()}});
    let response: TokenRequest =
        service_accounts.create_subresource("token", object::GATEWAY, &PostParams::default(), &request).await?;
    response.status.and_then(|status| status.token.into()).context("kube-apiserver returned no token")
}
