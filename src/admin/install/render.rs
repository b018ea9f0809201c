//! Turns the settings into the objects to install. It makes no API calls.
//!
//! The settings map does most of the work. This module adds what the Helm chart does not support: older versions of
//! Kubernetes, and a server outside the cluster.

use serde_json::{Value, json};

use super::objects::Object;
use super::settings::Settings;
use super::settings_map::SettingsMap;
use super::{external, manifests};
use crate::keys::object;

/// The first minor version of Kubernetes in which a webhook's `matchConditions` are enabled by default.
const MATCH_CONDITIONS_SINCE: u32 = 28;
/// The first minor version of Kubernetes in which ValidatingAdmissionPolicy is enabled by default.
pub const ADMISSION_POLICIES_SINCE: u32 = 30;

/// Returns the objects in the order in which to apply them.
pub fn objects(settings: &Settings) -> anyhow::Result<Vec<Object>> {
    let mut objects = manifests::base_objects()?;
    objects.retain(|object| is_needed(object, settings));
    SettingsMap::load()?.apply(&settings.values, &mut objects)?;

    for object in &mut objects {
        if object.kind() == "ConfigMap" {
            object.0["data"] = json!(settings.stored);
        }
        if settings.minor_version < MATCH_CONDITIONS_SINCE {
            make_webhooks_fail_open(object);
        }
    }

    if let Some(address) = &settings.external {
        external::route_to(address, &mut objects);
    }
    Ok(objects)
}

fn is_needed(object: &Object, settings: &Settings) -> bool {
    let servers_run_in_cluster = settings.external.is_none();

    match object.kind() {
        // Only the policies limit what the pod webhook may do to a pod.
        _ if object.is_admission_policy() || object.name() == object::PIN_WEBHOOK => {
            settings.minor_version >= ADMISSION_POLICIES_SINCE
        }
        "Deployment" | "PodDisruptionBudget" => servers_run_in_cluster,
        "Service" if object.name() == object::TUNNEL_SERVICE => servers_run_in_cluster,
        "DaemonSet" => settings.image.is_some(),
        _ => true,
    }
}

/// Without `matchConditions`, a webhook receives every write to its resource, so an outage of the servers must not
/// block those writes. This keeps only the webhooks that fail open, and widens them to all namespaces.
fn make_webhooks_fail_open(object: &mut Object) {
    let Some(webhooks) = object.webhooks_mut() else { return };
    webhooks.retain(|webhook| webhook["failurePolicy"] == "Ignore");

    for webhook in webhooks.iter_mut().filter_map(Value::as_object_mut) {
        webhook.remove("matchConditions");
        webhook.remove("namespaceSelector");
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::admin::install::Choices;
    use crate::admin::install::settings::ClusterState;

    fn render_as_json(minor_version: u32, choices: &Choices) -> String {
        let settings = Settings::merge(ClusterState { minor_version, ..Default::default() }, choices).unwrap();
        let objects: Vec<_> = objects(&settings).unwrap().into_iter().map(|object| object.0).collect();
        json!(objects).to_string()
    }

    #[test]
    fn old_cluster_gets_nothing_that_could_block_writes() {
        let choices = Choices { image: Some("example/holdfast:1".into()), ..Default::default() };
        let old = render_as_json(21, &choices);
        let new = render_as_json(34, &choices);

        for risky in ["\"Fail\"", "matchConditions", "ValidatingAdmissionPolicy"] {
            assert!(new.contains(risky) && !old.contains(risky), "{risky}");
        }
        let image_count = old.matches("\"image\":\"example/holdfast:1\"").count();
        assert_eq!(image_count, 4, "the settings, the servers, the agents and the gateways");
    }

    #[test]
    fn external_server_needs_no_image_and_runs_no_pods() {
        let choices = Choices { external: Some("dev.example:9443".into()), ..Default::default() };
        let rendered = render_as_json(34, &choices);

        assert!(rendered.contains("\"externalName\":\"dev.example\""));
        assert!(!rendered.contains("containers\":["));
        assert!(!rendered.contains("8443"));
    }
}
