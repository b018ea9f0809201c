//! Checks that the servers' certificates are valid, and that they are renewed in time.
//!
//! With Holdfast's own CA, only the CA and its Secret need checking, because each server issues itself a certificate
//! with the names that it needs. With a Secret that the operator provides, the key pair and the names are checked too.

use anyhow::Context;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Secret;
use kube::Api;
use rustls::client::verify_server_name;
use rustls::pki_types::ServerName;
use rustls::server::ParsedCertificate;

use super::Snapshot;
use super::finding::{CheckResult, Problem, summarize};
use crate::keys;
use crate::net::Address;
use crate::pki::{self, TlsFiles};

/// A certificate gets a warning when it has less than this left, and also less than a quarter of its lifetime.
/// Holdfast and cert-manager both renew when a third is left, so by then the renewal is overdue.
const EXPIRY_WARNING: SignedDuration = SignedDuration::from_hours(30 * 24);

pub async fn check(cluster: &Snapshot) -> CheckResult {
    if let Some(secret_name) = mounted_secret(cluster) {
        return check_secret(cluster, secret_name).await;
    }

    // The Secret is absent while the servers replace it, and where a server outside the cluster has its own files.
    let secrets = Api::<Secret>::namespaced(cluster.client.clone(), keys::NAMESPACE);
    if let Some(secret) = secrets.get_opt(keys::object::CA_SECRET).await?
        && let Err(error) = pki::secret::parse_secret(&secret)
    {
        let message = format!("no server can start, because {error:#}");
        return Ok(vec![Problem::failure(message, pki::secret::DELETE_CA_SECRET)]);
    }

    let ca_bundle = cluster.ca_bundle().context("no server has published a CA")?;
    let problem = check_expiry("the CA", ca_bundle, "the servers renew it; see their logs for why they have not")?;
    Ok(Vec::from_iter(problem))
}

fn mounted_secret(cluster: &Snapshot) -> Option<&str> {
    let volumes = cluster.server_pod_template()?.volumes.as_ref()?;
    volumes.iter().find_map(|volume| volume.secret.as_ref()?.secret_name.as_deref())
}

async fn check_secret(cluster: &Snapshot, name: &str) -> CheckResult {
    let renew = format!("renew the Secret {}/{name}", keys::NAMESPACE);

    let files = read_secret(cluster, name).await?;
    if let Err(error) = files.identity() {
        return Ok(vec![Problem::failure(format!("the servers cannot use the Secret {name}: {error:#}"), renew)]);
    }

    let mut problems = Vec::new();
    problems.extend(check_expiry("the certificate", &files.chain, &renew)?);
    problems.extend(check_expiry("the CA", &files.ca, &renew)?);

    if let Some(names) = summarize(uncovered_tunnel_names(cluster, &files.chain)?) {
        let message = format!("agents dial {names}, but the certificate is not valid for that name");
        problems.push(Problem::failure(message, format!("{renew}, with that name")));
    }
    Ok(problems)
}

/// A missing Secret or key gives an empty file, which then fails validation.
async fn read_secret(cluster: &Snapshot, name: &str) -> kube::Result<TlsFiles> {
    let secret = Api::<Secret>::namespaced(cluster.client.clone(), keys::NAMESPACE).get_opt(name).await?;
    let data = secret.and_then(|secret| secret.data).unwrap_or_default();

    let file =
        |key: &str| data.get(key).map(|bytes| String::from_utf8_lossy(&bytes.0).into_owned()).unwrap_or_default();
    Ok(TlsFiles { chain: file("tls.crt"), key: file("tls.key"), ca: file("ca.crt") })
}

/// The DNS names among the tunnel addresses for which the certificate is not valid.
fn uncovered_tunnel_names(cluster: &Snapshot, chain_pem: &str) -> anyhow::Result<Vec<String>> {
    let chain = pki::certificates(chain_pem)?;
    let leaf = ParsedCertificate::try_from(&chain[0])?;
    let is_covered = |host: &str| ServerName::try_from(host).is_ok_and(|name| verify_server_name(&leaf, &name).is_ok());

    let addresses = Address::list(cluster.tunnel_addresses()).map_err(anyhow::Error::msg)?;
    let dns_names = addresses.into_iter().filter(|address| !address.is_ip()).map(|address| address.host);
    Ok(dns_names.filter(|name| !is_covered(name)).collect())
}

fn check_expiry(subject: &str, pem: &str, remediation: &str) -> anyhow::Result<Option<Problem>> {
    let (not_before, not_after) = pki::validity(&pki::certificates(pem)?[0])?;
    let lifetime = not_after.duration_since(not_before);
    let remaining = not_after.duration_since(Timestamp::now());

    if remaining.is_negative() {
        return Ok(Some(Problem::failure(format!("{subject} expired at {not_after}"), remediation)));
    }
    if remaining < EXPIRY_WARNING.min(lifetime / 4) {
        return Ok(Some(Problem::warning(format!("{subject} expires at {not_after}"), remediation)));
    }
    Ok(None)
}

#[cfg(test)]
mod tests {
    use super::super::Status;

    fn status(age_in_days: i64, days_left: i64) -> Option<Status> {
        let now = time::OffsetDateTime::now_utc();
        let mut params = rcgen::CertificateParams::default();
        params.not_before = now - time::Duration::days(age_in_days);
        params.not_after = now + time::Duration::days(days_left);
        let pem = params.self_signed(&rcgen::KeyPair::generate().unwrap()).unwrap().pem();

        super::check_expiry("it", &pem, "").unwrap().map(|problem| problem.status)
    }

    #[test]
    fn certificate_is_reported_once_its_renewal_is_overdue() {
        assert_eq!([status(1, 6), status(61, 29), status(3000, 40)], [None; 3]);
        assert_eq!([status(80, 10), status(90, -1)], [Some(Status::Warning), Some(Status::Failed)]);
    }
}
