# Further Services beside docs/shop.yaml, one of each kind. Every node runs a pod "web", which answers with the node's
# name over HTTP, and with a fixed address for udp.test over DNS.
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: web}
spec:
  selector:
    matchLabels: {app: web}
  template:
    metadata:
      labels: {app: web}
    spec:
      tolerations: [{operator: Exists}]
      terminationGracePeriodSeconds: 1
      containers:
        - name: web
          image: lab.local/box:1
          command: [sh, -c, "echo $(NODE) >/tmp/index.html; exec httpd -f -p 8080 -h /tmp"]
          env: [{name: NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}]
          ports: [{name: http, containerPort: 8080}]
        - name: udp
          image: lab.local/coredns:lab
          args: [-conf, /config/Corefile]
          ports: [{name: udp, containerPort: 5353, protocol: UDP}]
          volumeMounts: [{name: config, mountPath: /config}]
      volumes: [{name: config, configMap: {name: udp}}]
---
apiVersion: v1
kind: ConfigMap
metadata: {name: udp}
data:
  Corefile: |
    .:5353 {
      hosts {
        192.0.2.1 udp.test
      }
    }
---
apiVersion: v1
kind: Service
metadata: {name: everywhere}
spec:
  selector: {app: web}
  ports: [{port: 80, targetPort: http}]
---
apiVersion: v1
kind: Service
metadata:
  name: in-site
  annotations: {holdfast.dev/topology: site}
spec:
  type: NodePort
  selector: {app: web}
  ports:
    - {name: http, port: 80, targetPort: http, nodePort: 30080}
    - {name: udp, port: 53, targetPort: udp, protocol: UDP}
---
apiVersion: v1
kind: Service
metadata: {name: on-node}
spec:
  internalTrafficPolicy: Local
  selector: {app: web}
  ports: [{port: 80, targetPort: http}]
---
apiVersion: v1
kind: Service
metadata: {name: headless}
spec:
  clusterIP: None
  selector: {app: db}
---
# It is on the host's network, and reads the API with client-go.
apiVersion: v1
kind: Pod
metadata:
  name: reader
  labels: {holdfast.dev/offline-api: "true"}
spec:
  nodeName: s1-1
  hostNetwork: true
  dnsPolicy: ClusterFirstWithHostNet
  terminationGracePeriodSeconds: 1
  containers:
    - name: reader
      image: lab.local/kubectl:1
      command: [sh, -c, "trap exit TERM; until kubectl get configmaps -o name >/tmp/list; do sleep 1; done; sleep 999999 & wait"]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: reader}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: view}
subjects: [{kind: ServiceAccount, name: default}]
