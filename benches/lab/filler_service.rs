//! A Service that only makes the cluster larger. The benchmark writes its EndpointSlice, as the controller would.

use crate::harness::*;

const ENDPOINTS: usize = 5;

pub struct Filler<'a> {
    env: &'a TestEnv,
    number: usize,
    pub name: String,
}

impl<'a> Filler<'a> {
    pub fn new(env: &'a TestEnv, number: usize) -> Self {
        Self { env, number, name: format!("filler-{number}") }
    }

    /// Creates the Service and its slice, both with these labels. The endpoints are on nodes that do not exist.
    pub fn create(&self, labels: &Value) {
        let ports = json!([{"name": "http", "port": 80}]);
        let mut metadata = json!({"name": self.name, "labels": labels});
        create(&self.env.path("/api/v1", "services"), &json!({"metadata": metadata, "spec": {"ports": ports}}));

        metadata["labels"]["kubernetes.io/service-name"] = self.name.as_str().into();
        let slice = json!({"metadata": metadata, "addressType": "IPv4", "ports": ports, "endpoints": self.endpoints()});
        create(&self.slices(), &slice);
    }

    /// Replaces the pod of the first endpoint with a new one.
    pub fn replace_a_pod(&self) {
        let mut endpoints = self.endpoints();
        endpoints[0]["targetRef"]["uid"] = random_uid(&mut fastrand::Rng::new()).into();
        self.set_endpoints(endpoints);
    }

    /// Adds an endpoint for each of these nodes and addresses.
    pub fn add_endpoints(&self, further: &[(&str, String)]) {
        let further = further.iter().map(|(node, address)| json!({"addresses": [address], "nodeName": node}));
        self.set_endpoints(self.endpoints().into_iter().chain(further).collect());
    }

    fn set_endpoints(&self, endpoints: Vec<Value>) {
        merge_patch(&format!("{}/{}", self.slices(), self.name), &json!({"endpoints": endpoints}));
    }

    fn slices(&self) -> String {
        self.env.path("/apis/discovery.k8s.io/v1", "endpointslices")
    }

    /// Names and UIDs are random, as real ones are, so that a list compresses no better than a real one.
    fn endpoints(&self) -> Vec<Value> {
        let endpoint = |replica: usize| {
            let index = self.number * ENDPOINTS + replica;
            let mut random = fastrand::Rng::with_seed(index as u64);
            let pod = format!("{}-6d4cf56db6-{:05x}", self.name, random.u32(..1 << 20));
            json!({
                "addresses": [format!("10.245.{}.{}", index / 250, 1 + index % 250)],
                "conditions": {"ready": true, "serving": true, "terminating": false},
                "nodeName": format!("elsewhere-{}", index % 100),
                "targetRef": {"kind": "Pod", "namespace": self.env.namespace, "name": pod, "uid": random_uid(&mut random)},
            })
        };
        (0..ENDPOINTS).map(endpoint).collect()
    }
}

fn random_uid(random: &mut fastrand::Rng) -> String {
    let digits = format!("{:032x}", random.u128(..));
    [0..8, 8..12, 12..16, 16..20, 20..32].map(|part| &digits[part]).join("-")
}
