# A shop of two nodes, which hack/demo --offline-reboot uses. The till on s1-1 looks the Service db up in DNS, and asks
# the pod on s1-2 for a price, five times a second. Neither knows about Holdfast.
apiVersion: v1
kind: ConfigMap
metadata: {name: prices}
data: {tea: "tea 2.50"}
---
apiVersion: v1
kind: Service
metadata: {name: db}
spec:
  selector: {app: db}
  ports: [{port: 80, targetPort: http}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: db}
spec:
  selector:
    matchLabels: {app: db}
  template:
    metadata:
      labels: {app: db}
    spec:
      nodeSelector: {kubernetes.io/hostname: s1-2}
      terminationGracePeriodSeconds: 1
      containers:
        - name: db
          image: lab.local/box:1
          command: [httpd, -f, -p, "8080", -h, /prices]
          ports: [{name: http, containerPort: 8080}]
          readinessProbe:
            exec: {command: [test, "!", -e, /tmp/closed]}
            periodSeconds: 1
            failureThreshold: 1
          volumeMounts: [{name: prices, mountPath: /prices}]
      volumes: [{name: prices, configMap: {name: prices}}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: till}
spec:
  selector:
    matchLabels: {app: till}
  template:
    metadata:
      labels: {app: till}
    spec:
      nodeSelector: {kubernetes.io/hostname: s1-1}
      terminationGracePeriodSeconds: 1
      containers:
        - name: till
          image: lab.local/box:1
          command:
            - sh
            - -c
            - |
              while sleep 0.2; do
                if price=$(timeout 3 wget -qO- http://db/tea 2>&1); then echo "sold $price"; else echo "failed $price"; fi
              done
