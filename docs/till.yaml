# A DaemonSet that is upgraded node by node, when somebody asks. hack/demo uses it.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: till
  annotations:
    apps.openyurt.io/upgrade-strategy: ota
spec:
  updateStrategy: {type: OnDelete}
  selector:
    matchLabels: {app: till}
  template:
    metadata:
      labels:
        app: till
        holdfast.dev/pin-revision: "true"
    spec:
      nodeSelector: {openyurt.io/is-edge-worker: "true"}
      containers:
        - {name: main, image: "lab.local/box:1"}
