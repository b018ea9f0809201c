//! Whether the servers' certificates will go on working.

use anyhow::Context;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Secret;
use kube::Api;
use rustls::client::verify_server_name;
use rustls::server::ParsedCertificate;

use super::{Facts, Problem, Problems, failed, some_of, warning};
use crate::keys::{self, entry};
use crate::pki::{self, TlsFiles};
use crate::tunnel::Address;

/// Or a quarter of its life, since Holdfast and cert-manager both renew when a third is left.
const SOON: SignedDuration = SignedDuration::from_hours(30 * 24);

pub async fn check(facts: &Facts) -> Problems {
    let volumes =
        facts.servers.iter().filter_map(|servers| servers.spec.as_ref()?.template.spec.as_ref()?.volumes.as_ref());
    let Some(name) = volumes.flatten().find_map(|volume| volume.secret.as_ref()?.secret_name.as_ref()) else {
        // Each server issues its own certificate from the CA, with the names that it needs.
        let bundle = facts.connection.get(entry::CA).context("no server has published a CA")?;
        return Ok(Vec::from_iter(expiry(
            "the CA",
            bundle,
            "the servers renew it; see their log for why they have not",
        )?));
    };
    let cure = format!("renew the Secret {}/{name}", keys::NAMESPACE);
    let secret = Api::<Secret>::namespaced(facts.client.clone(), keys::NAMESPACE).get_opt(name).await?;
    let data = secret.and_then(|secret| secret.data).unwrap_or_default();
    let [chain, key, ca] = ["tls.crt", "tls.key", "ca.crt"]
        .map(|file| data.get(file).map(|bytes| String::from_utf8_lossy(&bytes.0).into_owned()).unwrap_or_default());
    let files = TlsFiles { chain, key, ca };
    if let Err(error) = files.identity() {
        return Ok(vec![failed(format!("the servers cannot use the Secret {name}: {error:#}"), cure)]);
    }

    let mut problems = Vec::from_iter(expiry("the certificate", &files.chain, &cure)?);
    problems.extend(expiry("the CA", &files.ca, &cure)?);
    let chain = pki::certificates(&files.chain)?;
    let leaf = ParsedCertificate::try_from(&chain[0])?;
    let addresses = Address::list(facts.connection.get(entry::TUNNEL_ADDRESS).map_or("", String::as_str));
    let names = addresses
        .map_err(anyhow::Error::msg)?
        .into_iter()
        .filter(|address| !address.is_ip())
        .map(|address| address.host);
    let lacking =
        names.filter(|name| !name.as_str().try_into().is_ok_and(|name| verify_server_name(&leaf, &name).is_ok()));
    problems.extend(some_of(lacking).map(|names| {
        failed(format!("agents dial {names}, which the certificate does not name"), format!("{cure}, with that name"))
    }));
    Ok(problems)
}

fn expiry(what: &str, pem: &str, cure: &str) -> anyhow::Result<Option<Problem>> {
    let (from, until) = pki::validity(&pki::certificates(pem)?[0])?;
    Ok(match until.duration_since(Timestamp::now()) {
        left if left.is_negative() => Some(failed(format!("{what} expired at {until}"), cure)),
        left if left < SOON.min(until.duration_since(from) / 4) => {
            Some(warning(format!("{what} expires at {until}"), cure))
        }
        _ => None,
    })
}

#[cfg(test)]
mod tests {
    use super::super::Status;

    #[test]
    fn certificate_is_reported_once_its_renewal_is_overdue() {
        let status = |days_ago: i64, days_left: i64| {
            let (mut params, now) = (rcgen::CertificateParams::default(), time::OffsetDateTime::now_utc());
            (params.not_before, params.not_after) =
                (now - time::Duration::days(days_ago), now + time::Duration::days(days_left));
            let pem = params.self_signed(&rcgen::KeyPair::generate().unwrap()).unwrap().pem();
            super::expiry("it", &pem, "").unwrap().map(|problem| problem.status)
        };
        assert_eq!([status(1, 6), status(61, 29), status(3000, 40)], [None; 3]);
        assert_eq!([status(80, 10), status(90, -1)], [Some(Status::Warning), Some(Status::Failed)]);
    }
}
