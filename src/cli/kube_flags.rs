//! Finds the cluster as kubectl does.

use std::path::PathBuf;

use anyhow::Context;
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::core::NamespaceResourceScope;
use kube::{Api, Client, Config, Resource};

#[derive(clap::Args)]
#[command(next_help_heading = "Cluster options")]
pub struct KubeFlags {
    /// The kubeconfig file [default: as kubectl finds it]
    #[arg(long, global = true, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context
    #[arg(long, global = true, value_name = "NAME")]
    context: Option<String>,
    /// The namespace [default: the context's]
    #[arg(short, long, global = true, value_name = "NAME", value_parser = object_name)]
    namespace: Option<String>,
    /// Look in every namespace
    #[arg(short = 'A', long, global = true)]
    all_namespaces: bool,
}

pub fn object_name(text: &str) -> Result<String, String> {
    let name = text.trim();
    crate::keys::is_object_name(name)
        .then(|| name.into())
        .ok_or_else(|| "a name has lower-case letters, digits, '-' and '.'".into())
}

#[derive(Clone)]
pub struct Scope {
    pub client: Client,
    /// `None` for all.
    pub namespace: Option<String>,
}

impl KubeFlags {
    pub async fn config(&self) -> anyhow::Result<Config> {
        let options = KubeConfigOptions { context: self.context.clone(), ..Default::default() };
        // A KUBECONFIG that is wrong must not fall back on the cluster that this pod happens to run in.
        let chosen = self.context.is_some() || std::env::var_os("KUBECONFIG").is_some_and(|paths| !paths.is_empty());
        let kubeconfig = match &self.kubeconfig {
            Some(path) => Kubeconfig::read_from(path),
            None if chosen => Kubeconfig::read(),
            None => return Config::infer().await.context("found no cluster; set KUBECONFIG or pass --kubeconfig"),
        };
        let config = async { Config::from_custom_kubeconfig(kubeconfig?, &options).await };
        config.await.context("cannot use the kubeconfig")
    }

    pub async fn connect(&self) -> anyhow::Result<Scope> {
        let config = self.config().await?;
        let namespace =
            (!self.all_namespaces).then(|| self.namespace.clone().unwrap_or(config.default_namespace.clone()));
        Ok(Scope { client: crate::cluster::client(config)?, namespace })
    }
}

impl Scope {
    pub fn api<K: Resource<DynamicType = (), Scope = NamespaceResourceScope>>(&self) -> Api<K> {
        match &self.namespace {
            Some(namespace) => Api::namespaced(self.client.clone(), namespace),
            None => Api::all(self.client.clone()),
        }
    }

    /// For messages.
    pub fn place(&self) -> String {
        self.namespace.as_ref().map_or("in any namespace".into(), |namespace| format!("in namespace {namespace}"))
    }
}
