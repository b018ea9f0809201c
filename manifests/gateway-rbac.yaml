# The gateway runs from a kubeconfig for the user holdfast:gateway.
# This account has no rights. Its token only tells a server that the caller is a gateway.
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
  # Who has which address.
  - {apiGroups: [""], resources: [nodes, pods, services], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: holdfast-gateway
  labels: {app.kubernetes.io/name: holdfast}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: holdfast-gateway}
subjects: [{apiGroup: rbac.authorization.k8s.io, kind: User, name: "holdfast:gateway"}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: holdfast-gateway
  namespace: holdfast-system
  labels: {app.kubernetes.io/name: holdfast}
rules:
  # Where the replicas are, their CA, and a token to show them.
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [list, watch]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [holdfast-connection], verbs: [get]}
  - {apiGroups: [""], resources: [serviceaccounts/token], resourceNames: [holdfast-gateway], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: holdfast-gateway
  namespace: holdfast-system
  labels: {app.kubernetes.io/name: holdfast}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: holdfast-gateway}
subjects: [{apiGroup: rbac.authorization.k8s.io, kind: User, name: "holdfast:gateway"}]
