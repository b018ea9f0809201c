//! `install` and `uninstall`.

use std::time::Duration;

use super::KubeFlags;
use super::output::{confirm, note, print};
use crate::install::{self, Choices};
use crate::keys::duration;

#[derive(clap::Args)]
#[command(after_help = "A choice holds for later runs too. An empty value, as in --tunnel-address='', takes it back.")]
pub struct Install {
    #[command(flatten)]
    choices: Choices,
    /// Print the objects as YAML and change nothing
    #[arg(long)]
    dry_run: bool,
    /// How long to wait for Holdfast to answer
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = duration)]
    timeout: Duration,
}

#[derive(clap::Args)]
pub struct Uninstall {
    /// Do not ask
    #[arg(short, long)]
    yes: bool,
    /// How long to wait for everything to go
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = duration)]
    timeout: Duration,
}

pub async fn install(options: Install, kube: &KubeFlags) -> anyhow::Result<()> {
    if options.dry_run {
        let reached = async {
            let client = kube.connect().await?.client;
            client.apiserver_version().await?;
            anyhow::Ok(client)
        };
        let client =
            reached.await.inspect_err(|error| note(&format!("warning: assuming a fresh, current cluster: {error}")));
        print(&install::preview(client.as_ref().ok(), &options.choices).await?);
        return Ok(());
    }
    install::install(&kube.connect().await?.client, &options.choices, options.timeout, &note).await?;
    print("Holdfast is ready.\n");
    Ok(())
}

pub async fn uninstall(options: Uninstall, kube: &KubeFlags) -> anyhow::Result<()> {
    let client = kube.connect().await?.client;
    let harm = install::Harm::of_uninstall(&client).await?;
    harm.lines.iter().for_each(|line| note(line));
    if !harm.lines.is_empty() && !options.yes {
        confirm("Uninstall Holdfast?", !harm.evicts)?;
    }
    install::uninstall::uninstall(&client, options.timeout, &note).await?;
    print("Holdfast is uninstalled.\n");
    Ok(())
}
