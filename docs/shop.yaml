# A Deployment whose pods start only with their ConfigMap, Secret and token. hack/demo --offline-reboot uses it.
apiVersion: v1
kind: ConfigMap
metadata: {name: shop}
data: {prices: "tea 2.50"}
---
apiVersion: v1
kind: Secret
metadata: {name: shop}
stringData: {PIN: "1234"}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: shop}
spec:
  replicas: 2
  selector:
    matchLabels: {app: shop}
  template:
    metadata:
      labels: {app: shop}
    spec:
      nodeSelector: {openyurt.io/is-edge-worker: "true"}
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - {topologyKey: kubernetes.io/hostname, labelSelector: {matchLabels: {app: shop}}}
      containers:
        - name: shop
          image: lab.local/box:1
          command: [sh, -ec, 'test -s /config/prices -a -n "$PIN" -a -s /var/run/secrets/kubernetes.io/serviceaccount/token; sleep 999999']
          envFrom: [{secretRef: {name: shop}}]
          volumeMounts: [{name: config, mountPath: /config}]
      volumes: [{name: config, configMap: {name: shop}}]
