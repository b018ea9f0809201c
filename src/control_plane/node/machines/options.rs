//! The server's flags for deleting the Nodes of gone machines, and their validation.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::bail;

use crate::parse;

// A doc comment here would replace the description of the `server` command.
#[derive(Clone, clap::Args)]
#[group(id = "machines")]
#[command(next_help_heading = "Gone machines")]
pub struct Options {
    /// Where to look up whether a machine exists: aws, or the URL of an inventory [default: delete no Node]
    #[arg(long, value_name = "aws|URL", env = "HOLDFAST_MACHINE_PROVIDER")]
    pub(super) machine_provider: Option<String>,
    /// Prefix of the providerIDs that the inventory is responsible for, such as metal://
    #[arg(long, value_name = "PREFIX", env = "HOLDFAST_MACHINE_ID_PREFIX")]
    pub(super) machine_id_prefix: Option<String>,
    /// File with a bearer token for the inventory
    #[arg(long, value_name = "FILE", env = "HOLDFAST_MACHINE_TOKEN_FILE")]
    pub(super) machine_token_file: Option<PathBuf>,
    /// Only record Events; do not delete or taint any Node
    #[arg(long, env = "HOLDFAST_MACHINE_DRY_RUN")]
    pub(super) machine_dry_run: bool,
    /// Time between two polls of the provider
    #[arg(long, value_name = "DURATION", env = "HOLDFAST_MACHINE_INTERVAL")]
    #[arg(default_value = "30s", value_parser = parse::Strict(parse::parse_duration))]
    pub(super) machine_interval: Duration,
    /// How long a machine must be gone before its Node is deleted
    #[arg(long, value_name = "DURATION", env = "HOLDFAST_MACHINE_CONFIRM")]
    #[arg(default_value = "2m", value_parser = parse::Strict(parse::parse_duration))]
    pub(super) machine_confirm: Duration,
    /// Ignore Nodes that are younger than this, because the provider may not list their machines yet
    #[arg(long, value_name = "DURATION", env = "HOLDFAST_MACHINE_MIN_AGE")]
    #[arg(default_value = "10m", value_parser = parse::Strict(parse::parse_duration))]
    pub(super) machine_min_age: Duration,
    /// Delete no Node while more than this many machines seem gone, counting those deleted in the last ten minutes
    #[arg(long, value_name = "COUNT", env = "HOLDFAST_MACHINE_MAX_GONE", default_value_t = 3)]
    pub(super) machine_max_gone: usize,
}

/// The provider that the flags select.
pub enum ProviderConfig<'a> {
    Aws,
    Inventory { url: &'a str, id_prefix: &'a str },
}

/// Validates the values of `--machine-provider` and `--machine-id-prefix`.
pub fn parse_provider<'a>(provider: &'a str, id_prefix: Option<&'a str>) -> anyhow::Result<ProviderConfig<'a>> {
    let provider = provider.trim();
    if provider.eq_ignore_ascii_case("aws") {
        return Ok(ProviderConfig::Aws);
    }

    let is_http_url = provider.parse::<http::Uri>().is_ok_and(|url| matches!(url.scheme_str(), Some("http" | "https")));
    if !is_http_url {
        bail!("--machine-provider {provider:?} is unknown; use aws, or an http:// or https:// URL");
    }

    let id_prefix = id_prefix.unwrap_or_default().trim();
    if id_prefix.is_empty() {
        bail!("an inventory needs --machine-id-prefix, so that it is not asked about the Nodes of other providers");
    }
    Ok(ProviderConfig::Inventory { url: provider, id_prefix })
}
