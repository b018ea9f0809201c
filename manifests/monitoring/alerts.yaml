# Without the Prometheus Operator, use `spec` as a rule file, and name the job that scrapes the servers holdfast.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: holdfast
  namespace: holdfast-system
  labels: {app.kubernetes.io/name: holdfast}
spec:
  groups:
    - name: holdfast
      rules:
        - alert: HoldfastDown
          expr: absent(up{job="holdfast"} == 1)
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: No Holdfast server is up
            description: Upgrades have stopped, edge nodes are unreachable, and some writes to Services and DaemonSets are rejected. Run holdfast doctor.
        - alert: HoldfastHasNoLeader
          expr: max(holdfast_leader) == 0
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: No Holdfast server is the leader
            description: Rollouts have stopped. Check the server logs, and run holdfast doctor.
        - alert: HoldfastCertificateExpires
          expr: min by (certificate) (holdfast_certificate_expiry_timestamp_seconds) - time() < 7 * 86400
          for: 1h
          labels: {severity: critical}
          annotations:
            summary: The {{ $labels.certificate }} certificate expires within a week
            description: Its renewal is overdue. Run holdfast doctor.
        - alert: HoldfastRevisionFailed
          expr: max by (namespace, daemonset) (holdfast_rollout_revision_failed) == 1
          for: 1m
          labels: {severity: critical}
          annotations:
            summary: The newest revision of {{ $labels.namespace }}/{{ $labels.daemonset }} has failed
            description: Run holdfast status to see the cause, and which nodes still run it. Then roll out a fixed revision, or undo the rollout.
        - alert: HoldfastPodsFail
          expr: max by (namespace, daemonset) (holdfast_rollout_failing_nodes) > 0 unless max by (namespace, daemonset) (holdfast_rollout_revision_failed) == 1
          for: 30m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.namespace }}/{{ $labels.daemonset }} fails on some nodes, but works on others"
            description: Run holdfast status to see the nodes and the cause.
        - alert: HoldfastRolloutHalted
          expr: max by (namespace, daemonset) (holdfast_rollout_halted) == 1
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: The rollout of {{ $labels.namespace }}/{{ $labels.daemonset }} is halted
            description: Run holdfast rollout status to see why. Then roll out a fixed revision, or undo the rollout.
        - alert: HoldfastRolloutBlocked
          expr: max by (namespace, daemonset) (holdfast_rollout_blocked) == 1
          for: 30m
          labels: {severity: warning}
          annotations:
            summary: The rollout of {{ $labels.namespace }}/{{ $labels.daemonset }} cannot finish on some nodes
            description: Run holdfast rollout status to see the pods and the cause.
        - alert: HoldfastPullsFail
          expr: max by (namespace, daemonset) (holdfast_upgrade_pods{phase="Failed"}) > 0
          for: 30m
          labels: {severity: warning}
          annotations:
            summary: Upgrades of {{ $labels.namespace }}/{{ $labels.daemonset }} fail, most often on an image pull
            description: The old pods keep running. Run holdfast status to see the error.
        - alert: HoldfastApiFails
          expr: sum(rate(holdfast_api_requests_total{code=~"5.."}[5m])) / sum(rate(holdfast_api_requests_total[5m])) > 0.1
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: More than 10% of requests to Holdfast's API fail
            description: Check the server logs, and run holdfast doctor.
        - alert: HoldfastWebhookIsSlow
          expr: histogram_quantile(0.99, sum by (le, webhook) (rate(holdfast_admission_duration_seconds_bucket[5m]))) > 1
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: The webhook {{ $labels.webhook }} is slow
            description: kube-apiserver times out after 2 to 5 s. Check the servers' CPU usage.
        - alert: HoldfastAgentsAreRefused
          expr: sum(rate(holdfast_tunnel_connections_total{result="refused"}[10m])) > 0
          for: 30m
          labels: {severity: warning}
          annotations:
            summary: The servers keep rejecting tunnel connections
            description: The server logs show the client's address and the reason.
        - alert: HoldfastMachineRemovalHalted
          expr: max(holdfast_machine_removal_halted) == 1
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: Node deletion is halted, because too many machines are reported missing
            description: Check the machine provider's responses, credentials and region.
        - alert: HoldfastControllerRestarts
          expr: sum by (task) (increase(holdfast_task_restarts_total[15m])) > 0
          labels: {severity: warning}
          annotations:
            summary: Holdfast's task {{ $labels.task }} stopped unexpectedly and was restarted
            description: This is a bug. The server logs show where it happened.
