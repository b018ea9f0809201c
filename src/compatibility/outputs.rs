//! The JSON that users' scripts read: each `-o json` output, and the answers of the two APIs.

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, TcpListener};
use std::path::Path;
use std::time::Duration;

use clap::{Args, Command, FromArgMatches};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_util::sync::CancellationToken;

use super::api_server::ApiServer;
use super::fixtures::{Fixtures, assert_keeps, assert_round_trip, items, string};
use super::sources;
use crate::admin::doctor::{self, Status};
use crate::edge::agent;
use crate::k8s::StatusError;
use crate::keys;
use crate::tunnel::registry::Session;
use crate::upgrade_api::PodUpgrade;

const AGENT_TIMEOUT: Duration = Duration::from_secs(60);

pub async fn status_output_keeps_its_keys(fixtures: &Fixtures) {
    for path in ["output/status.json", "output/status-till.json"] {
        let recorded = fixtures.json(path);
        assert_eq!(recorded["apiVersion"], keys::GROUP_VERSION);
        sources::assert_literal_below("cli", string(&recorded["kind"]));

        for pod_upgrade in items(&recorded["items"]) {
            assert_round_trip::<PodUpgrade>(path, pod_upgrade);
        }
    }
}

pub async fn nodes_output_keeps_its_keys(fixtures: &Fixtures) {
    for path in ["output/nodes.json", "output/nodes-inhibited.json"] {
        let recorded = fixtures.json(path);
        assert_eq!(recorded["apiVersion"], keys::GROUP_VERSION);

        for session in items(&recorded["items"]) {
            assert_round_trip::<Session>(path, session);
        }
    }
}

/// Findings are only ever written, so this compares the recorded ones with today's for a broken installation.
pub async fn doctor_output_keeps_its_keys_and_checks(fixtures: &Fixtures) {
    let client = ApiServer::with_objects([fixtures.json("cluster/configmaps/settings-installed.json")]).client();
    let findings = json!(doctor::examine(&client, None).await.unwrap());

    let keys_of = |finding: &Value| finding.as_object().unwrap().keys().cloned().collect::<BTreeSet<_>>();
    let checks: Vec<_> = items(&findings).iter().map(|finding| &finding["check"]).collect();
    let statuses = json!([Status::Ok, Status::Warning, Status::Unknown, Status::Failed]);

    for path in ["output/doctor.json", "output/doctor-healthy.json"] {
        for recorded in items(&fixtures.json(path)) {
            assert!(checks.contains(&&recorded["check"]), "{path}: the check {} is gone", recorded["check"]);
            assert!(items(&statuses).contains(&recorded["status"]), "{path}: {} is gone", recorded["status"]);

            let has_its_keys = |finding: &Value| keys_of(finding).is_superset(&keys_of(recorded));
            assert!(items(&findings).iter().any(has_its_keys), "{path}: no finding has the keys of {recorded}");
        }
    }
}

pub async fn api_errors_keep_their_form(fixtures: &Fixtures) {
    for path in fixtures.list("api/errors") {
        let recorded = fixtures.json(&path);
        let code = serde_json::from_value(recorded["code"].clone()).unwrap();

        assert_keeps(&path, &recorded, &StatusError::new(code, string(&recorded["message"])).to_status());
    }
}

/// Starts an agent from `state_dir`, with no server to dial, and returns its answer to `GET /pods`.
async fn pods_of_offline_agent(state_dir: &Path) -> Value {
    let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap().local_addr().unwrap().port();
    let no_connection = tempfile::tempdir().unwrap();
    let matches = agent::Options::augment_args(Command::new("agent")).get_matches_from([
        "agent".to_owned(),
        format!("--port={port}"),
        format!("--state-dir={}", state_dir.display()),
        format!("--connection-dir={}", no_connection.path().display()),
    ]);
    let options = agent::Options::from_arg_matches(&matches).unwrap();

    let stop = CancellationToken::new();
    let fetch = async {
        let _stop_agent = stop.clone().drop_guard();
        let mut socket = loop {
            match TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await {
                Ok(socket) => break socket,
                Err(_) => tokio::time::sleep(Duration::from_millis(10)).await,
            }
        };

        let mut response = String::new();
        socket.write_all(b"GET /pods HTTP/1.0\r\nHost: localhost\r\n\r\n").await?;
        socket.read_to_string(&mut response).await?;
        anyhow::Ok(response)
    };
    let exchange = async { tokio::try_join!(agent::run(options, stop.clone()), fetch) };
    let ((), response) = tokio::time::timeout(AGENT_TIMEOUT, exchange).await.unwrap().unwrap();

    let (_, body) = response.split_once("\r\n\r\n").unwrap();
    serde_json::from_str(body).unwrap()
}

/// The agent's `/pods` while offline is its stored list, with the stored requests applied to it.
pub async fn offline_pod_list_shows_the_same_phases(fixtures: &Fixtures) {
    crate::pki::tls::install_provider();
    let shown = pods_of_offline_agent(fixtures.copy("node/agent").path()).await;

    // A condition's message is for people, and may be reworded.
    let phase = |pod: &Value| {
        let conditions = items(&pod["status"]["conditions"]);
        let condition = conditions.iter().find(|condition| condition["type"] == "PodNeedUpgrade");
        json!([pod["metadata"]["name"], condition.map(|condition| [&condition["status"], &condition["reason"]])])
    };
    let phases = |list: &Value| items(&list["items"]).iter().map(phase).collect::<Vec<_>>();
    assert_eq!(phases(&shown), phases(&fixtures.json("api/agent-pods-offline.json")));
}
