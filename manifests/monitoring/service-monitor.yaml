apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: holdfast
  namespace: holdfast-system
  labels: {app.kubernetes.io/name: holdfast}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: holdfast, app.kubernetes.io/component: server}
  endpoints:
    # A rollout's label "namespace" is its DaemonSet's.
    - {port: metrics, honorLabels: true}
