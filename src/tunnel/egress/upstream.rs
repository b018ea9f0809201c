//! A CONNECT proxy that takes the place of direct dials, such as Konnectivity's.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use tokio::net::UnixStream;
use tokio_rustls::{TlsConnector, TlsStream};

use crate::pki::{TlsFiles, tls};
use crate::tunnel::{Address, Socket, connect_tcp};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

pub enum Upstream {
    Unix(PathBuf),
    Plain(Address),
    Tls(Address, PathBuf),
}

impl Upstream {
    pub fn new(url: &str, tls_dir: Option<PathBuf>) -> anyhow::Result<Self> {
        let address = |rest: &str, port| {
            Address::parse(rest.trim_matches('/'), port).map_err(|cause| anyhow!("--upstream {cause}"))
        };
        Ok(match (url.trim().split_once(':'), tls_dir) {
            (Some(("unix", path)), None) => Self::Unix(path.strip_prefix("//").unwrap_or(path).into()),
            (Some(("http", rest)), None) => Self::Plain(address(rest, 80)?),
            (Some(("https", rest)), Some(folder)) => {
                tls::client_of(&TlsFiles::read(&folder)?).context("cannot use --upstream-tls-dir")?;
                Self::Tls(address(rest, 443)?, folder)
            }
            (Some(("unix" | "http" | "https", _)), _) => {
                bail!("--upstream-tls-dir goes with an https upstream, and only with one")
            }
            _ => bail!("--upstream {url:?} is unknown; use unix:PATH, http://HOST:PORT or https://HOST:PORT"),
        })
    }

    pub async fn connect(&self, target: &Address) -> anyhow::Result<Socket> {
        let tcp = async |address: &Address| connect_tcp((address.host.clone(), address.port), CONNECT_TIMEOUT).await;
        let reaching = async {
            anyhow::Ok(match self {
                Self::Unix(path) => Socket::new(UnixStream::connect(path).await?),
                Self::Plain(address) => Socket::new(tcp(address).await?),
                Self::Tls(address, folder) => {
                    let connector = TlsConnector::from(Arc::new(tls::client_of(&TlsFiles::read(folder)?)?));
                    Socket::new(TlsStream::from(
                        connector.connect(address.host.clone().try_into()?, tcp(address).await?).await?,
                    ))
                }
            })
        };
        reaching.await.context("cannot reach the upstream proxy")?.through_to(target, None).await
    }
}
