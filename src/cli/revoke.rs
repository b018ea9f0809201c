//! The `revoke` and `readmit` commands: their flags, prompts and output. [`crate::admin::revoke`] does the work.

use std::collections::BTreeSet;

use kube::Client;

use super::output::{confirm, note, say};
use crate::admin::revoke::{self, Exposure};
use crate::k8s::NodeRole;
use crate::parse;

#[derive(clap::Args)]
pub struct Revoke {
    /// The node to lock out
    #[arg(value_parser = parse::node_name)]
    node: String,
    /// Do not ask for confirmation
    #[arg(short, long)]
    yes: bool,
}

#[derive(clap::Args)]
pub struct Readmit {
    /// The revoked node
    #[arg(value_parser = parse::node_name)]
    node: String,
    /// Accepted for symmetry with revoke; readmit does not ask
    #[arg(short, long, hide = true)]
    yes: bool,
}

pub async fn revoke(Revoke { node, yes }: Revoke, client: Client) -> anyhow::Result<()> {
    let exposure = Exposure::of(&client, &node).await?;
    match exposure.role {
        Some(NodeRole::Edge) => {}
        Some(NodeRole::Cloud) => note(&format!("warning: {node} does not have the edge label")),
        None => {
            note(&format!("warning: there is no Node {node}, so Secrets of pods that are already gone are not listed"))
        }
    }

    // This comes first, because nothing records it once the pods are deleted.
    print_list(&format!("Rotate these Secrets, which {node} could read:"), &exposure.secrets);
    print_list("Until now it could also act as these service accounts:", &exposure.service_accounts);
    if !yes {
        confirm(&format!("Lock {node} out, and delete its Node and {} pods?", exposure.pod_count), false)?;
    }

    let secrets = revoke::revoke(&client, &node, &note).await?;
    print_list("Rotate these Secrets too, of pods that were created meanwhile:", &(&secrets - &exposure.secrets));
    say(&format!("Node {node} is revoked."));
    Ok(())
}

fn print_list(heading: &str, items: &BTreeSet<String>) {
    if !items.is_empty() {
        say(heading);
    }
    for item in items {
        say(&format!("  {item}"));
    }
}

pub async fn readmit(Readmit { node, .. }: Readmit, client: Client) -> anyhow::Result<()> {
    if !revoke::readmit(&client, &node).await? {
        let revoked = Vec::from_iter(revoke::revoked_nodes(&client).await?);
        let others = if revoked.is_empty() { String::new() } else { format!(" These are: {}.", revoked.join(", ")) };
        say(&format!("Node {node} is not revoked.{others}"));
        return Ok(());
    }

    note(&format!(
        "warning: the certificate that was lost with {node} works again until it expires; \
         if somebody else may have it, revoke {node} again and give the new machine another name"
    ));
    say(&format!("Node {node} may register again. Restart its kubelet, and run holdfast convert --edge-nodes {node}."));
    Ok(())
}
