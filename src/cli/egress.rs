//! The `egress` command. [`crate::admin::egress`] writes what it prints.

use kube::Client;

use super::output::print;
use crate::admin::egress;

pub const STEPS: &str = "\
Steps:
  holdfast egress host-script | ssh HOST sudo sh            For each control-plane host
  holdfast egress kubeadm-config >cluster.yaml
  kubeadm init phase upload-config kubeadm --config cluster.yaml
  kubeadm upgrade node phase control-plane                  On each control-plane host, one at a time";

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print a script that starts the gateway on a control-plane host; it contains a token that is valid for a day
    HostScript,
    /// Print the cluster's ClusterConfiguration, with the flags and volumes that kube-apiserver needs
    KubeadmConfig,
}

pub async fn run(command: Command, client: Client) -> anyhow::Result<()> {
    print(&match command {
        Command::HostScript => egress::host_script(&client).await?,
        Command::KubeadmConfig => egress::cluster_configuration(&client).await?,
    });
    Ok(())
}
