//! AWS EC2, by its one call `DescribeInstances`.

use anyhow::{Context, anyhow, bail, ensure};
use aws_lc_rs::{digest, hmac};
use bytes::Bytes;
use reqsign_aws_v4::{Credential, DefaultCredentialProvider, RequestSigner};
use reqsign_core::crypto::CryptoProvider;
use reqsign_core::{Env, FileRead, HttpSend, Signer};
use serde::Deserialize;

use super::client::{Http, TIMEOUT};
use super::provider::{Key, Machine};

pub struct Ec2 {
    http: Http,
    region: String,
    endpoint: String,
    signer: Signer<Credential>,
}

fn is_instance_id(text: &str) -> bool {
    text.strip_prefix("i-")
        .is_some_and(|hex| [8, 17].contains(&hex.len()) && hex.bytes().all(|byte| byte.is_ascii_hexdigit()))
}

impl Ec2 {
    pub fn new(http: Http, environment: impl Env) -> anyhow::Result<Self> {
        let first =
            |names: &[&str]| names.iter().find_map(|name| environment.var(name).filter(|value| !value.is_empty()));
        let region = first(&["AWS_REGION", "AWS_DEFAULT_REGION"]).context("the provider aws needs AWS_REGION")?;
        let domain = if region.starts_with("cn-") { "amazonaws.com.cn" } else { "amazonaws.com" };
        let endpoint =
            first(&["AWS_ENDPOINT_URL_EC2", "AWS_ENDPOINT_URL"]).unwrap_or(format!("https://ec2.{region}.{domain}"));
        let context = reqsign_core::Context::new()
            .with_env(environment)
            .with_crypto(Host)
            .with_file_read(Host)
            .with_http_send(http.clone());
        let signer = Signer::new(context, DefaultCredentialProvider::new(), RequestSigner::new("ec2", &region));
        Ok(Self { http, endpoint: format!("{}/", endpoint.trim_end_matches('/')), region, signer })
    }

    /// The instance in `aws:///ZONE/ID`, if it is in this region. Fargate's IDs name no instance.
    pub fn instance<'a>(&self, provider_id: &'a str) -> Option<&'a str> {
        let mut parts = provider_id.strip_prefix("aws://")?.rsplit('/');
        let (id, zone) = (parts.next()?, parts.next().unwrap_or_default());
        let is_here = zone.is_empty()
            || zone.strip_prefix(&self.region).is_some_and(|rest| !rest.starts_with(|c: char| c.is_ascii_digit()));
        (is_here && is_instance_id(id)).then_some(id)
    }

    pub async fn ask(&self, key: Key<'_>) -> anyhow::Result<Machine> {
        let name = match key {
            Key::Id(id) => {
                return self.describe(&[("InstanceId.1", self.instance(id).context("it names no instance")?)]).await;
            }
            Key::Name(name) => name,
        };
        let (host, domain) = name.split_once('.').unwrap_or((name, ""));
        let is_ours = domain
            == if self.region == "us-east-1" {
                "ec2.internal".into()
            } else {
                format!("{}.compute.internal", self.region)
            };
        if is_instance_id(host) && (is_ours || domain.is_empty()) {
            return self.describe(&[("InstanceId.1", host)]).await;
        }
        let is_by_address =
            host.strip_prefix("ip-").is_some_and(|ip| ip.replace('-', ".").parse::<std::net::Ipv4Addr>().is_ok());
        match self.describe(&[("Filter.1.Name", "private-dns-name"), ("Filter.1.Value.1", name)]).await? {
            Machine::Gone if !(is_ours && is_by_address) => {
                bail!("EC2 in {} gives no instance such a name, so a miss proves nothing", self.region)
            }
            machine => Ok(machine),
        }
    }

    async fn describe(&self, parameters: &[(&str, &str)]) -> anyhow::Result<Machine> {
        let action = [("Action", "DescribeInstances"), ("Version", "2016-11-15")];
        let body =
            form_urlencoded::Serializer::new(String::new()).extend_pairs(action).extend_pairs(parameters).finish();
        let request = http::Request::post(&self.endpoint)
            .header("content-type", "application/x-www-form-urlencoded")
            .header("x-amz-content-sha256", hex::encode(digest::digest(&digest::SHA256, body.as_bytes())));
        let (mut head, ()) = request.body(())?.into_parts();
        let signed = tokio::time::timeout(TIMEOUT, self.signer.sign(&mut head, None)).await;
        signed.context("no credentials in time")?.map_err(|error| anyhow!("no credentials: {error}"))?;
        let reply = self.http.send(http::Request::from_parts(head, body.into())).await?;
        read(reply.status().as_u16(), reply.body())
    }
}

/// By the name of the root element.
#[derive(Deserialize)]
enum Reply {
    #[serde(rename_all = "camelCase")]
    DescribeInstancesResponse { reservation_set: Items<Reservation>, next_token: Option<String> },
    #[serde(rename_all = "PascalCase")]
    Response { errors: Errors },
}

#[derive(Deserialize)]
struct Items<T> {
    #[serde(default = "Vec::new")]
    item: Vec<T>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Reservation {
    instances_set: Items<Instance>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Instance {
    instance_state: State,
}

#[derive(Deserialize)]
struct State {
    name: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Errors {
    error: Error,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Error {
    code: String,
    #[serde(default)]
    message: String,
}

fn read(status: u16, body: &[u8]) -> anyhow::Result<Machine> {
    match quick_xml::de::from_reader(body).with_context(|| format!("the reply, with status {status}, is unreadable"))? {
        Reply::Response { errors } if status == 400 && errors.error.code == "InvalidInstanceID.NotFound" => {
            Ok(Machine::Gone)
        }
        Reply::Response { errors } => bail!("EC2 answered {:.60}: {:.200}", errors.error.code, errors.error.message),
        Reply::DescribeInstancesResponse { reservation_set, next_token } => {
            ensure!(
                status == 200 && next_token.is_none_or(|token| token.is_empty()),
                "the reply, with status {status}, is incomplete"
            );
            let instances = reservation_set.item.iter().flat_map(|reservation| &reservation.instances_set.item);
            let states = instances.map(|instance| match instance.instance_state.name.as_str() {
                "pending" | "running" => Ok(Machine::Running),
                "stopping" | "stopped" | "shutting-down" => Ok(Machine::Stopped),
                "terminated" => Ok(Machine::Gone),
                other => Err(anyhow!("the instance has the unknown state {:?}", format!("{other:.40}"))),
            });
            Ok(states.collect::<Result<Vec<_>, _>>()?.into_iter().min().unwrap_or(Machine::Gone))
        }
    }
}

/// What the credential chain needs of this process.
#[derive(Debug)]
struct Host;

fn fixed<const N: usize>(bytes: impl AsRef<[u8]>) -> reqsign_core::Result<[u8; N]> {
    bytes.as_ref().try_into().map_err(|_| reqsign_core::Error::unexpected("a digest has the wrong length"))
}

impl CryptoProvider for Host {
    fn sha1(&self, input: &[u8]) -> reqsign_core::Result<[u8; 20]> {
        fixed(digest::digest(&digest::SHA1_FOR_LEGACY_USE_ONLY, input))
    }

    fn sha256(&self, input: &[u8]) -> reqsign_core::Result<[u8; 32]> {
        fixed(digest::digest(&digest::SHA256, input))
    }

    fn hmac_sha1(&self, key: &[u8], input: &[u8]) -> reqsign_core::Result<[u8; 20]> {
        fixed(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY, key), input))
    }

    fn hmac_sha256(&self, key: &[u8], input: &[u8]) -> reqsign_core::Result<[u8; 32]> {
        fixed(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), input))
    }
}

impl FileRead for Host {
    async fn file_read(&self, path: &str) -> reqsign_core::Result<Vec<u8>> {
        Ok(tokio::fs::read(path).await?)
    }
}

impl HttpSend for Http {
    async fn http_send(&self, request: http::Request<Bytes>) -> reqsign_core::Result<http::Response<Bytes>> {
        self.send(request).await.map_err(|error| reqsign_core::Error::unexpected(format!("{error:#}")))
    }
}
