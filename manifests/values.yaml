# Most values match a flag of `holdfast install`, and docs/install.md explains them. settings-map.yaml says which
# objects each one changes.

# Holdfast's container image. Required.
image: ""
# A Secret in holdfast-system with the credentials for that image's registry.
imagePullSecret: ""
# Runs a gateway on each cloud node, through which kubectl logs and Prometheus reach edge nodes.
gateway: true
# The number of servers.
replicas: 2
# The address that agents connect to, as HOST:PORT. Separate several with commas. By default agents use the tunnel
# Service's load balancer, or else its NodePort on the oldest cloud nodes.
tunnelAddress: ""
# The Service holdfast-tunnel, which agents connect to.
tunnelService:
  # NodePort, LoadBalancer or ClusterIP. The default is NodePort.
  type: ""
  # For example, those that configure your cloud's load balancer.
  annotations: {}
# A Secret in holdfast-system with tls.crt, tls.key and ca.crt, to use instead of Holdfast's own CA.
tlsSecret: ""
# Ports on edge nodes, besides the kubelet's, that cloud nodes may reach through the tunnel.
allowPorts: []
# Turns on the kubelet port override, for a kube-apiserver whose flags cannot be changed.
portRecord: false
# How long a deleted Service can get its NodePorts back, such as 30m. "0" turns this off. The default is 10m.
nodePortMemory: ""
# The memory limit of each server, such as 1Gi. The default is 512Mi.
serverMemoryLimit: ""
# The names of the only nodes that the servers may run on.
serverNodes: []
# Runs the servers and the gateways only on nodes with the label that `holdfast convert` gives to cloud nodes.
pinned: false

# Deletes Nodes whose machine no longer exists.
machines:
  # "aws", or the URL of an inventory service.
  provider: ""
  # The prefix of the providerIDs that the inventory is responsible for, such as metal://.
  idPrefix: ""
  # Only reports which Nodes would be deleted.
  dryRun: false

monitoring:
  # Adds a ServiceMonitor and a PrometheusRule for the Prometheus Operator, and a ConfigMap with the Grafana dashboard.
  enabled: false
  # The labels by which your Prometheus selects the ServiceMonitor and the PrometheusRule.
  labels: {}
