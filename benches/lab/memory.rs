//! `hack/bench memory`: the peak memory of a server that is flooded with bad requests.
//!
//! One replica runs as a pod, under the shipped memory limit. The loads follow each other on the same process, so
//! whatever one leaves behind counts in the next. The target is half of the limit, since the other half is for the
//! cluster's objects and agents. Throughout, small reviews are sent from the same address as the flood.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use crate::bad_client::{Connection, Endpoint, api_request, create_unscheduled_pods, labelled_object, review_request};
use crate::figure::Figure;
use crate::figure::Target::AtMost;
use crate::harness::*;
use crate::sampling::{maximum, median};

const LOAD_TIME: Duration = Duration::from_secs(12);
const SMALL_REVIEW_INTERVAL: Duration = Duration::from_millis(50);
const RETURNING: &str = "/mutate/returning-services";

const CONCURRENT_LARGE_REVIEWS: usize = 20;
const WATCHES: usize = 300;
const WATCHES_THAT_READ: usize = 10;
/// Together their labels are more than the sockets between a server and a client can hold.
const PODS: usize = 50;
const LABEL_BYTES_PER_POD: usize = 100 << 10;

/// A load runs for about [`LOAD_TIME`], and says what became of its requests.
type Load = fn(&Target) -> String;

struct Target {
    replica: Endpoint,
    kube_apiserver: Endpoint,
    watch_path: String,
}

pub fn measure() -> Vec<Figure> {
    sh(format!("holdfast install --replicas 1 --image {}", image())).ok();
    let env = TestEnv::with_nodes(0);
    create_unscheduled_pods(&env, PODS, LABEL_BYTES_PER_POD);

    let server = Server::all().remove(0);
    let cluster_ca = std::fs::read_to_string(lab_dir().join("pki/ca.crt")).unwrap();
    let target = Target {
        replica: Endpoint::replica(&server),
        kube_apiserver: Endpoint::new("10.77.0.1:6443", "10.77.0.1", &cluster_ca, "admin"),
        watch_path: env.path(API, "pods?watch=1"),
    };

    let stages: [(&str, &[Load]); 6] = [
        ("20 large reviews", &[many_labels]),
        ("300 watches", &[proxied_watches]),
        ("large reviews and watches", &[many_labels, proxied_watches]),
        ("reviews with 50,000 ports", &[many_ports]),
        ("idle and slow connections", &[bad_connections]),
        ("every load at once", &[many_labels, many_ports, direct_watches, bad_connections]),
    ];
    let (pid, half_of_limit) = (server.pid(), shipped_limit_mebibytes() / 2.0);
    let mut figures = Vec::new();
    let mut small_reviews = Vec::new();

    for (name, loads) in stages {
        // This resets the peak to the present value.
        std::fs::write(format!("/proc/{pid}/clear_refs"), "5").unwrap();
        let before = mebibytes(&pid, "VmRSS");
        let outcome = run_stage(&target, loads, &mut small_reviews);
        assert_eq!(server.restarts(), 0, "the server was killed under {name}");

        let detail = format!("from {before:.0} MiB; {outcome}");
        let peak = mebibytes(&pid, "VmHWM");
        figures.push(Figure::new(&format!("memory: peak MiB, {name}"), peak, AtMost(half_of_limit), detail));
    }

    let times: Vec<_> = small_reviews.iter().copied().flatten().collect();
    let unanswered = small_reviews.len() - times.len();
    let detail =
        format!("of {}; median {:.0} ms, slowest {:.0} ms", small_reviews.len(), median(&times), maximum(&times));
    figures.push(Figure::new("memory: small reviews not answered", unanswered as f64, AtMost(0.0), detail));
    figures
}

fn shipped_limit_mebibytes() -> f64 {
    let objects: Vec<Value> = serde_saphyr::from_multiple(include_str!("../../manifests/server.yaml")).unwrap();
    let deployment = objects.iter().find(|object| object["kind"] == "Deployment").unwrap();
    let limit = text(&deployment["spec"]["template"]["spec"]["containers"][0]["resources"]["limits"]["memory"]);
    limit.strip_suffix("Mi").expect(&limit).parse().unwrap()
}

/// Runs the loads together. Adds the milliseconds of each small review to `small_reviews`, or `None` if it failed.
fn run_stage(target: &Target, loads: &[Load], small_reviews: &mut Vec<Option<f64>>) -> String {
    let request = review_request(RETURNING, "{}");
    thread::scope(|scope| {
        let running: Vec<_> = loads.iter().map(|load| scope.spawn(|| load(target))).collect();
        while !running.iter().all(|load| load.is_finished()) {
            let started = Instant::now();
            let is_answered = is_allowed(&target.replica, &request);
            small_reviews.push(is_answered.then(|| started.elapsed().as_secs_f64() * 1e3));
            sleep(SMALL_REVIEW_INTERVAL);
        }
        running.into_iter().map(|load| load.join().unwrap()).collect::<Vec<_>>().join("; ")
    })
}

fn is_allowed(endpoint: &Endpoint, request: &str) -> bool {
    let response = endpoint.send(request).and_then(|mut connection| connection.read_response());
    response.is_ok_and(|response| response.contains(r#""allowed":true"#))
}

/// Reviews of 7 MB, with 400,000 labels.
fn many_labels(target: &Target) -> String {
    repeat_large_review(target, &review_request(RETURNING, &labelled_object(200_000)))
}

/// The reviews that cost the most to decide: every port of the new Service gets a NodePort of the old one.
fn many_ports(target: &Target) -> String {
    let port = |number| json!({"port": number, "nodePort": number, "name": format!("port-{number}")});
    let service = json!({"spec": {"type": "NodePort", "ports": (1..=50_000).map(port).collect::<Vec<_>>()}});
    let request = review_request("/mutate/services", &service.to_string());
    // The new object comes first. Renaming its field keeps the length.
    repeat_large_review(target, &request.replacen("nodePort", "_ignored", 50_000))
}

fn repeat_large_review(target: &Target, request: &str) -> String {
    let started = Instant::now();
    let send_until_done = || {
        let is_running = |_: &()| started.elapsed() < LOAD_TIME;
        std::iter::repeat(()).take_while(is_running).map(|()| is_allowed(&target.replica, request)).collect::<Vec<_>>()
    };
    let results: Vec<_> = thread::scope(|scope| {
        let senders: Vec<_> = (0..CONCURRENT_LARGE_REVIEWS).map(|_| scope.spawn(send_until_done)).collect();
        senders.into_iter().flat_map(|sender| sender.join().unwrap()).collect()
    });
    let allowed = results.iter().filter(|is_allowed| **is_allowed).count();
    format!("{allowed} of {} reviews of {:.1} MB answered", results.len(), request.len() as f64 / 1e6)
}

/// Through kube-apiserver, as a user opens them.
fn proxied_watches(target: &Target) -> String {
    hold_watches(&target.kube_apiserver, &target.watch_path, 1)
}

/// With nothing in between that buffers, and for several users, so that no user's share limits them.
fn direct_watches(target: &Target) -> String {
    hold_watches(&target.replica, &target.watch_path, 4)
}

fn hold_watches(endpoint: &Endpoint, path: &str, users: usize) -> String {
    let is_over = AtomicBool::new(false);
    let open = |number: usize| {
        let mut connection = endpoint.send(api_request(&format!("user-{}", number % users), path)).ok()?;
        connection.read_head().ok()?.starts_with("HTTP/1.1 200").then_some(connection)
    };
    let hold = |number: usize| {
        let Some(mut connection) = open(number) else { return false };
        connection.0.get_ref().sock.set_read_timeout(Some(Duration::from_millis(200))).unwrap();
        while !is_over.load(Ordering::Relaxed) {
            if number < WATCHES_THAT_READ {
                // This ends at the timeout, whenever no event is waiting.
                let _ = std::io::copy(&mut connection.0, &mut std::io::sink());
            }
            sleep(Duration::from_millis(200));
        }
        true
    };

    let accepted = thread::scope(|scope| {
        let watches: Vec<_> = (0..WATCHES).map(|number| scope.spawn(move || hold(number))).collect();
        sleep(LOAD_TIME);
        is_over.store(true, Ordering::Relaxed);
        watches.into_iter().map(|watch| watch.join().unwrap()).filter(|is_accepted| *is_accepted).count()
    });
    format!("{accepted} of {WATCHES} watches accepted")
}

/// Opens connections as fast as it can, and keeps them without reading.
fn bad_connections(target: &Target) -> String {
    /// Far more than the server keeps, and within the usual limit on open files.
    const MAX_OPEN: usize = 6000;

    let padding = "x".repeat(100 << 10);
    let medium = review_request(RETURNING, &json!({"padding": &padding[..60 << 10]}).to_string());
    let requests = [
        review_request(RETURNING, "{}"),
        medium[..medium.len() - 1].to_owned(),
        format!("GET / HTTP/1.1\r\nUnfinished: {padding}"),
        medium.replacen("Host:", &format!("Padding: {padding}\r\nHost:"), 1),
        "GET / HTTP/1.1\r\nHost: h\r\n\r\n".repeat(4000),
        medium,
    ];

    rlimit::increase_nofile_limit(4 * MAX_OPEN as u64).unwrap();
    let started = Instant::now();
    let requests = requests.iter().cycle().take_while(|_| started.elapsed() < LOAD_TIME);
    let open: Vec<Connection> =
        requests.filter_map(|request| target.replica.send(request).ok()).take(MAX_OPEN).collect();
    format!("{} connections opened", open.len())
}
