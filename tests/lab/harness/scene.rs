//! One test's share of the lab: a namespace, and edge nodes that no other test uses meanwhile.

use std::path::PathBuf;
use std::sync::LazyLock;
use std::time::Instant;

use parking_lot::{Condvar, Mutex};

use super::{Node, Server, Shell, Value, call, image, items, lab_dir, name, read, sh, text};

struct Pool {
    edges: usize,
    free: Vec<String>,
    scenes: usize,
    taken_whole: bool,
}

static POOL: LazyLock<Mutex<Pool>> = LazyLock::new(|| {
    let mut edges: Vec<_> = items(&sh("kubectl get nodes -o json").json()).iter().map(name).collect();
    edges.retain(|node| node.starts_with("edge-"));
    Mutex::new(Pool { edges: edges.len(), free: edges, scenes: 0, taken_whole: false })
});
static RETURNED: Condvar = Condvar::new();

pub struct Scene {
    pub namespace: String,
    pub nodes: Vec<Node>,
    /// For files of the test's own; `$HERE` in its commands.
    pub folder: PathBuf,
    whole: bool,
    claimed: Instant,
}

impl Scene {
    /// Beside other tests.
    pub fn with_nodes(count: usize) -> Self {
        Self::claim(Some(count))
    }

    /// With every edge node and no other test, for one that disturbs the servers.
    pub fn alone() -> Self {
        Self::claim(None)
    }

    fn claim(count: Option<usize>) -> Self {
        let mut pool = POOL.lock();
        assert!(count.unwrap_or(0) <= pool.edges, "the lab has too few edge nodes");
        RETURNED.wait_while(&mut pool, |pool| {
            pool.taken_whole || count.map_or(pool.scenes > 0, |count| pool.free.len() < count)
        });
        pool.free.sort();
        let taken = count.unwrap_or(pool.edges);
        let nodes = pool.free.drain(..taken).map(Node).collect();
        (pool.scenes, pool.taken_whole) = (pool.scenes + 1, count.is_none());
        drop(pool);

        let namespace = format!("test-{:06x}", fastrand::u32(..1 << 24));
        let folder = lab_dir().join(&namespace);
        let scene = Self { folder, namespace, nodes, whole: count.is_none(), claimed: Instant::now() };
        println!("namespace {} on {:?}", scene.namespace, scene.nodes);
        let namespace = &scene.namespace;
        std::fs::create_dir(&scene.folder).unwrap();
        let admin = std::fs::read_to_string(lab_dir().join("admin.kubeconfig")).unwrap();
        std::fs::write(
            scene.folder.join("kubeconfig"),
            admin.replace("user: lab}", &format!("user: lab, namespace: {namespace}}}")),
        )
        .unwrap();
        let object = serde_json::json!({"metadata": {"name": namespace}});
        call("POST", "/api/v1/namespaces", &format!("-H Content-Type:application/json -d '{object}'"))
            .is(201, namespace);
        scene
    }

    /// A command whose default namespace is this scene's, which is also `$NS`.
    pub fn sh(&self, line: impl AsRef<str>) -> Shell {
        sh(line).env("KUBECONFIG", self.folder.join("kubeconfig")).env("NS", &self.namespace).env("HERE", &self.folder)
    }

    #[track_caller]
    pub fn get(&self, what: &str) -> Value {
        self.sh(format!("kubectl get {what} -o json")).json()
    }

    /// As [`read`], in this namespace.
    pub fn read(&self, api: &str, what: &str) -> Value {
        read(&format!("{api}/namespaces/{}/{what}", self.namespace))
    }

    #[track_caller]
    pub fn apply(&self, object: &Value) {
        self.sh("kubectl apply -f -").stdin(object).ok();
    }

    /// The messages of the namespace's Events with this reason, a line each.
    pub fn events(&self, reason: &str) -> String {
        let events = format!("/api/v1/namespaces/{}/events?fieldSelector=reason={reason}", self.namespace);
        let events = items(&call("GET", &events, "").is(200, "EventList"));
        events.iter().map(|event| text(&event["message"]) + "\n").collect()
    }

    /// Gives `user` these verbs on one resource of holdfast.dev, and returns the flag to act as them.
    pub fn user(&self, user: &str, verbs: &[&str], resource: &str) -> String {
        let rule = serde_json::json!({"apiGroups": ["holdfast.dev"], "resources": [resource], "verbs": verbs});
        self.apply(&serde_json::json!({"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "Role", "metadata": {"name": user}, "rules": [rule]}));
        self.sh(format!("kubectl create rolebinding {user} --role {user} --user {user}")).ok();
        format!("--as {user}")
    }

    /// Brings back the installation that every test expects, when dropped.
    pub fn reinstall_afterwards(&self) -> Reinstall<'_> {
        assert!(self.whole);
        Reinstall(self)
    }
}

pub struct Reinstall<'a>(&'a Scene);

impl Drop for Reinstall<'_> {
    fn drop(&mut self) {
        self.0.nodes.iter().for_each(Node::heal);
        let undo = "kubectl -n holdfast-system set env deployment/holdfast-server HOLDFAST_CA_LIFETIME- HOLDFAST_CERTIFICATE_LIFETIME- || true";
        let again = format!(
            "{undo}; holdfast install --image {} --replicas 2 --tls-secret= --tunnel-address= --machine-provider=",
            image()
        );
        drop(super::Undo(again));
        if !std::thread::panicking() {
            Server::all();
        }
    }
}

impl Drop for Scene {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let state =
                "kubectl get pods,pods.holdfast.dev -o wide; kubectl get events | grep -v ClusterDNS | tail -n 12";
            let logs = "kubectl -n holdfast-system logs -l app.kubernetes.io/component=server --tail 200 | grep -v '\"INFO\"' | tail -n 6";
            println!("{}", self.sh(format!("set +e; {state}; {logs}")).run().out);
        }
        let used = self.claimed.elapsed();
        self.nodes.iter().for_each(Node::heal);
        // The namespace's controller would start on these only after some seconds.
        for kind in ["daemonsets", "deployments"] {
            call("DELETE", &format!("/apis/apps/v1/namespaces/{}/{kind}", self.namespace), "");
        }
        call("DELETE", &format!("/api/v1/namespaces/{}", self.namespace), "");
        let restored = std::panic::catch_unwind(|| self.nodes.iter().for_each(Node::restore));
        let (test, held) = (std::thread::current(), self.claimed.elapsed());
        let share = if self.whole { "the lab".into() } else { format!("{} nodes", self.nodes.len()) };
        println!(
            "{} held {share} for {held:.0?}, {:.0?} of it to tidy up",
            test.name().unwrap_or_default(),
            held - used
        );
        let mut pool = POOL.lock();
        pool.free.extend(self.nodes.drain(..).map(|node| node.0));
        (pool.scenes, pool.taken_whole) = (pool.scenes - 1, false);
        RETURNED.notify_all();
        assert!(restored.is_ok() || std::thread::panicking(), "the nodes did not come back");
    }
}
