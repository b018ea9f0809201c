# The servers, which run on cloud nodes. kube-apiserver calls them through the Service holdfast, and agents connect
# through the Service holdfast-tunnel.
apiVersion: v1
kind: Service
metadata:
  name: holdfast
  namespace: holdfast-system
  labels: {app.kubernetes.io/name: holdfast, app.kubernetes.io/component: server}
spec:
  selector: {app.kubernetes.io/name: holdfast, app.kubernetes.io/component: server}
  ports:
    - {name: https, port: 8443, protocol: TCP}
    - {name: metrics, port: 8080, protocol: TCP}
---
apiVersion: v1
kind: Service
metadata:
  name: holdfast-tunnel
  namespace: holdfast-system
  labels: {app.kubernetes.io/name: holdfast}
spec:
  type: NodePort
  selector: {app.kubernetes.io/name: holdfast, app.kubernetes.io/component: server}
  ports:
    - {name: tunnel, port: 8132, protocol: TCP}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: holdfast-server
  namespace: holdfast-system
  labels: {app.kubernetes.io/name: holdfast, app.kubernetes.io/component: server}
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {app.kubernetes.io/name: holdfast, app.kubernetes.io/component: server}
  template:
    metadata:
      labels: {app.kubernetes.io/name: holdfast, app.kubernetes.io/component: server}
    spec:
      serviceAccountName: holdfast-server
      priorityClassName: system-cluster-critical
      enableServiceLinks: false
      nodeSelector: {kubernetes.io/os: linux}
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - {key: openyurt.io/is-edge-worker, operator: NotIn, values: ["true"]}
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: {app.kubernetes.io/name: holdfast, app.kubernetes.io/component: server}
      # In a small cluster the control plane may be the only cloud node.
      tolerations:
        - {key: node-role.kubernetes.io/control-plane, operator: Exists, effect: NoSchedule}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: server
          image: holdfast
          imagePullPolicy: IfNotPresent
          args: [server]
          env:
            - {name: POD_NAME, valueFrom: {fieldRef: {apiVersion: v1, fieldPath: metadata.name}}}
            - {name: POD_IP, valueFrom: {fieldRef: {apiVersion: v1, fieldPath: status.podIP}}}
          ports:
            - {name: https, containerPort: 8443, protocol: TCP}
            - {name: tunnel, containerPort: 8132, protocol: TCP}
            - {name: metrics, containerPort: 8080, protocol: TCP}
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 1
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
          resources:
            requests: {cpu: 50m, memory: 64Mi}
            # docs/install.md says what this has room for, and when to raise it.
            limits: {memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: holdfast-server
  namespace: holdfast-system
  labels: {app.kubernetes.io/name: holdfast}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: holdfast, app.kubernetes.io/component: server}
