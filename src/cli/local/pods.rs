//! `holdfast local pods` lists the pods that the agent knows, with the state that the kubelet proxy has seen.
//!
//! The agent's list is the cluster's, so offline it has neither a pod's new address nor its readiness.

use serde_json::{Value, json};

use super::{Agent, PodName, logs};
use crate::cli::output::{self, Format, note, print_as, say};
use crate::edge::pod_state::{PodState, PodStates};
use crate::edge::proxy_status::ProxyStatus;
use crate::k8s::Uid;
use crate::keys::pod::NEED_UPGRADE;

pub async fn run(agent: &Agent, namespace: Option<&str>, format: Option<Format>) -> anyhow::Result<()> {
    let list = agent.pod_list().await?;
    let states = ProxyStatus::fetch().await.ok().and_then(|status| status.pods);
    if states.is_none() && agent.status().await.is_ok_and(|status| status.disconnected_since.is_some()) {
        note("The node is offline. This is the state that its pods had when it was last connected.");
    }

    let (mut items, mut rows) =
        (Vec::new(), vec![["NAMESPACE", "NAME", "READY", "IP", "UPGRADE"].map(String::from).into()]);
    let mut pods = list["items"].as_array().cloned().unwrap_or_default();
    if let Some(states) = &states {
        pods.extend(unlisted_pods(&pods, states));
    }

    for pod in &pods {
        let name = PodName::of(pod);
        if namespace.is_some_and(|wanted| wanted != name.namespace) {
            continue;
        }

        let uid = Uid::from(pod["metadata"]["uid"].as_str().unwrap_or_default());
        let state = match &states {
            Some(states) => states.get(&uid).cloned().unwrap_or_default(),
            None => PodState::of(&pod["status"]),
        };
        let phase = upgrade_phase(pod);
        items.push(json!({
            "namespace": name.namespace, "name": name.name, "ready": state.ready, "addresses": state.addresses, "upgrade": phase,
        }));

        let ready = if state.ready { "yes" } else { "no" };
        let address = state.addresses.first().map_or("-".into(), ToString::to_string);
        rows.push(vec![name.namespace, name.name, ready.into(), address, phase.unwrap_or("-").into()]);
    }

    if let Some(format) = format {
        return print_as(format, &json!({"items": items}));
    }
    output::table(&rows)?.iter().for_each(|line| say(line));
    Ok(())
}

/// The agent misses a pod that was created just before the link failed. The kubelet's log directory still names it.
fn unlisted_pods(listed: &[Value], states: &PodStates) -> Vec<Value> {
    let to_pod = |directory: String| {
        let [namespace, name, uid] = directory.split('_').collect::<Vec<_>>()[..] else { return None };
        let is_unlisted =
            states.contains_key(&Uid::from(uid)) && !listed.iter().any(|pod| pod["metadata"]["uid"] == uid);
        is_unlisted.then(|| json!({"metadata": {"namespace": namespace, "name": name, "uid": uid}}))
    };
    let entries = std::fs::read_dir(logs::DEFAULT_DIRECTORY).into_iter().flatten().flatten();
    entries.filter_map(|entry| to_pod(entry.file_name().into_string().ok()?)).collect()
}

/// `None` for a pod that Holdfast does not manage.
fn upgrade_phase(pod: &Value) -> Option<&str> {
    let conditions = pod["status"]["conditions"].as_array()?;
    conditions.iter().find(|condition| condition["type"] == NEED_UPGRADE)?["reason"].as_str()
}
