//! What the kubelet proxy stores so that a node's CSI drivers can register after a boot with no link.

use crate::harness::kubelet_proxy::KubeletProxy;
use crate::harness::*;

const CSI_NODES: &str = "/apis/storage.k8s.io/v1/csinodes";

#[test]
fn stored_csi_node_has_each_driver_that_was_registered_before_a_shutdown() {
    let env = TestEnv::with_nodes(1);
    let node = &env.nodes[0];
    let proxy = KubeletProxy::start(&env, node);
    let path = format!("{CSI_NODES}/{node}");
    let read_offline = || {
        proxy.set_link(false);
        let csi_node = proxy.as_kubelet("GET", &path, &Value::Null).is(200, "CSINode");
        proxy.set_link(true);
        csi_node
    };

    env.afterwards(format!("kubectl delete csinode {node}"));
    proxy.as_kubelet("GET", &path, &Value::Null).is(404, "csinodes");
    proxy.as_kubelet("POST", CSI_NODES, &json!({"metadata": {"name": node.0}})).is(201, "CSINode");

    let mut csi_node = read_offline();
    csi_node["spec"]["drivers"] = json!([{"name": "lvm.lab.local", "nodeID": node.0}]);
    proxy.as_kubelet("PUT", &path, &csi_node).is(200, "lvm.lab.local");
    proxy.as_kubelet("PUT", &path, &csi_node).is(409, "Conflict");
    let mut csi_node = read_offline();
    assert_eq!(csi_node["spec"]["drivers"][0]["name"], "lvm.lab.local");

    let not_ready = json!({"type": "Ready", "status": "False", "message": "node is shutting down"});
    let patch = json!({"status": {"conditions": [not_ready]}});
    proxy.as_kubelet("PATCH", &format!("/api/v1/nodes/{node}/status?dryRun=All"), &patch).is(200, "shutting down");
    csi_node["spec"]["drivers"] = json!([]);
    proxy.as_kubelet("PUT", &path, &csi_node).is(503, "needs its CSI drivers");
    assert_has(&read_offline().to_string(), "lvm.lab.local");
}
