apiVersion: apps/v1
kind: Deployment
metadata:
  name: holdfast-convert
  namespace: holdfast-system
  labels: {app.kubernetes.io/name: holdfast, app.kubernetes.io/component: convert}
spec:
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: holdfast, app.kubernetes.io/component: convert}
  template:
    metadata:
      labels: {app.kubernetes.io/name: holdfast, app.kubernetes.io/component: convert}
    spec:
      serviceAccountName: holdfast-convert
      enableServiceLinks: false
      # Its token must never be on a machine that can be stolen.
      nodeSelector: {kubernetes.io/os: linux, node-restriction.kubernetes.io/holdfast-cloud: "true"}
      tolerations:
        - {key: node-role.kubernetes.io/control-plane, operator: Exists, effect: NoSchedule}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: convert
          image: holdfast
          imagePullPolicy: IfNotPresent
          # Append further flags of `holdfast convert`, such as --offline-reboot.
          args: [convert, --watch, --yes, --edge-node-selector=openyurt.io/is-edge-worker=true]
          resources:
            requests: {cpu: 10m, memory: 32Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
