# The agent, which runs on every edge node and keeps a tunnel open to a server.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: holdfast-agent
  namespace: holdfast-system
  labels: {app.kubernetes.io/name: holdfast, app.kubernetes.io/component: agent}
  # Holdfast upgrades its own agents, so an offline node does not block the rollout, and a broken revision stops
  # after the first batch.
  annotations: {apps.openyurt.io/upgrade-strategy: auto}
spec:
  updateStrategy: {type: OnDelete}
  selector:
    matchLabels: {app.kubernetes.io/name: holdfast, app.kubernetes.io/component: agent}
  template:
    metadata:
      labels: {app.kubernetes.io/name: holdfast, app.kubernetes.io/component: agent}
    spec:
      serviceAccountName: holdfast-agent
      automountServiceAccountToken: false
      priorityClassName: system-node-critical
      enableServiceLinks: false
      hostNetwork: true
      dnsPolicy: Default
      nodeSelector: {kubernetes.io/os: linux, openyurt.io/is-edge-worker: "true"}
      tolerations: [{operator: Exists}]
      securityContext:
        # The state directory on the host belongs to root. The container drops all capabilities.
        runAsUser: 0
        seccompProfile: {type: RuntimeDefault}
        # SELinux lets no confined container write to a hostPath volume.
        seLinuxOptions: {type: spc_t}
      containers:
        - name: agent
          image: holdfast
          imagePullPolicy: IfNotPresent
          args: [agent]
          env:
            - {name: NODE_IP, valueFrom: {fieldRef: {apiVersion: v1, fieldPath: status.hostIP}}}
            # Otherwise glibc keeps free memory apart for each thread.
            - {name: MALLOC_ARENA_MAX, value: "1"}
          # An agent is ready only while it is connected, so a revision that cannot connect is never verified.
          readinessProbe:
            httpGet: {host: 127.0.0.1, path: /readyz, port: 10267}
            periodSeconds: 2
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {host: 127.0.0.1, path: /healthz, port: 10267}
            timeoutSeconds: 5
          resources:
            requests: {cpu: 10m, memory: 16Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: state, mountPath: /var/lib/holdfast}
            - {name: connection, mountPath: /etc/holdfast/connection, readOnly: true}
            - {name: credential, mountPath: /etc/holdfast/credential, readOnly: true}
      volumes:
        - name: state
          hostPath: {path: /var/lib/holdfast, type: DirectoryOrCreate}
        - name: connection
          configMap: {name: holdfast-connection}
        - name: credential
          projected:
            sources:
              # The kubelet renews a token once its own clock says that the token is a day old. With a lifetime of seven
              # days, that clock may be almost six days behind. The token also ends with its pod.
              - serviceAccountToken: {path: token, audience: holdfast.dev/tunnel, expirationSeconds: 604800}
