# Most are a flag of `holdfast install`; docs/install.md explains them.
image: ""
replicas: 2
# HOST:PORT, or several with commas.
tunnelAddress: ""
tlsSecret: ""
allowPorts: []
portRecord: false
# Such as 30m; "0" for none. By default 10m.
nodePortMemory: ""
serverNodes: []
# Run the servers only on nodes with the label that `holdfast convert` gives to cloud nodes.
pinned: false
machines:
  # aws, or an inventory's URL.
  provider: ""
  idPrefix: ""
  dryRun: false
monitoring:
  # A ServiceMonitor and a PrometheusRule, for the Prometheus Operator, and a ConfigMap with the Grafana dashboard.
  enabled: false
  # Those by which your Prometheus selects them.
  labels: {}
