# shellcheck shell=bash
# The steps of hack/demo, which sources this.

till() { kubectl get pods -l app=till --field-selector "spec.nodeName=$1" -o "jsonpath={.items[*]$2}"; }
running() { till "$1" '.status.containerStatuses[?(@.ready==true)].image'; }

step "A renamed port keeps its NodePort"
node_port() { kubectl get service web -o 'jsonpath={.spec.ports[0].nodePort}'; }
show kubectl create service nodeport web --tcp 80
before=$(node_port)
show kubectl patch service web --type merge -p '{"spec":{"ports":[{"name":"http","port":80}]}}'
expect "the NodePort is still $before" "$(node_port)" "$before"

step "A bad annotation is rejected"
show kubectl apply -f "$ROOT/docs/till.yaml"
rejection=$(show kubectl annotate --overwrite daemonset till apps.openyurt.io/upgrade-strategy=immediate 2>&1) || true
echo "$rejection"
expect "the message suggests a fix" "$rejection" 'use "ota" or "auto"'

step "One edge pod is upgraded, and its neighbor stays"
await box:1 running s1-1
await box:1 running s2-1
neighbor=$(till s2-1 .metadata.uid)
show kubectl set image daemonset/till main=lab.local/box:3
await Available kubectl get pods.holdfast.dev
show kubectl get pods.holdfast.dev
show kubectl create --raw "/apis/holdfast.dev/v1/namespaces/default/pods/$(till s1-1 .metadata.name)/upgrade" -f /dev/null |
  cut -c1-160
await box:3 running s1-1
show kubectl get pods.holdfast.dev
expect "s2-1 has the same pod" "$(till s2-1 .metadata.uid)" "$neighbor"

step "kubectl logs reaches the node through the tunnel"
show kubectl logs "$(till s1-1 .metadata.name)"
expect "the log is the new version's" "$(kubectl logs "$(till s1-1 .metadata.name)")" "version 3"

step "A node that is cut off does not block a rollout"
show lab cut s2
await NotReady kubectl get node s2-1
show kubectl set image daemonset/till main=lab.local/box:2
show kubectl annotate --overwrite daemonset till apps.openyurt.io/upgrade-strategy=auto
await box:2 running s1-1
show holdfast rollout status till --timeout 2m
show holdfast status till
expect "s2-1 has the same pod" "$(till s2-1 .metadata.uid)" "$neighbor"
show lab heal s2
show holdfast rollout status till --all-nodes --timeout 2m
expect "s2-1 was upgraded on its return" "$(running s2-1)" box:2

step "A release that crashes after it has reached every node is taken back"
show kubectl annotate daemonset till holdfast.dev/on-failure=rollback 'kubernetes.io/change-cause=new prices'
crashing='{"name":"main","image":"lab.local/box:1","command":["sh","-c","sleep 40; exit 7"]}'
show kubectl patch daemonset till -p "{\"spec\":{\"template\":{\"spec\":{\"containers\":[$crashing]}}}}"
show holdfast rollout status till --timeout 2m
await "has failed" holdfast status till
show holdfast status till
await "it has been taken back" holdfast status till
await box:2 running s1-1
await box:2 running s2-1
show holdfast rollout history till

step "A pod that is deleted comes back at its node's revision"
show kubectl delete pod "$(till s1-1 .metadata.name)"
await box: running s1-1
expect "s1-1 does not get the failed revision" "$(running s1-1)" box:2

step "One node goes back to an older revision"
show holdfast rollback till --node s2-1 --to-revision 2 --wait
expect "s2-1 runs the second revision" "$(running s2-1)" box:3

step "Metrics"
scrape=
for pod in $(kubectl -n holdfast-system get pods -l app.kubernetes.io/component=server -o 'jsonpath={.items[*].metadata.name}'); do
  path=/api/v1/namespaces/holdfast-system/pods/$pod:8080/proxy/metrics
  scrape+=$(show kubectl get --raw "$path" | grep -E '^\$|^holdfast_(admission_node|upgrade_repl|tunnel_sess|leader)')$'\n'
done
printf %s "$scrape"
expect "the kept port was counted" "$scrape" "holdfast_admission_node_ports_kept_total 1"
