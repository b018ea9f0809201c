//! The ConfigMaps, Secret and Leases that Holdfast keeps in its own namespace.

use jiff::SignedDuration;
use k8s_openapi::api::core::v1::Secret;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::task::JoinSet;

use super::api_server::ApiServer;
use super::fixtures::{Fixtures, assert_keeps, embedded_json, items, string};
use crate::admin::install::{self, Choices};
use crate::control_plane::node::kubelet_port;
use crate::control_plane::nodeport::{self, Assignment, ReleasedPorts, ServiceKey};
use crate::control_plane::upgrade::rollout_state::StoredRolloutState;
use crate::k8s::{ResourceVersion, Uid, replicas};
use crate::net::Address;
use crate::pki::authority::Authority;
use crate::pki::{self, secret};
use crate::{keys, parse};

/// The objects that `holdfast install`, with no flags, applies to a cluster with these settings.
async fn render(fixtures: &Fixtures, settings: &str) -> Vec<Value> {
    let stored = fixtures.json(&format!("cluster/configmaps/{settings}.json"));
    let client = ApiServer::with_objects([stored.clone()]).client();

    let yaml = install::preview(Some(&client), &Choices::default()).await.unwrap();
    let objects: Vec<Value> = serde_saphyr::from_multiple(&yaml).unwrap();

    assert_keeps(settings, &stored["data"], &find(&objects, "ConfigMap", "holdfast-settings").unwrap()["data"]);
    objects
}

fn find<'a>(objects: &'a [Value], kind: &str, name: &str) -> Option<&'a Value> {
    objects.iter().find(|object| object["kind"] == kind && object["metadata"]["name"] == name)
}

fn pod_spec<'a>(objects: &'a [Value], kind: &str, name: &str) -> &'a Value {
    &find(objects, kind, name).unwrap()["spec"]["template"]["spec"]
}

/// Asserts that `rendered` has the image, and every variable with a literal value, of the pod that ef885dd started.
fn assert_same_container(fixtures: &Fixtures, component: &str, rendered: &Value) {
    let pod = fixtures.json(&format!("cluster/pods/{component}.json"));
    let (recorded, rendered) = (&pod["spec"]["containers"][0], &rendered["containers"][0]);

    assert_eq!(rendered["image"], recorded["image"]);
    for variable in items(&recorded["env"]).iter().filter(|variable| variable.get("value").is_some()) {
        assert!(items(&rendered["env"]).contains(variable), "the {component} lacks {variable}");
    }
}

pub async fn settings_still_render_the_same_installation(fixtures: &Fixtures) {
    let installed = render(fixtures, "settings-installed").await;
    let server = pod_spec(&installed, "Deployment", "holdfast-server");
    assert_same_container(fixtures, "server", server);
    assert_same_container(fixtures, "agent", pod_spec(&installed, "DaemonSet", "holdfast-agent"));

    let recorded_server = fixtures.json("cluster/pods/server.json");
    assert_keeps("server-nodes", &recorded_server["spec"]["affinity"], &server["affinity"]);

    let webhooks = &find(&installed, "MutatingWebhookConfiguration", "holdfast").unwrap()["webhooks"];
    let sees_node_status = |webhook: &Value| items(&webhook["rules"][0]["resources"]).contains(&json!("nodes/status"));
    assert!(items(webhooks).iter().any(sees_node_status), "port-record is ignored");

    let converted = render(fixtures, "settings-converted").await;
    let selector = &pod_spec(&converted, "Deployment", "holdfast-server")["nodeSelector"];
    assert_eq!(selector["node-restriction.kubernetes.io/holdfast-cloud"], "true", "pinned is ignored");

    let external = render(fixtures, "settings-external").await;
    assert_eq!(find(&external, "Deployment", "holdfast-server"), None, "external is ignored");
}

pub async fn connection_settings_are_read(fixtures: &Fixtures) {
    let connection = fixtures.json("cluster/configmaps/connection.json");
    assert_eq!(connection["metadata"]["namespace"], keys::NAMESPACE);
    assert_eq!(connection["metadata"]["name"], keys::object::CONNECTION);

    let bundle = string(&connection["data"][keys::entry::CA]);
    assert_eq!(pki::certificates(bundle).unwrap().len(), 2);

    let settings = fixtures.json("cluster/configmaps/settings-external.json");
    for config_map in [connection, settings] {
        let addresses = string(&config_map["data"][keys::entry::TUNNEL_ADDRESS]);
        assert_eq!(Address::join(&Address::list(addresses).unwrap()), addresses);
    }
}

pub async fn rollout_state_keeps_every_field(fixtures: &Fixtures) {
    for path in fixtures.list("cluster/configmaps/rollouts") {
        let config_map = fixtures.json(&path);
        let daemon_set = Uid::from(string(&config_map["metadata"]["labels"]["holdfast.dev/ledger"]));
        let client = ApiServer::with_objects([config_map.clone()]).client();

        let stored = StoredRolloutState::read(&client, &daemon_set).await.unwrap();
        assert_keeps(&path, &embedded_json(&config_map["data"]["ledger.json"]), &stored.state);
        assert_eq!(StoredRolloutState::list_daemon_sets(&client).await.unwrap(), [daemon_set]);
    }
}

/// Removes the NodePorts from a Service's spec, and returns them.
fn take_node_ports(spec: &mut Value) -> Vec<Assignment> {
    let take = |object: &mut Value, field: &str| serde_json::from_value(object.as_object_mut()?.remove(field)?).ok();

    let mut taken = Vec::new();
    for (index, port) in spec["ports"].as_array_mut().unwrap().iter_mut().enumerate() {
        taken.push(Assignment::Port { index, node_port: take(port, "nodePort").unwrap() });
    }
    taken.extend(take(spec, "healthCheckNodePort").map(|node_port| Assignment::HealthCheck { node_port }));
    taken
}

pub async fn released_node_ports_are_given_back_and_stored_alike(fixtures: &Fixtures) {
    let config_map = fixtures.json("cluster/configmaps/node-ports.json");
    let mut tasks = JoinSet::new();
    let mut never_expiring =
        |server: &ApiServer| ReleasedPorts::start(&mut tasks, &server.client(), SignedDuration::MAX).unwrap();

    for name in ["web", "front"] {
        let service = fixtures.json(&format!("cluster/services/{name}.json"));
        let service_key = ServiceKey::new("default", name);

        // The Service has been deleted, and is being created again with no NodePorts.
        let mut spec = service["spec"].clone();
        let node_ports = take_node_ports(&mut spec);
        let spec = nodeport::Spec::deserialize(spec).unwrap();
        let server = ApiServer::with_objects([config_map.clone()]);
        let restorable = never_expiring(&server).restorable(&service_key, None, &spec).await.unwrap();
        assert_eq!(restorable.free.len(), node_ports.len(), "{name}");
        assert!(node_ports.iter().all(|port| restorable.free.contains(port)), "{name} got {:?}", restorable.free);

        // The Service is about to be deleted.
        let mut before_the_release = config_map.clone();
        before_the_release["data"] = json!({});
        let server = ApiServer::with_objects([before_the_release, service]);
        never_expiring(&server).record(&service_key, ResourceVersion::UNKNOWN).await.unwrap();
        let key = format!("default.{name}");
        let written = embedded_json(&server.last_write()["data"][&key]);
        let mut recorded = embedded_json(&config_map["data"][&key]);
        recorded["at"] = string(&written["at"]).into();
        assert_keeps(&key, &recorded, &written);
    }

    let opted_out = fixtures.json("cluster/services/opted-out.json");
    let keeps_node_ports = string(&opted_out["metadata"]["annotations"][keys::service::KEEP_NODE_PORTS]);
    assert_eq!(parse::parse_boolean(keeps_node_ports), Some(false));
}

pub async fn replica_leases_and_tunnel_ports_are_read(fixtures: &Fixtures) {
    let leases = ["replica-1", "replica-2"].map(|name| fixtures.json(&format!("cluster/leases/{name}.json")));
    let tunnel_ports = fixtures.json("cluster/configmaps/tunnel-ports.json");
    let server = ApiServer::with_objects(leases.iter().chain([&tunnel_ports]).cloned());

    let addresses = replicas::list(&server.client()).await.unwrap();
    for lease in &leases {
        let address = addresses[string(&lease["spec"]["holderIdentity"])];
        assert_eq!(lease["metadata"]["annotations"]["holdfast.dev/address"], address.to_string());
    }

    // One replica gives up its port, and the other's must stay.
    let mut expected = tunnel_ports["data"].as_object().unwrap().clone();
    let leaving = expected.remove(&keys::TUNNEL_PORTS.start().to_string()).unwrap();
    kubelet_port::release(&server.client(), string(&leaving)).await;
    assert_eq!(server.last_write()["data"], json!(expected));
}

/// Under another name, an old and a new process could each hold the lock.
pub async fn lock_leases_keep_their_names(fixtures: &Fixtures) {
    assert_eq!(fixtures.json("cluster/leases/leader.json")["metadata"]["name"], keys::object::LEADER_LEASE);
    assert_eq!(fixtures.json("cluster/leases/convert.json")["metadata"]["name"], keys::object::CONVERT_LEASE);
}

pub async fn stored_ca_is_loaded_and_can_sign_its_successor(fixtures: &Fixtures) {
    for path in fixtures.list("cluster/secrets") {
        let recorded: Secret = fixtures.parse(&path);
        assert_eq!(recorded.metadata.name.as_deref(), Some(keys::object::CA_SECRET));

        let authority = secret::parse_secret(&recorded).unwrap();
        let renewal = authority.renew_at().unwrap();
        let successor = Authority::new(Some(&authority), SignedDuration::from_hours(24), renewal).unwrap();
        assert!(
            successor.cross_signed.ends_with(&authority.cross_signed),
            "{path}: cross-signed certificates are lost"
        );

        let stored = secret::to_secret(authority, recorded.metadata);
        assert_keeps(&path, &json!(recorded.data), &stored.data);
    }
}
