//! `auto` beside a stock RollingUpdate, on simulated kubelets with real agents.

use std::sync::Arc;
use std::thread::sleep;
use std::time::Duration;

use parking_lot::Mutex;

use crate::figure::Figure;
use crate::figure::Target::AtMost;
use crate::fleet::{Original, node_names};
use crate::harness::*;
use crate::kubelets::{self, State};
use crate::outside::{self, Agents, Replica, time_until};
use crate::rest::{client, runtime};

/// For stock Kubernetes to get anywhere while nodes are offline.
const PATIENCE: Duration = Duration::from_secs(30);

pub fn measure() -> Vec<Figure> {
    outside::install();
    let (original, nodes) = (Original::node(), node_names(1000));
    sh("lab remove edge-1; kubectl delete node edge-1").ok();
    original.copy_for(&nodes, 1);
    let (runtime, state) = (runtime(), Arc::new(Mutex::new(State::default())));
    state.lock().online.extend(nodes.iter().cloned());
    runtime.spawn(kubelets::run(client(&runtime), state.clone()));

    let budget = nodes.len() / 10;
    let min_ready: u32 = crate::setting("BENCH_MIN_READY", 0);
    let release = |image: &str, auto: bool| {
        let mut set =
            Set::manifest(&[], if auto { json!({STRATEGY: "auto", BUDGET: budget.to_string()}) } else { json!({}) });
        set["spec"]["template"]["spec"]["affinity"].take();
        set["spec"]["template"]["spec"]["containers"][0]["image"] = image.into();
        set["spec"]["minReadySeconds"] = min_ready.into();
        if !auto {
            set["spec"]["updateStrategy"] =
                json!({"type": "RollingUpdate", "rollingUpdate": {"maxUnavailable": budget}});
        }
        state.lock().most_unavailable = 0;
        sh("kubectl apply -f -").stdin(set).ok();
    };
    let upgraded = |image: &str| state.lock().serving.values().filter(|(_, runs)| runs == image).count();
    let roll = |image: &str, auto: bool| {
        eprintln!("releasing {image}");
        release(image, auto);
        let reachable = state.lock().online.len();
        let seconds = time_until(|| upgraded(image) == reachable);
        sleep(Duration::from_secs(5 + u64::from(min_ready)));
        seconds * 1e3 / reachable as f64
    };
    roll("app:1", false);
    let stock = roll("app:2", false);

    let (offline, online): (Vec<_>, Vec<_>) = nodes.iter().cloned().partition(|node| node.ends_with(['0', '3', '6']));
    state.lock().online.retain(|node| online.contains(node));
    state.lock().serving.retain(|node, _| online.contains(node));
    let (server, mut agents) = (Replica::start("", &format!("--max-pulls {budget}")), Agents::new());
    agents.start_all(&online, &server);
    let ready = || sh("sleep 2; kubectl get daemonset till -o jsonpath={.status.numberReady}").ok();
    time_until(|| ready() == online.len().to_string());
    sleep(Duration::from_secs(10));
    let (auto, most) = (roll("app:3", true), state.lock().most_unavailable);

    release("app:4", false);
    sleep(PATIENCE);
    let detail = format!(
        "ms for each reachable node: auto {auto:.0} with {} of {} offline, stock {stock:.0} with none offline; \
         with them offline, stock upgraded {} in {PATIENCE:?}; minReadySeconds {min_ready}",
        offline.len(),
        nodes.len(),
        upgraded("app:4"),
    );
    vec![
        Figure::new("rollout: time per reachable node, over stock's", auto / stock, AtMost(1.0), detail),
        Figure::new(
            "rollout: most nodes unavailable",
            most as f64,
            AtMost(budget as f64),
            "by every change to a pod".into(),
        ),
    ]
}
