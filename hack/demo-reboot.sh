# shellcheck shell=bash
# The steps of hack/demo --offline-reboot, which sources this.

on_node() { lab in "$1" holdfast local "${@:2}"; } # NODE COMMAND...
last_call() { on_node s1-1 logs till --tail 1; }
till_state() { on_node s1-1 pods | grep ' till-'; }
calls() { on_node s1-1 logs till | grep -c "^$1" || true; } # START_OF_LINE

# Prints how the till has fared since `start_counting`, and fails if any call did.
start_counting() { sold=$(calls sold) failed=$(calls failed); }
expect_no_failure() { # WHEN
  sleep 5
  local now_sold=$(($(calls sold) - sold)) now_failed=$(($(calls failed) - failed))
  echo "$1: $now_sold calls succeeded, and $now_failed failed"
  expect "the till kept selling" "[$now_failed failed, $((now_sold > 0))]" "[0 failed, 1]"
}

step "Opening the shop: a till on s1-1 that calls its database on s1-2 by name, five times a second"
show kubectl apply -f "$ROOT/docs/shop.yaml"
await sold last_call
start_counting

step "The link to the cloud is cut"
show lab cut s1
await "down since" on_node s1-1 status
expect_no_failure "Since before the cut"

step "The power fails, and returns while the link is still down"
show lab power-off s1-1
show lab power-off s1-2
show lab boot s1-2
show lab boot s1-1
booted=$SECONDS
await yes till_state
await sold last_call
echo "The till is selling again, $((SECONDS - booted)) s after its node has booted. $(calls failed) calls failed while the pods started."
start_counting
show lab in s1-1 holdfast local status
show lab in s1-2 holdfast local pods

step "The link returns"
show lab heal s1
await "True True" kubectl get nodes s1-1 s1-2 -o 'jsonpath={.items[*].status.conditions[?(@.type=="Ready")].status}'
show kubectl wait --for condition=Ready pods --all --timeout 2m
expect_no_failure "Since the shop came back"
