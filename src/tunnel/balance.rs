//! Asks agents to move: all of them before this replica stops, and some while it has more than its share.
//!
//! An agent that moves keeps its old connection until the new one is up and the old one's streams have ended.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use futures::future::join_all;
use prometheus::{IntCounter, register_int_counter};
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::wire::path;
use super::{Hub, relay};
use crate::cluster::NodeName;

const ROUND: Duration = Duration::from_secs(3);
/// A load balancer that is sticky sends every agent back, so rounds that change nothing come ever more rarely.
const LONGEST_ROUND: Duration = Duration::from_secs(600);
/// The time between two agents' moves, on average, which spares the API server a burst of TokenReviews.
const PACE: Duration = Duration::from_millis(2);
const POLL: Duration = Duration::from_millis(50);
/// These three and the server's farewell fit into a pod's 30 s of grace.
const MOVE_TIMEOUT: Duration = Duration::from_secs(10);
const FINISH_TIMEOUT: Duration = Duration::from_secs(8);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(3);

static MOVES: LazyLock<IntCounter> = LazyLock::new(|| {
    register_int_counter!("holdfast_tunnel_moves_total", "Agents asked to move to another replica.")
        .expect("unique metric")
});

/// How many of its `own` agents a replica should give up. A tenth more than a fair share is left in peace.
fn excess(own: usize, others: &[usize]) -> usize {
    let fair = (own + others.iter().sum::<usize>()).div_ceil(others.len() + 1);
    let least = others.iter().copied().min().unwrap_or(own);
    let is_fullest = others.iter().all(|other| *other <= own);
    let is_uneven = own > fair + fair / 10 || (is_fullest && least + fair / 5 < fair);
    if is_uneven && own >= least + 2 { own.saturating_sub(fair).max(1) } else { 0 }
}

async fn ask_to_move(hub: &Hub, nodes: &[NodeName]) {
    let spread = (PACE * nodes.len() as u32).min(MOVE_TIMEOUT / 2);
    join_all(nodes.iter().map(async |node| {
        sleep(spread.mul_f32(fastrand::f32())).await;
        MOVES.inc();
        let _ = timeout(ROUND, hub.open_here(node, path::MOVE)).await;
    }))
    .await;
}

pub async fn spread(hub: Arc<Hub>) {
    LazyLock::force(&MOVES);
    let (mut rest, mut futile, mut last) = (Duration::ZERO, 0, (0, 0));
    loop {
        sleep(ROUND).await;
        let (mut own, others) = hub.load();
        let excess = excess(own.len(), &others);
        if excess == 0 || last != (own.len(), others.len()) {
            (rest, futile) = (Duration::ZERO, 0);
        }
        last = (own.len(), others.len());
        rest = rest.saturating_sub(ROUND);
        if excess > 0 && rest.is_zero() && !hub.is_draining() {
            info!(agents = own.len(), moving = excess, "spreading agents over the replicas");
            fastrand::shuffle(&mut own);
            ask_to_move(&hub, &own[..excess]).await;
            // By chance alone an agent comes back a few times.
            futile += 1_u32;
            rest = (ROUND * (1 << futile.saturating_sub(5).min(8))).min(LONGEST_ROUND);
        }
    }
}

/// Hands the agents to other replicas, if there are any, and lets calls that are under way finish.
pub async fn drain(hub: &Hub) {
    hub.start_draining();
    let (own, others) = hub.load();
    if !others.is_empty() {
        let moving = async {
            ask_to_move(hub, &own).await;
            until(|| hub.details().is_empty()).await;
        };
        if timeout(MOVE_TIMEOUT, moving).await.is_err() {
            warn!(agents = hub.details().len(), "some agents did not move in time");
        }
    }
    let _ = timeout(FINISH_TIMEOUT, until(|| relay::open_streams() == 0)).await;
    hub.closing.cancel();
    let _ = timeout(CLOSE_TIMEOUT, until(|| relay::open_streams() == 0)).await;
}

async fn until(done: impl Fn() -> bool) {
    while !done() {
        sleep(POLL).await;
    }
}

#[cfg(test)]
mod tests {
    use super::excess;

    #[test]
    fn nearly_even_load_is_left_alone() {
        assert_eq!([excess(9, &[]), excess(2, &[1, 1]), excess(1, &[0]), excess(105, &[95, 100])], [0; 4]);
        assert_eq!([excess(2, &[1, 0]), excess(2, &[2, 0]), excess(150, &[150, 0])], [1, 1, 50]);
    }

    #[test]
    fn agents_that_land_at_random_end_up_spread() {
        for seed in 0..300 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut loads: Vec<usize> =
                (0..rng.usize(1..6)).map(|_| rng.usize(..[4, 40, 2000][seed as usize % 3])).chain([0]).collect();
            let over = |loads: &[usize], replica: usize| {
                excess(loads[replica], &[&loads[..replica], &loads[replica + 1..]].concat())
            };
            for round in 0.. {
                let Some(replica) = (0..loads.len()).find(|replica| over(&loads, *replica) > 0) else { break };
                assert!(round < 1000, "seed {seed} never settles: {loads:?}");
                for _ in 0..over(&loads, replica) {
                    let landing = rng.usize(..loads.len());
                    loads[replica] -= 1;
                    loads[landing] += 1;
                }
            }
            let (least, most) = (loads.iter().min().unwrap(), loads.iter().max().unwrap());
            assert!(most - least <= 1 + most / 3, "seed {seed}: {loads:?}");
        }
    }
}
