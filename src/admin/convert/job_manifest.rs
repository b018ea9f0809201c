//! Builds the manifest of a [`NodeJob`]. It makes no API calls.
//!
//! Each kind of Job mounts only what it needs. Only the Jobs that change the kubelet or install the command get the host's
//! root directory.
//!
//! A proxy URL with a password is never copied into a Job. The Job reads it from a Secret.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{EnvVar, PodSpec};
use serde_json::{Value, json};

use super::node_job::NodeJob;
use crate::edge::node_setup::{CacheSetup, HOST_ROOT, WorkingMode};
use crate::keys::{self, label, object};
use crate::parse::split_credentials;

/// The value of the component label on the Jobs and their pods.
pub const COMPONENT: &str = "node-servant";

/// How long a Job may outlive the command's own timeout. With [`FINISHED_JOB_TTL`], this lets Kubernetes clean up
/// after a run that was killed and never repeated.
const DEADLINE_MARGIN: Duration = Duration::from_secs(60);
const FINISHED_JOB_TTL: Duration = Duration::from_secs(3600);

/// The Secret with the values of [`Manifest::secret_data`].
pub const PROXY_SECRET: &str = "holdfast-node-setup";

pub struct Manifest {
    pub job: Value,
    /// The environment variables that the Job expects in [`PROXY_SECRET`].
    pub secret_data: BTreeMap<String, String>,
}

struct Volume {
    source: Value,
    mount_path: &'static str,
}

/// `agent_pod` is the pod template of the agents, if they are installed. The Job copies its environment, pull
/// secrets and capabilities, so that it checks the node with the settings that the agent will have.
pub fn build(
    node: &str,
    job: NodeJob,
    image: &str,
    pull_secret: Option<&str>,
    timeout: Duration,
    agent_pod: Option<&PodSpec>,
) -> Manifest {
    let mut volumes = Vec::new();
    let mut mounts = Vec::new();
    for (index, Volume { mut source, mount_path }) in volumes_for(job).into_iter().enumerate() {
        let name = format!("volume-{index}");
        mounts.push(json!({"name": name, "mountPath": mount_path}));
        source["name"] = name.into();
        volumes.push(source);
    }

    let agent = agent_pod.and_then(|pod| pod.containers.first());
    let mut secret_data = BTreeMap::new();
    let env = match agent.and_then(|agent| agent.env.as_ref()) {
        Some(env) => env.iter().filter_map(|variable| copy_variable(variable, job, &mut secret_data)).collect(),
        None => json!([{"name": "NODE_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.hostIP"}}}]),
    };
    let added_capabilities = match job {
        NodeJob::Prepare(WorkingMode::Edge) => json!(agent)["securityContext"]["capabilities"]["add"].take(),
        _ => json!(job.changes_the_host().then_some(["SYS_CHROOT"])),
    };

    let agent_secrets = agent_pod.iter().flat_map(|pod| pod.image_pull_secrets.iter().flatten());
    let pull_secrets: BTreeSet<_> = agent_secrets.map(|secret| secret.name.as_str()).chain(pull_secret).collect();
    let pull_secrets: Vec<_> = pull_secrets.into_iter().map(|name| json!({"name": name})).collect();

    let container = json!({
        "name": "servant",
        "image": image,
        "imagePullPolicy": "IfNotPresent",
        "args": arguments_for(job, image),
        "env": env,
        "envFrom": agent.and_then(|agent| agent.env_from.as_ref()),
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": mounts,
        "securityContext": {
            "runAsUser": 0,
            "readOnlyRootFilesystem": true,
            "capabilities": {"drop": ["ALL"], "add": added_capabilities},
        },
    });

    let pod = json!({
        "nodeName": node,
        "restartPolicy": "Never",
        "hostNetwork": true,
        "dnsPolicy": "Default",
        "automountServiceAccountToken": false,
        "imagePullSecrets": pull_secrets,
        "securityContext": {"seLinuxOptions": {"type": keys::SELINUX_HOST_ACCESS}},
        "priorityClassName": "system-node-critical",
        "tolerations": [{"operator": "Exists"}],
        "containers": [container],
        "volumes": volumes,
    });

    // The Job's name becomes a label value, which is limited to 63 characters.
    let short_node_name = format!("{node:.30}").replace('.', "-");
    let labels = label::for_component(COMPONENT);
    let job = json!({
        "metadata": {"generateName": format!("node-servant-{short_node_name}-"), "labels": labels},
        "spec": {
            "backoffLimit": 0,
            "activeDeadlineSeconds": (timeout + DEADLINE_MARGIN).as_secs(),
            "ttlSecondsAfterFinished": FINISHED_JOB_TTL.as_secs(),
            "template": {"metadata": {"labels": labels}, "spec": pod},
        },
    });
    Manifest { job, secret_data }
}

/// Copies one of the agent's variables. A proxy URL with a password goes to `secret_data`, or is left out if this Job
/// does not need it.
fn copy_variable(variable: &EnvVar, job: NodeJob, secret_data: &mut BTreeMap<String, String>) -> Option<Value> {
    let name = &variable.name;
    let value = variable.value.as_deref().unwrap_or_default();

    // A password that is written as `$(NAME)` comes from another variable, and would not be expanded in a Secret.
    let is_literal = |credentials: &str| !credentials.replace("$$", "").contains("$(");
    let has_password = name.to_lowercase().ends_with("_proxy") && split_credentials(value).1.is_some_and(is_literal);
    if !has_password {
        return Some(json!(variable));
    }
    if !job.needs_http_proxy() {
        return None;
    }

    // In a pod's `value`, Kubernetes reads `$$` as `$`.
    secret_data.insert(name.clone(), value.replace("$$", "$"));
    Some(json!({"name": name, "valueFrom": {"secretKeyRef": {"name": PROXY_SECRET, "key": name}}}))
}

fn arguments_for(job: NodeJob, image: &str) -> Vec<String> {
    let prepare_flags =
        |mode: &str| vec![format!("--working-mode={mode}"), format!("--not-before={}", Timestamp::now())];
    // Kubernetes would replace `$(NAME)` in an argument, and reads `$$` as `$`.
    let directory_flag = |directory: &str| vec![format!("--directory={}", directory.replace('$', "$$"))];
    let cache_flags = |setup: &CacheSetup| vec![format!("--setup={}", json!(setup)), format!("--guard-image={image}")];

    let (subcommand, flags) = match job {
        NodeJob::Prepare(WorkingMode::Cloud) => ("prepare", prepare_flags("cloud")),
        NodeJob::Prepare(WorkingMode::Edge) => ("prepare", prepare_flags("edge")),
        NodeJob::CleanUp => ("clean-up", Vec::new()),
        NodeJob::InstallCommand(directory) => ("install-cli", directory_flag(directory)),
        NodeJob::RemoveCommand(directory) => ("remove-cli", directory_flag(directory)),
        NodeJob::InstallCache(setup) => ("install-cache", cache_flags(setup)),
        NodeJob::RemoveCache(setup) => ("remove-cache", cache_flags(setup)),
    };

    let mut arguments = vec!["node-servant".to_owned(), subcommand.to_owned()];
    arguments.extend(flags);
    arguments
}

fn volumes_for(job: NodeJob) -> Vec<Volume> {
    let host_path = |path: &str| json!({"hostPath": {"path": path, "type": "DirectoryOrCreate"}});

    let state_directory = Volume { source: host_path(keys::STATE_DIR), mount_path: keys::STATE_DIR };
    let host_root = Volume { source: host_path("/"), mount_path: HOST_ROOT };
    let connection =
        Volume { source: json!({"configMap": {"name": object::CONNECTION}}), mount_path: "/etc/holdfast/connection" };

    match job {
        NodeJob::Prepare(WorkingMode::Cloud) => Vec::new(),
        NodeJob::Prepare(WorkingMode::Edge) => vec![state_directory, connection],
        NodeJob::CleanUp => vec![state_directory],
        NodeJob::InstallCommand(_) | NodeJob::RemoveCommand(_) | NodeJob::InstallCache(_) | NodeJob::RemoveCache(_) => {
            vec![host_root]
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn job_may_use_its_host_paths_and_has_the_pull_secret_before_there_are_agents() {
        let job = build("shop-17", NodeJob::CleanUp, "holdfast", Some("registry"), Duration::ZERO, None).job;

        let pod = &job["spec"]["template"]["spec"];
        assert_eq!(pod["imagePullSecrets"], json!([{"name": "registry"}]));
        assert_eq!(pod["securityContext"]["seLinuxOptions"]["type"], "spc_t");
    }

    #[test]
    fn proxy_password_is_in_no_job() {
        let env = json!([
            {"name": "HTTPS_PROXY", "value": "http://ann:hunter$$2@proxy:3128"},
            {"name": "http_proxy", "value": "http://ann:$(PASSWORD)@proxy:3128"},
        ]);
        let agent: PodSpec = serde_json::from_value(json!({"containers": [{"name": "agent", "env": env}]})).unwrap();

        for (job, in_secret) in [
            (NodeJob::Prepare(WorkingMode::Edge), Some("http://ann:hunter$2@proxy:3128")),
            (NodeJob::Prepare(WorkingMode::Cloud), None),
            (NodeJob::CleanUp, None),
        ] {
            let Manifest { job, secret_data } = build("shop-17", job, "holdfast", None, Duration::ZERO, Some(&agent));
            let job = job.to_string();

            assert!(!job.contains("hunter") && job.contains("$(PASSWORD)"), "{job}");
            assert_eq!(secret_data.get("HTTPS_PROXY").map(String::as_str), in_secret);
            assert_eq!(job.contains(PROXY_SECRET), in_secret.is_some(), "{job}");
        }
    }
}
