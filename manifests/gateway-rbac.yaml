# The gateway's permissions. It runs under this service account or, as a static pod, with a kubeconfig for the user
# holdfast:gateway. Either way, a token of the service account tells a server that the caller is a gateway.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: holdfast-gateway
  namespace: holdfast-system
  labels: {app.kubernetes.io/name: holdfast}
automountServiceAccountToken: false
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: holdfast-gateway
  labels: {app.kubernetes.io/name: holdfast}
rules:
  # Find out which node, pod or Service an address belongs to.
  - {apiGroups: [""], resources: [nodes, pods, services], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: holdfast-gateway
  labels: {app.kubernetes.io/name: holdfast}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: holdfast-gateway}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: User, name: "holdfast:gateway"}
  - {kind: ServiceAccount, name: holdfast-gateway, namespace: holdfast-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: holdfast-gateway
  namespace: holdfast-system
  labels: {app.kubernetes.io/name: holdfast}
rules:
  # Discover the server replicas, read their CA, and get a token to authenticate to them.
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [list, watch]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [holdfast-connection], verbs: [get]}
  - {apiGroups: [""], resources: [serviceaccounts/token], resourceNames: [holdfast-gateway], verbs: [create]}
  # Read which of the edge nodes' addresses may be redirected.
  - {apiGroups: [""], resources: [configmaps], resourceNames: [holdfast-edge-addresses], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: holdfast-gateway
  namespace: holdfast-system
  labels: {app.kubernetes.io/name: holdfast}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: holdfast-gateway}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: User, name: "holdfast:gateway"}
  - {kind: ServiceAccount, name: holdfast-gateway, namespace: holdfast-system}
