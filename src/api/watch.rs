//! Watches: kube-apiserver's own watch of pods, projected event by event.

use std::convert::Infallible;

use actix_web::HttpResponse;
use actix_web::web::{Bytes, Data};
use futures::{AsyncBufReadExt, StreamExt, stream};
use k8s_openapi::api::core::v1::Pod;
use kube::core::ObjectList;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::mpsc;

use super::list::{Managed, gather, upstream};
use super::table::Form;
use super::{Call, State};
use crate::cluster::{PodFacts, Refusal, Uid};
use crate::upgrade::PodUpgrade;
use crate::upgrade::policy::Policy;

#[derive(Deserialize)]
struct Event {
    #[serde(rename = "type")]
    kind: String,
    object: Value,
}

struct Relay {
    state: Data<State>,
    form: Form,
    managed: Managed,
    /// Lists the pods that the watch selects.
    list: http::Uri,
    out: mpsc::Sender<Bytes>,
}

pub(super) async fn serve(state: Data<State>, call: &Call) -> Result<HttpResponse, Refusal> {
    let (form, list) = (Form::of(call)?, upstream(call, &[], &[])?.uri().clone());
    let mut changed = state.cache.daemon_sets_changed.subscribe();
    let version = call.parameter("resourceVersion").unwrap_or_default();
    let marks_end = call.parameter("sendInitialEvents").map(|flag| flag.eq_ignore_ascii_case("true"));
    // kube-apiserver sends the initial events itself only with some versions and some etcds.
    let (mut initial, mut version) = (Vec::new(), version.to_owned());
    if marks_end == Some(true) || matches!(&*version, "" | "0") {
        let metadata;
        (initial, metadata) = gather(&state, call, 0, &[]).await?;
        initial.retain(|_| marks_end != Some(false));
        version = metadata["resourceVersion"].as_str().unwrap_or_default().into();
    }
    let request = upstream(
        call,
        &["timeoutSeconds", "allowWatchBookmarks"],
        &[("watch", "true"), ("resourceVersion", &version)],
    )?;
    let mut lines = state.client.request_stream(request).await?.lines().boxed();
    let known = state.cache.daemon_sets().into_iter().map(|set| (Uid::of(&set.metadata), Policy::of(&set).manages()));
    let (out, mut events) = mpsc::channel(16);
    let mut relay = Relay { managed: Managed(known.collect()), state: state.clone(), form, list, out: out.clone() };
    let relaying = async move {
        for pod in initial {
            relay.send("ADDED", form.one(&pod)).await;
        }
        if marks_end == Some(true) {
            let metadata = json!({"resourceVersion": version, "annotations": {"k8s.io/initial-events-end": "true"}});
            relay.send("BOOKMARK", form.bookmark(metadata)).await;
        }
        loop {
            let relayed = tokio::select! {
                line = lines.next() => match line {
                    Some(Ok(line)) => relay.pass_on(&line).await,
                    _ => return,
                },
                _ = changed.changed() => relay.follow_flips().await,
            };
            if let Err(refusal) = relayed {
                return relay.send("ERROR", refusal.status()).await;
            }
        }
    };
    actix_web::rt::spawn(async move {
        tokio::select! {
            () = relaying => {}
            () = out.closed() => {}
            () = state.closing.cancelled() => {}
        }
    });
    let body = stream::poll_fn(move |cx| events.poll_recv(cx)).map(Ok::<_, Infallible>);
    Ok(HttpResponse::Ok().content_type("application/json").streaming(body))
}

impl Relay {
    async fn send(&self, kind: &str, object: Value) {
        let _ = self.out.send(format!("{}\n", json!({"type": kind, "object": object})).into()).await;
    }

    async fn pass_on(&mut self, line: &str) -> Result<(), Refusal> {
        let unreadable = |error| Refusal::new(500, format!("cannot read kube-apiserver's watch: {error}"));
        let Event { kind, mut object } = serde_json::from_str(line).map_err(unreadable)?;
        match kind.as_str() {
            "ERROR" => self.send(&kind, object).await,
            "BOOKMARK" => self.send(&kind, self.form.bookmark(object["metadata"].take())).await,
            _ => {
                let pod: Pod = serde_json::from_value(object).map_err(unreadable)?;
                // Whether it was listed before it lost its owner is not known, and a needless DELETED does no harm.
                let orphaned = kind == "MODIFIED" && pod.metadata.owner_references.as_ref().is_none_or(Vec::is_empty);
                if orphaned || self.managed.includes(&self.state, &pod).await? {
                    self.send(if orphaned { "DELETED" } else { &kind }, self.form.one(&PodUpgrade::from(&pod))).await;
                }
            }
        }
        Ok(())
    }

    /// A DaemonSet that becomes managed, or stops being so, changes the set without any change to its pods.
    async fn follow_flips(&mut self) -> Result<(), Refusal> {
        let flipped = self.managed.0.iter_mut().filter_map(|(uid, was)| {
            let is = Policy::of(&*self.state.cache.daemon_set(uid)?).manages();
            (std::mem::replace(was, is) != is).then(|| (uid.clone(), is))
        });
        let flipped: std::collections::HashMap<_, _> = flipped.collect();
        if flipped.is_empty() {
            return Ok(());
        }
        let mut request = http::Request::new(Vec::new());
        *request.uri_mut() = self.list.clone();
        for pod in self.state.client.request::<ObjectList<Pod>>(request).await? {
            if let Some(managed) = PodFacts::from(&pod).daemon_set.and_then(|owner| flipped.get(&owner.uid)) {
                self.send(if *managed { "ADDED" } else { "DELETED" }, self.form.one(&PodUpgrade::from(&pod))).await;
            }
        }
        Ok(())
    }
}
