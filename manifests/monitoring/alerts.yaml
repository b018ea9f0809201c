# `spec` is also a rule file for a plain Prometheus, whose job for the servers must be named holdfast.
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
            summary: No Holdfast server answers
            description: Upgrades stand still, edge nodes cannot be reached and some writes are refused. Run holdfast doctor.
        - alert: HoldfastHasNoLeader
          expr: max(holdfast_leader) == 0
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: No Holdfast server leads
            description: Rollouts stand still. See the servers' log, and run holdfast doctor.
        - alert: HoldfastCertificateExpires
          expr: min by (certificate) (holdfast_certificate_expiry_timestamp_seconds) - time() < 7 * 86400
          for: 1h
          labels: {severity: critical}
          annotations:
            summary: The {{ $labels.certificate }} certificate expires within a week
            description: Its renewal is overdue. Run holdfast doctor.
        - alert: HoldfastRolloutHalted
          expr: max by (namespace, daemonset) (holdfast_rollout_halted) == 1
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: The rollout of {{ $labels.namespace }}/{{ $labels.daemonset }} is halted
            description: holdfast rollout status says why. Release a fix, or undo the rollout.
        - alert: HoldfastPullsFail
          expr: max by (namespace, daemonset) (holdfast_upgrade_pods{phase="Failed"}) > 0
          for: 30m
          labels: {severity: warning}
          annotations:
            summary: Nodes cannot pull the images of {{ $labels.namespace }}/{{ $labels.daemonset }}
            description: The old pods run on. holdfast status shows the registry's reason.
        - alert: HoldfastApiFails
          expr: sum(rate(holdfast_api_requests_total{code=~"5.."}[5m])) / sum(rate(holdfast_api_requests_total[5m])) > 0.1
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: Calls to Holdfast's API fail
            description: See the servers' log, and run holdfast doctor.
        - alert: HoldfastWebhookIsSlow
          expr: histogram_quantile(0.99, sum by (le, webhook) (rate(holdfast_admission_duration_seconds_bucket[5m]))) > 1
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: The webhook {{ $labels.webhook }} is slow
            description: kube-apiserver gives up on it after 2 to 5 s. Look at the servers' CPU.
        - alert: HoldfastAgentsAreRefused
          expr: sum(rate(holdfast_tunnel_connections_total{result="refused"}[10m])) > 0
          for: 30m
          labels: {severity: warning}
          annotations:
            summary: The tunnel keeps refusing a caller
            description: The servers' log names its address and the reason.
        - alert: HoldfastMachineRemovalHalted
          expr: max(holdfast_machine_removal_halted) == 1
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: Too many machines seem gone, so no Node is deleted
            description: Check the provider's answers, and its credentials and region.
