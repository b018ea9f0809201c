# Unit tests of manifests/monitoring/alerts.yaml, for `promtool test rules`. The first checks that no alert fires on a
# healthy cluster. The second checks that each alert fires on its cause.
rule_files: [rules.json]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="holdfast",pod="a"}', values: 1x90}
      - {series: 'up{job="holdfast",pod="b"}', values: 0x90}
      - {series: 'holdfast_leader{pod="a"}', values: 1x90}
      - {series: 'holdfast_leader{pod="b"}', values: 0x90}
      - {series: 'holdfast_certificate_expiry_timestamp_seconds{certificate="ca"}', values: 2592000x90}
      - {series: 'holdfast_rollout_halted{namespace="shop",daemonset="till"}', values: 0x84 1x5}
      - {series: 'holdfast_rollout_revision_failed{namespace="shop",daemonset="till"}', values: 0x90}
      - {series: 'holdfast_rollout_failing_nodes{namespace="shop",daemonset="till"}', values: 0x70 1x19}
      - {series: 'holdfast_rollout_blocked{namespace="shop",daemonset="till"}', values: 0x70 1x19}
      - {series: 'holdfast_upgrade_pods{namespace="shop",daemonset="till",phase="Waiting"}', values: 9x90}
      - {series: 'holdfast_api_requests_total{code="404"}', values: 0+9x90}
      - {series: 'holdfast_admission_duration_seconds_bucket{webhook="services",le="0.0016"}', values: 0+9x90}
      - {series: 'holdfast_admission_duration_seconds_bucket{webhook="services",le="+Inf"}', values: 0+9x90}
      - {series: 'holdfast_tunnel_connections_total{result="refused"}', values: 3x90}
      - {series: holdfast_machine_removal_halted, values: 0x90}
      - {series: 'holdfast_task_restarts_total{task="rollouts"}', values: 1x90}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 90m, exp_samples: []}
  - interval: 1m
    input_series:
      - {series: 'up{job="holdfast"}', values: 0x90}
      - {series: holdfast_leader, values: 0x90}
      - {series: 'holdfast_certificate_expiry_timestamp_seconds{certificate="ca"}', values: 86400x90}
      - {series: 'holdfast_rollout_halted{namespace="shop",daemonset="till"}', values: 1x90}
      - {series: 'holdfast_rollout_revision_failed{namespace="shop",daemonset="till"}', values: 1x90}
      - {series: 'holdfast_rollout_failing_nodes{namespace="shop",daemonset="till"}', values: 2x90}
      - {series: 'holdfast_rollout_failing_nodes{namespace="shop",daemonset="kiosk"}', values: 1x90}
      - {series: 'holdfast_rollout_blocked{namespace="shop",daemonset="kiosk"}', values: 1x90}
      - {series: 'holdfast_upgrade_pods{namespace="shop",daemonset="till",phase="Failed"}', values: 1x90}
      - {series: 'holdfast_api_requests_total{code="503"}', values: 0+9x90}
      - {series: 'holdfast_admission_duration_seconds_bucket{webhook="services",le="1.6384"}', values: 0x90}
      - {series: 'holdfast_admission_duration_seconds_bucket{webhook="services",le="+Inf"}', values: 0+9x90}
      - {series: 'holdfast_tunnel_connections_total{result="refused"}', values: 0+1x90}
      - {series: holdfast_machine_removal_halted, values: 1x90}
      - {series: 'holdfast_task_restarts_total{task="rollouts"}', values: 0+1x90}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 90m
        exp_samples:
          - {labels: '{alertname="HoldfastDown"}', value: 1}
          - {labels: '{alertname="HoldfastHasNoLeader"}', value: 1}
          - {labels: '{alertname="HoldfastCertificateExpires"}', value: 1}
          - {labels: '{alertname="HoldfastRevisionFailed"}', value: 1}
          - {labels: '{alertname="HoldfastPodsFail"}', value: 1}
          - {labels: '{alertname="HoldfastRolloutHalted"}', value: 1}
          - {labels: '{alertname="HoldfastRolloutBlocked"}', value: 1}
          - {labels: '{alertname="HoldfastPullsFail"}', value: 1}
          - {labels: '{alertname="HoldfastApiFails"}', value: 1}
          - {labels: '{alertname="HoldfastWebhookIsSlow"}', value: 1}
          - {labels: '{alertname="HoldfastAgentsAreRefused"}', value: 1}
          - {labels: '{alertname="HoldfastMachineRemovalHalted"}', value: 1}
          - {labels: '{alertname="HoldfastControllerRestarts"}', value: 1}
