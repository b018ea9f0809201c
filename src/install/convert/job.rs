//! Runs `holdfast node-servant` on one node, as a Job.

use std::time::Duration;

use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::{DeleteParams, ListParams, PostParams};
use kube::{Api, Client, ResourceExt};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use crate::cluster::{NodeFacts, PodFacts, describe, gone_is_fine};
use crate::keys::{self, NAMESPACE, label, object};
use crate::servant::{CacheSetup, HOST_ROOT, Mode};

const COMPONENT: &str = "node-servant";
pub const POLL: Duration = Duration::from_millis(400);
/// A node whose kubelet is being restarted may look offline for a while.
const CACHE_OFFLINE_PATIENCE: Duration = Duration::from_secs(180);

pub enum Errand<'a> {
    Prepare(Mode),
    CleanUp,
    InstallCache(&'a CacheSetup),
    RemoveCache(&'a CacheSetup),
}

pub enum Setback {
    /// A later run may well succeed with nothing changed.
    Later(String),
    Failed(String),
}

impl From<kube::Error> for Setback {
    fn from(error: kube::Error) -> Self {
        Self::Failed(describe(error))
    }
}

pub struct Servant<'a> {
    pub client: &'a Client,
    pub image: String,
    pub timeout: Duration,
}

impl Servant<'_> {
    pub async fn run(&self, node: &str, errand: Errand<'_>) -> Result<(), Setback> {
        let agents = Api::<DaemonSet>::namespaced(self.client.clone(), NAMESPACE).get_opt(object::AGENT).await?;
        let manifest = serde_json::from_value(self.manifest(node, &errand, &json!(agents)["spec"]["template"]["spec"]));
        let jobs = Api::<Job>::namespaced(self.client.clone(), NAMESPACE);
        let job = jobs.create(&PostParams::default(), &manifest.map_err(kube::Error::SerdeError)?).await?.name_any();
        let restarts_kubelet = matches!(errand, Errand::InstallCache(_) | Errand::RemoveCache(_));
        let outcome =
            self.follow(node, &job, if restarts_kubelet { CACHE_OFFLINE_PATIENCE } else { Duration::ZERO }).await;
        gone_is_fine(jobs.delete(&job, &DeleteParams::background()).await)?;
        delete_pods(self.client, &format!("job-name={job}")).await?;
        outcome
    }

    async fn follow(&self, node: &str, job: &str, offline_patience: Duration) -> Result<(), Setback> {
        let (started, selector) = (Instant::now(), ListParams::default().labels(&format!("job-name={job}")));
        let (mut online, mut has_been_seen) = (started, false);
        loop {
            sleep(POLL).await;
            let pod = Api::<Pod>::namespaced(self.client.clone(), NAMESPACE).list(&selector).await?.items.pop();
            let state = json!(pod).pointer("/status/containerStatuses/0/state").cloned().unwrap_or_default();
            let stall = pod.as_ref().and_then(PodFacts::stall_of);
            match (state["terminated"]["exitCode"].as_i64(), state["terminated"]["message"].as_str(), stall) {
                (Some(0), ..) => return Ok(()),
                (Some(_), Some(message), _) => {
                    return Err(Setback::Failed(message.trim().trim_start_matches("error: ").into()));
                }
                (Some(code), None, _) => return Err(Setback::Failed(format!("its Job ended with code {code}"))),
                (None, _, Some(stall)) => return Err(Setback::Failed(stall)),
                _ if has_been_seen && pod.is_none() => return Err(Setback::Later("its Job's pod was deleted".into())),
                _ => has_been_seen = pod.is_some(),
            }
            if NodeFacts::from(Api::<Node>::all(self.client.clone()).get(node).await?).ready {
                online = Instant::now();
            } else if online.elapsed() > offline_patience {
                return Err(Setback::Later("it is offline".into()));
            }
            if started.elapsed() > self.timeout {
                let cause =
                    if has_been_seen { "did not finish" } else { "got no pod; see the Events in holdfast-system" };
                return Err(Setback::Later(format!("within {:?}, its Job {cause}", self.timeout)));
            }
        }
    }

    /// `agent` is the agents' pod spec, if there is one yet: the servant checks with their settings.
    fn manifest(&self, node: &str, errand: &Errand, agent: &Value) -> Value {
        let host =
            |path: &str, at: &str| (json!({"hostPath": {"path": path, "type": "DirectoryOrCreate"}}), at.to_owned());
        let state = host(keys::STATE_DIR, keys::STATE_DIR);
        let connection = (json!({"configMap": {"name": object::CONNECTION}}), "/etc/holdfast/connection".into());
        let prepare = |mode: &str| {
            vec!["prepare".into(), format!("--working-mode={mode}"), format!("--not-before={}", jiff::Timestamp::now())]
        };
        let cache = |verb: &str, setup| {
            vec![verb.into(), format!("--setup={}", json!(setup)), format!("--guard-image={}", self.image)]
        };
        let (arguments, volumes): (Vec<String>, _) = match errand {
            Errand::Prepare(Mode::Cloud) => (prepare("cloud"), vec![]),
            Errand::Prepare(Mode::Edge) => (prepare("edge"), vec![state, connection]),
            Errand::CleanUp => (vec!["clean-up".into()], vec![state]),
            Errand::InstallCache(setup) => (cache("install-cache", setup), vec![host("/", HOST_ROOT)]),
            Errand::RemoveCache(setup) => (cache("remove-cache", setup), vec![host("/", HOST_ROOT)]),
        };
        let (mut mounts, mut named) = (Vec::new(), Vec::new());
        for (index, (mut volume, path)) in volumes.into_iter().enumerate() {
            volume["name"] = format!("volume-{index}").into();
            mounts.push(json!({"name": volume["name"], "mountPath": path}));
            named.push(volume);
        }
        let may_chroot = mounts.iter().any(|mount| mount["mountPath"] == HOST_ROOT).then_some(["SYS_CHROOT"]);
        let labels = label::of(COMPONENT);
        let node_ip = json!([{"name": "NODE_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.hostIP"}}}]);
        let container = json!({
            "name": "servant",
            "image": self.image,
            "imagePullPolicy": "IfNotPresent",
            "args": ([vec!["node-servant".into()], arguments].concat()),
            "env": agent["containers"][0].get("env").unwrap_or(&node_ip),
            "envFrom": agent["containers"][0]["envFrom"],
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "volumeMounts": mounts,
            "securityContext": {"runAsUser": 0, "readOnlyRootFilesystem": true, "capabilities": {"drop": ["ALL"], "add": may_chroot}},
        });
        let pod = json!({
            "nodeName": node,
            "restartPolicy": "Never",
            "hostNetwork": true,
            "dnsPolicy": "Default",
            "automountServiceAccountToken": false,
            "imagePullSecrets": agent["imagePullSecrets"],
            "priorityClassName": "system-node-critical",
            "tolerations": [{"operator": "Exists"}],
            "containers": [container],
            "volumes": named,
        });
        json!({
            "metadata": {"generateName": format!("node-servant-{}-", format!("{node:.30}").replace('.', "-")), "labels": labels},
            "spec": {
                "backoffLimit": 0,
                // These two tidy up after a run that was killed and never repeated.
                "activeDeadlineSeconds": self.timeout.as_secs() + 60,
                "ttlSecondsAfterFinished": 3600,
                "template": {"metadata": {"labels": labels}, "spec": pod},
            },
        })
    }
}

/// With no grace, since an offline node would never confirm.
async fn delete_pods(client: &Client, selector: &str) -> kube::Result<()> {
    let pods = Api::<Pod>::namespaced(client.clone(), NAMESPACE);
    for pod in pods.list_metadata(&ListParams::default().labels(selector)).await? {
        gone_is_fine(pods.delete(&pod.name_any(), &DeleteParams::default().grace_period(0)).await)?;
    }
    Ok(())
}

/// Jobs of runs that were interrupted, or of one that is under way.
pub async fn count_leftovers(client: &Client) -> kube::Result<usize> {
    Ok(Api::<Job>::namespaced(client.clone(), NAMESPACE)
        .list_metadata(&ListParams::default().labels(&label::selecting(COMPONENT)))
        .await?
        .items
        .len())
}

pub async fn delete_leftovers(client: &Client) -> kube::Result<()> {
    let jobs = Api::<Job>::namespaced(client.clone(), NAMESPACE);
    jobs.delete_collection(&DeleteParams::background(), &ListParams::default().labels(&label::selecting(COMPONENT)))
        .await?;
    delete_pods(client, &label::selecting(COMPONENT)).await
}
