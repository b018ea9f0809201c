# The DaemonSet that docs/tutorial.md uses.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: hello
  annotations:
    apps.openyurt.io/upgrade-strategy: ota
spec:
  updateStrategy:
    type: OnDelete
  selector:
    matchLabels: {app: hello}
  template:
    metadata:
      labels: {app: hello}
    spec:
      nodeSelector:
        openyurt.io/is-edge-worker: "true"
      containers:
        - name: main
          image: busybox:1.36
          command: [sh, -c, "echo hello from the edge; trap exit TERM; sleep 999999 & wait"]
