//! How long `kubectl logs` to an edge node is out, through a gateway, a load balancer and three replicas.

use jiff::Timestamp;

use crate::figure::Target::AtMost;
use crate::figure::{Figure, quantile, spread};
use crate::harness::*;
use crate::outside::time_until;
use crate::rig;

const ROUNDS: usize = 3;

pub fn measure() -> Vec<Figure> {
    let scene = rig::scene(None);
    let node = &scene.nodes[0];
    rig::start_pod(&scene, node);
    let logs_work = || scene.sh(format!("kubectl logs {node}")).run().out == "started";
    let (mut outages, mut silences) = (Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        let holder = node.holder();
        sh(format!("kill -9 {}", holder.pid())).ok();
        outages.push(time_until(logs_work));
        // A kubelet waits longer each time before it restarts a container.
        sh(format!("kubectl -n holdfast-system delete pod {}", holder.name)).ok();
        node.holder();

        let cut = Timestamp::now();
        node.cut();
        let noticed = until(|| rig::silences(node), |ends| ends.iter().all(|end| *end > Some(cut)));
        silences.extend(noticed.into_iter().flatten().map(|time| time.duration_since(cut).as_secs_f64()));
        node.heal();
        time_until(logs_work);
    }
    let worst = |name, seconds: &[f64], most| Figure::new(name, quantile(seconds, 1.0), AtMost(most), spread(seconds));
    vec![
        worst("failover: s until logs work after a replica's kill", &outages, 5.0),
        worst("failover: s until both ends notice a dead link", &silences, 15.0),
    ]
}
