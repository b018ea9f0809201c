//! The `install` and `uninstall` commands: their flags, prompts and output. [`crate::admin::install`] does the work.

use std::time::Duration;

use anyhow::anyhow;
use kube::Client;

use super::KubeFlags;
use super::output::{confirm, note, print};
use crate::admin::install::{self, Choices, Impact};
use crate::admin::revoke;
use crate::parse::{self, Strict, parse_duration};

#[derive(clap::Args)]
#[command(after_help = "Settings are stored in the cluster, and later runs keep them. \
    To reset one, give it an empty value, as in --tunnel-address=''.")]
pub struct Install {
    #[command(flatten)]
    choices: Choices,
    /// Print the objects as YAML and change nothing
    #[arg(long)]
    dry_run: bool,
    /// How long to wait for Holdfast to become ready
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = Strict(parse_duration))]
    timeout: Duration,
}

#[derive(clap::Args)]
pub struct Uninstall {
    /// Do not ask for confirmation
    #[arg(short, long)]
    yes: bool,
    /// How long to wait for everything to be deleted
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = Strict(parse_duration))]
    timeout: Duration,
}

pub async fn install(options: Install, kube: &KubeFlags) -> anyhow::Result<()> {
    let choices = check_typed_values(options.choices)?;
    if options.dry_run {
        return print_objects(&choices, kube).await;
    }

    let client = kube.connect().await?.client;
    install::install(&client, &choices, options.timeout, &note).await?;
    print("Holdfast is ready.\n");
    Ok(())
}

/// Applies the rules for what a person types. Settings that are already stored are not held to them.
fn check_typed_values(mut choices: Choices) -> anyhow::Result<Choices> {
    if let Some(text) = &choices.node_port_memory {
        parse::reject_split_number(text).map_err(|cause| anyhow!("--node-port-memory {text:?} {cause}"))?;
    }
    if let Some(text) = &mut choices.server_nodes {
        *text = parse::node_names(text).map_err(|cause| anyhow!("--server-nodes: {cause}"))?.join(",");
    }
    Ok(choices)
}

/// Works without a cluster too, so that the output can be committed to a GitOps repository.
async fn print_objects(choices: &Choices, kube: &KubeFlags) -> anyhow::Result<()> {
    let client = match connect_and_verify(kube).await {
        Ok(client) => Some(client),
        Err(error) => {
            note(&format!("warning: assuming an empty cluster with a current version of Kubernetes: {error}"));
            None
        }
    };

    print(&install::preview(client.as_ref(), choices).await?);
    Ok(())
}

async fn connect_and_verify(kube: &KubeFlags) -> anyhow::Result<Client> {
    let client = kube.connect().await?.client;
    client.apiserver_version().await?;
    Ok(client)
}

pub async fn uninstall(options: Uninstall, kube: &KubeFlags) -> anyhow::Result<()> {
    let client = kube.connect().await?.client;

    let impact = Impact::of_uninstall(&client).await?;
    for warning in &impact.warnings {
        note(warning);
    }
    if !impact.warnings.is_empty() && !options.yes {
        // A script that gives no answer may continue, unless pods would be lost.
        let proceed_unattended = !impact.evicts_pods;
        confirm("Uninstall Holdfast?", proceed_unattended)?;
    }

    install::uninstall(&client, options.timeout, &note).await?;
    print("Holdfast is uninstalled.\n");

    let revoked = Vec::from_iter(revoke::revoked_nodes(&client).await?);
    if !revoked.is_empty() {
        note(&format!("These nodes stay revoked until you run holdfast readmit: {}", revoked.join(", ")));
    }
    Ok(())
}
