//! The global flags that choose a cluster and a namespace. They work as kubectl's do.

use std::path::PathBuf;

use anyhow::Context;
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::core::NamespaceResourceScope;
use kube::{Api, Client, Config, Resource};

use crate::{k8s, parse};

#[derive(clap::Args)]
#[command(next_help_heading = "Cluster options")]
pub struct KubeFlags {
    /// Path to the kubeconfig file [default: $KUBECONFIG, or ~/.kube/config]
    #[arg(long, global = true, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The kubeconfig context to use [default: the current context]
    #[arg(long, global = true, value_name = "NAME")]
    context: Option<String>,
    /// The namespace of the DaemonSets and pods [default: the context's namespace]
    #[arg(short, long, global = true, value_name = "NAME", value_parser = parse_object_name)]
    namespace: Option<String>,
    /// Look for DaemonSets and pods in all namespaces
    #[arg(short = 'A', long, global = true)]
    all_namespaces: bool,
}

/// Trims `text`, and checks that it can be the name of a Kubernetes object. The error states the rule.
pub fn parse_object_name(text: &str) -> Result<String, &'static str> {
    let name = text.trim();
    if parse::is_object_name(name) {
        Ok(name.to_owned())
    } else {
        Err("a name may contain only lower-case letters, digits, '-' and '.'")
    }
}

impl KubeFlags {
    /// The namespace that `-n` names, for a command that reads no kubeconfig.
    pub fn namespace(&self) -> Option<&str> {
        self.namespace.as_deref().filter(|_| !self.all_namespaces)
    }

    /// Builds a client for the chosen cluster. It makes no request yet.
    pub async fn connect(&self) -> anyhow::Result<Scope> {
        let config = self.load_config().await?;
        let namespace = if self.all_namespaces {
            None
        } else {
            Some(self.namespace.as_ref().unwrap_or(&config.default_namespace).clone())
        };
        Ok(Scope { client: k8s::client(config)?, namespace })
    }

    async fn load_config(&self) -> anyhow::Result<Config> {
        const UNUSABLE: &str = "cannot use the kubeconfig";

        let has_variable = std::env::var_os("KUBECONFIG").is_some_and(|paths| !paths.is_empty());
        let kubeconfig = match &self.kubeconfig {
            Some(path) => Kubeconfig::read_from(path),
            // `Config::infer` would answer a wrong kubeconfig by using the cluster that this pod happens to run in.
            None if has_variable || self.context.is_some() => Kubeconfig::read(),
            None => return Config::infer().await.context("found no cluster; set KUBECONFIG or pass --kubeconfig"),
        };

        let options = KubeConfigOptions { context: self.context.clone(), ..Default::default() };
        Config::from_custom_kubeconfig(kubeconfig.context(UNUSABLE)?, &options).await.context(UNUSABLE)
    }
}

/// The cluster and the namespace that a command works in.
#[derive(Clone)]
pub struct Scope {
    pub client: Client,
    /// `None` means all namespaces.
    pub namespace: Option<String>,
}

impl Scope {
    /// The API for the objects of kind `K` in this scope.
    pub fn api<K: Resource<DynamicType = (), Scope = NamespaceResourceScope>>(&self) -> Api<K> {
        k8s::scoped_api(&self.client, self.namespace.as_deref())
    }

    /// The scope as a phrase for messages, such as "in namespace shop".
    pub fn describe(&self) -> String {
        match &self.namespace {
            Some(namespace) => format!("in namespace {namespace}"),
            None => "in any namespace".to_owned(),
        }
    }
}
