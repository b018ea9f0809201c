# The gateway, as a static pod. Set the image, and copy this file to /etc/kubernetes/manifests on each control-plane host.
# For the kubelet port override, replace --socket with --port-record, and add the capability NET_ADMIN.
apiVersion: v1
kind: Pod
metadata:
  name: holdfast-gateway
  namespace: kube-system
  labels: {app.kubernetes.io/name: holdfast, app.kubernetes.io/component: gateway}
spec:
  hostNetwork: true
  priorityClassName: system-node-critical
  securityContext:
    # The kubeconfig and the socket's directory belong to root. The container drops all capabilities.
    runAsUser: 0
    seccompProfile: {type: RuntimeDefault}
    # SELinux lets no confined container use a hostPath volume.
    seLinuxOptions: {type: spc_t}
  containers:
    - name: gateway
      image: holdfast
      imagePullPolicy: IfNotPresent
      args:
        - gateway
        - --kubeconfig=/etc/kubernetes/holdfast-gateway.conf
        - --socket=/run/holdfast/gateway.sock
        - --metrics-address=127.0.0.1:10268
      livenessProbe:
        httpGet: {host: 127.0.0.1, path: /healthz, port: 10268}
        timeoutSeconds: 5
      resources:
        requests: {cpu: 50m, memory: 32Mi}
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL], add: []}
      volumeMounts:
        - {name: kubeconfig, mountPath: /etc/kubernetes/holdfast-gateway.conf, readOnly: true}
        - {name: socket, mountPath: /run/holdfast}
  volumes:
    - name: kubeconfig
      hostPath: {path: /etc/kubernetes/holdfast-gateway.conf, type: File}
    - name: socket
      hostPath: {path: /run/holdfast, type: DirectoryOrCreate}
