//! What would suffer from a `revert` or an `uninstall`.

use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::Node;
use kube::api::ListParams;
use kube::{Api, Client, ResourceExt};

use crate::cluster::NodeFacts;
use crate::keys;
use crate::node::autonomy;
use crate::upgrade::policy::Policy;

#[derive(Default)]
pub struct Harm {
    pub lines: Vec<String>,
    /// Some of it cannot be taken back.
    pub evicts: bool,
}

pub(super) async fn to_daemon_sets(client: &Client, consequence: &str) -> kube::Result<Harm> {
    let all = Api::<DaemonSet>::all(client.clone()).list(&ListParams::default()).await?;
    let managed =
        all.iter().filter(|set| Policy::of(set).manages() && set.namespace().as_deref() != Some(keys::NAMESPACE));
    let line = |set: &DaemonSet| {
        format!("DaemonSet {}/{} stays on OnDelete, {consequence}", set.namespace().unwrap_or_default(), set.name_any())
    };
    Ok(Harm { lines: managed.map(line).collect(), evicts: false })
}

impl Harm {
    pub async fn of_uninstall(client: &Client) -> kube::Result<Self> {
        let mut harm = to_daemon_sets(client, "so nothing will replace its pods").await?;
        let nodes = Api::<Node>::all(client.clone()).list(&ListParams::default()).await?;
        let converted = nodes.iter().filter(|node| node.annotations().contains_key(keys::node::CONVERTED)).count();
        harm.lines.extend((converted > 0).then(|| {
            format!("{converted} nodes stay converted, with any cache; holdfast revert undoes that, best before this")
        }));
        let offline = nodes.into_iter().map(NodeFacts::from).filter(|node| !node.ready);
        harm.add_evictions(client, offline.map(|node| node.name.to_string())).await?;
        Ok(harm)
    }

    /// For offline nodes that lose their autonomy.
    pub async fn add_evictions(
        &mut self,
        client: &Client,
        nodes: impl IntoIterator<Item = String>,
    ) -> kube::Result<()> {
        for node in nodes {
            for pod in autonomy::protected_pods(client, Some(&node)).await? {
                self.lines
                    .push(format!("pod {}/{} would be evicted: its node {node} is offline", pod.namespace, pod.name));
                self.evicts = true;
            }
        }
        Ok(())
    }
}
