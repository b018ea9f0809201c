apiVersion: v1
kind: Namespace
metadata:
  name: holdfast-system
  labels:
    app.kubernetes.io/name: holdfast
    # The agent needs the host's network and a folder on its disk.
    pod-security.kubernetes.io/enforce: privileged
---
# tunnel-address: where agents dial, as HOST:PORT, or several with commas.
# Without it they dial the NodePort of holdfast-tunnel on the oldest cloud nodes.
apiVersion: v1
kind: ConfigMap
metadata:
  name: holdfast-settings
  namespace: holdfast-system
  labels: {app.kubernetes.io/name: holdfast}
