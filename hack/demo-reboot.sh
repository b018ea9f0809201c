# shellcheck shell=bash
# The steps of hack/demo --offline-reboot, which sources this.

step "Only s1-1 gets the kubelet proxy"
show holdfast convert --yes --edge-nodes s1-1 --offline-reboot

step "Starting a DaemonSet, and a Deployment with a ConfigMap, a Secret and a token on each edge node"
show kubectl apply -f "$ROOT/docs/till.yaml" -f "$ROOT/docs/shop.yaml"
show kubectl rollout status deployment/shop --timeout 2m
await box:1 running s1-1
await box:1 running s2-1

# Asks containerd, since kube-apiserver will hear from neither node.
containers_on() { # NODE
  local ctr=(lab in "$1" ctr -n k8s.io) task
  for task in $("${ctr[@]}" tasks list -q); do
    "${ctr[@]}" containers info "$task" | grep -F '"io.kubernetes.container.name"' | cut -d'"' -f4 || true
  done | grep -v kube-proxy | sort | paste -sd' ' | sed 's/.*/[&]/'
}
local_api() { lab in s1-1 curl -sS http://127.0.0.1:10267/pods; }
# The agent's list follows a few seconds behind, and only what it has by the cut can survive.
await '"name":"shop-' local_api

step "The link fails, and then the power"
for site in s2 s1; do
  show lab cut $site
  show lab reboot $site-1
done
await "[agent cache main shop]" containers_on s1-1
echo "containers on s1-1: $(containers_on s1-1)"
await '"name":"shop-' local_api
expect "the agent, the DaemonSet's pod and the Deployment's run again" "$(containers_on s1-1)" "[agent cache main shop]"
expect "GET /pods answers" "$(local_api)" '"kind":"PodList"'
expect "without the kubelet proxy, s2-1 runs nothing" "$(containers_on s2-1)" "[]"

step "The link returns"
show lab heal s1
show lab heal s2
await "[agent main shop]" containers_on s2-1
show kubectl wait --for condition=Ready node/s1-1 node/s2-1 --timeout 2m
