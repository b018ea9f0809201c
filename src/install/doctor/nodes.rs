//! The nodes and their agents. An offline node is no fault, so only ready ones are judged.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::{Pod, PodSpec};

use super::{Facts, Problem, Problems, failed, some_of, warning};
use crate::cluster::{NodeFacts, PodFacts, refusal_code};
use crate::keys::{self, object::AGENT};

/// Of each kind, since what breaks the way to one kubelet breaks it to all.
const KUBELETS_TRIED: usize = 20;
const PATIENCE: Duration = Duration::from_secs(5);

fn agents(facts: &Facts) -> HashMap<&str, &Pod> {
    facts.pods_of("agent").filter_map(|pod| Some((pod.spec.as_ref()?.node_name.as_deref()?, pod))).collect()
}

fn connected(facts: &Facts) -> anyhow::Result<BTreeSet<&str>> {
    let sessions = facts.sessions()?.iter().filter(|session| session.status.connected);
    Ok(sessions.filter_map(|session| session.metadata.name.as_deref()).collect())
}

pub fn sessions(facts: &Facts) -> Problems {
    let (connected, agents) = (connected(facts)?, agents(facts));
    let ready = facts.nodes.iter().filter(|node| node.edge && node.ready).map(|node| node.name.as_str());
    let lacking: Vec<_> = ready.filter(|node| !connected.contains(node)).collect();
    let address = facts.connection.get(keys::entry::TUNNEL_ADDRESS).map_or("", String::as_str);
    let cure = match lacking.first().and_then(|node| agents.get(node)).map(|pod| PodFacts::stall_of(pod)) {
        Some(Some(stall)) => format!("get the agent running: {stall}"),
        Some(None) => format!("let the node reach {address}, or name another with holdfast install --tunnel-address"),
        None => format!("it has no agent's pod; see kubectl -n {} describe daemonset {AGENT}", keys::NAMESPACE),
    };
    let names = some_of(lacking.into_iter().map(Into::into));
    Ok(Vec::from_iter(names.map(|names| failed(format!("ready, but with no agent connected: {names}"), cure))))
}

pub fn addresses(nodes: &[NodeFacts]) -> Vec<Problem> {
    let mut holders = BTreeMap::<_, Vec<_>>::new();
    for node in nodes {
        node.internal_ips.iter().for_each(|ip| holders.entry(ip).or_default().push(node));
    }
    holders.retain(|_, nodes| nodes.len() > 1 && nodes.iter().any(|node| node.edge));
    let shared = holders
        .into_iter()
        .filter_map(|(ip, nodes)| Some(format!("{ip} ({})", some_of(nodes.iter().map(|node| node.name.to_string()))?)));
    let cure = "unless it is set already, give kube-apiserver --kubelet-preferred-address-types=Hostname";
    Vec::from_iter(some_of(shared).map(|shared| warning(format!("several nodes have {shared}"), cure)))
}

pub async fn kubelets(facts: &Facts) -> Problems {
    let on = |node: &NodeFacts| facts.pods.iter().map(PodFacts::from).find(|pod| pod.node == node.name && pod.ready);
    let unreached = async |node: &NodeFacts| {
        // A log where there is one, since kube-apiserver insists on DNS for a node's proxy.
        let path = on(node).map_or(format!("/api/v1/nodes/{}/proxy/healthz", node.name), |pod| {
            format!("/api/v1/namespaces/{}/pods/{}/log?limitBytes=1", pod.namespace, pod.name)
        });
        let call = facts.client.request_text(http::Request::get(path).body(Vec::new())?);
        match tokio::time::timeout(PATIENCE, call).await {
            Ok(Ok(_)) => anyhow::Ok(None),
            Ok(Err(error)) if refusal_code(&error) == Some(403) => Err(error.into()),
            _ => Ok(Some(node.name.to_string())),
        }
    };
    let tried = async |edge: bool| {
        let nodes = facts.nodes.iter().filter(|node| node.ready && node.edge == edge).take(KUBELETS_TRIED);
        let results: Vec<_> = stream::iter(nodes).map(&unreached).buffered(KUBELETS_TRIED).collect().await;
        let names = some_of(results.into_iter().collect::<anyhow::Result<Vec<_>>>()?.into_iter().flatten());
        anyhow::Ok(names.map(|names| format!("kubectl logs and exec do not reach {names}")))
    };
    let (edge, cloud) = tokio::try_join!(tried(true), tried(false))?;
    let edge =
        edge.map(|message| warning(message, "run holdfast gateway beside each kube-apiserver, as docs/tunnel.md says"));
    let cloud =
        cloud.map(|message| warning(message, format!("if it is behind NAT, label it {}=true", keys::node::EDGE)));
    Ok(edge.into_iter().chain(cloud).collect())
}

pub fn versions(facts: &Facts) -> Problems {
    let image = |spec: Option<&PodSpec>| spec?.containers.first()?.image.clone();
    let (connected, mut problems) = (connected(facts)?, Vec::new());
    if let Some(wanted) =
        facts.servers.as_ref().and_then(|servers| image(servers.spec.as_ref()?.template.spec.as_ref()))
    {
        let online = agents(facts).into_iter().filter(|(node, _)| connected.contains(node)).map(|(_, pod)| pod);
        let others =
            facts.pods_of("server").chain(online).filter(|pod| image(pod.spec.as_ref()).as_ref() != Some(&wanted));
        let cure = format!("run holdfast install, and then holdfast -n {} rollout status {AGENT}", keys::NAMESPACE);
        let names = some_of(others.filter_map(|pod| pod.metadata.name.clone()));
        problems.extend(names.map(|names| warning(format!("not on the servers' image {wanted}: {names}"), cure)));
    }
    let ours = env!("CARGO_PKG_VERSION");
    let theirs = facts.sessions()?.iter().map(|session| session.status.agent_version.clone());
    let others: BTreeSet<_> = theirs.filter(|version| !version.is_empty() && version != ours).collect();
    problems.extend(some_of(others).map(|versions| {
        warning(format!("this program is {ours}, and agents run {versions}"), "use one release for both")
    }));
    Ok(problems)
}
