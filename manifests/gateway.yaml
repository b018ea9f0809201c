# The gateway, which runs on every cloud node. It redirects the connections that the node and its pods make to edge
# nodes into the tunnel, so that kubectl logs, metrics-server and Prometheus reach nodes behind NAT.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: holdfast-gateway
  namespace: holdfast-system
  labels: {app.kubernetes.io/name: holdfast, app.kubernetes.io/component: gateway}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: holdfast, app.kubernetes.io/component: gateway}
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: 25%}
  template:
    metadata:
      labels: {app.kubernetes.io/name: holdfast, app.kubernetes.io/component: gateway}
    spec:
      serviceAccountName: holdfast-gateway
      automountServiceAccountToken: true
      priorityClassName: system-node-critical
      enableServiceLinks: false
      hostNetwork: true
      dnsPolicy: Default
      nodeSelector: {kubernetes.io/os: linux}
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - {key: openyurt.io/is-edge-worker, operator: NotIn, values: ["true"]}
      tolerations: [{operator: Exists}]
      securityContext:
        # Only root is given the capability that the container adds.
        runAsUser: 0
        seccompProfile: {type: RuntimeDefault}
        # SELinux lets no confined container change the host's firewall.
        seLinuxOptions: {type: spc_t}
      containers:
        - name: gateway
          image: holdfast
          imagePullPolicy: IfNotPresent
          args: [gateway, --node=$(NODE_NAME), --node-ips=$(NODE_IPS), "--metrics-address=127.0.0.1:10271"]
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {apiVersion: v1, fieldPath: spec.nodeName}}}
            - {name: NODE_IPS, valueFrom: {fieldRef: {apiVersion: v1, fieldPath: status.podIPs}}}
          readinessProbe:
            httpGet: {host: 127.0.0.1, path: /readyz, port: 10271}
            periodSeconds: 2
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {host: 127.0.0.1, path: /healthz, port: 10271}
            timeoutSeconds: 5
          resources:
            requests: {cpu: 10m, memory: 24Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [NET_ADMIN]}
