//! `hack/bench nodeports`: 500 Services are deleted at the same moment, and then created again at the same moment.
//!
//! kube-apiserver spreads the reviews over two replicas. On a small machine it takes seconds for that many deletions
//! by itself, so their time is compared with that of deletions with no webhook.

use crate::burst::{Answer, Burst, count_kept, warnings};
use crate::figure::Figure;
use crate::figure::Target::{AtLeast, AtMost};
use crate::harness::*;
use crate::sampling::{maximum, median};

const SERVICES: usize = 500;
const ROUNDS: usize = 3;

/// The cumulative buckets of a histogram, each with its upper bound in seconds.
struct Histogram(Vec<(f64, f64)>);

impl Histogram {
    /// Adds up the series of `metric` whose labels contain each of `labels`.
    fn parse(scrape: &str, metric: &str, labels: &[&str]) -> Self {
        let is_selected = |line: &&str| line.starts_with(metric) && labels.iter().all(|label| line.contains(label));
        let bucket = |line: &str| {
            let (bound, count) = line.split_once("le=\"")?.1.split_once("\"} ")?;
            Some((bound.parse().ok()?, count.parse().ok()?))
        };
        Self(scrape.lines().filter(is_selected).filter_map(bucket).collect())
    }

    fn subtract(&mut self, earlier: Self) {
        self.0.extend(earlier.0.into_iter().map(|(bound, count)| (bound, -count)));
    }

    fn count_within(&self, seconds: f64) -> f64 {
        let counts = self.0.iter().filter(|(bound, _)| *bound == seconds).map(|(_, count)| *count);
        counts.reduce(|sum, count| sum + count).expect("the histogram has no such bucket")
    }

    fn count_over(&self, seconds: f64) -> f64 {
        self.count_within(f64::INFINITY) - self.count_within(seconds)
    }
}

/// From a review's headers to its answer, on all replicas.
fn time_in_holdfast() -> Histogram {
    let scrape = Scrape::join(Server::all().iter().map(Server::scrape));
    Histogram::parse(scrape.text(), "holdfast_admission_duration_seconds_bucket", &["returning-services"])
}

/// The whole call, which includes kube-apiserver's TLS handshake and its own wait for a core.
fn time_in_kube_apiserver() -> Histogram {
    let metric = "apiserver_admission_webhook_admission_duration_seconds_bucket";
    Histogram::parse(&sh("kubectl get --raw /metrics").ok(), metric, &["deleted.node-ports"])
}

pub fn measure() -> Vec<Figure> {
    sh(format!("holdfast install --image {}", image())).ok();
    let env = TestEnv::with_nodes(0);
    let burst = Burst::new(&env);
    let services = Burst::services(SERVICES);
    let mut created = burst.create(&services);

    let (mut kept, mut reviewed, mut slow_reviews, mut warned) = (0, 0.0, 0.0, 0);
    let mut slowest = Vec::new();
    for _ in 0..ROUNDS {
        let before = time_in_holdfast();
        let deleted = burst.delete(&services);
        let mut reviews = time_in_holdfast();
        let recreated = burst.create(&services);

        reviews.subtract(before);
        reviewed += reviews.count_within(f64::INFINITY);
        slow_reviews += reviews.count_over(1.0);
        kept += count_kept(&created, &recreated);
        warned += warnings(&deleted).len() + warnings(&recreated).len();
        slowest.push(slowest_seconds(&deleted));
        created = recreated;
    }
    assert!(reviewed > 0.0, "no deletion was reviewed");
    let timed_out = time_in_kube_apiserver().count_over(1.0);

    sh("kubectl delete mutatingwebhookconfiguration holdfast; sleep 2").ok();
    let delete_and_create = |_| {
        let seconds = slowest_seconds(&burst.delete(&services));
        burst.create(&services);
        seconds
    };
    let (with, without) = (median(&slowest), median(&(0..ROUNDS).map(delete_and_create).collect::<Vec<_>>()));

    let total = SERVICES * ROUNDS;
    let warned = format!("{ROUNDS} rounds of {SERVICES}, with {warned} warnings");
    let calls = format!("of {reviewed} reviews; kube-apiserver gave up on {timed_out} of {total} calls after 1 s");
    let times = format!("the slowest took {with:.1} s, and {without:.1} s with no webhook");
    vec![
        Figure::new("NodePorts: Services that got theirs back", kept as f64, AtLeast(total as f64), warned),
        Figure::new("NodePorts: deletions that spent over 1 s in Holdfast", slow_reviews, AtMost(0.0), calls),
        Figure::new("NodePorts: seconds added to the slowest deletion", (with - without).max(0.0), AtMost(1.0), times),
    ]
}

fn slowest_seconds(answers: &[Answer]) -> f64 {
    maximum(&answers.iter().map(|answer| answer.duration.as_secs_f64()).collect::<Vec<_>>())
}
