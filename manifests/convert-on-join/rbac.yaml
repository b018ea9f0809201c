# This account can start a privileged pod on any node, so it is as powerful as a cluster administrator.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: holdfast-convert
  namespace: holdfast-system
  labels: {app.kubernetes.io/name: holdfast}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: holdfast-convert
  labels: {app.kubernetes.io/name: holdfast}
rules:
  # Find the nodes that join, and label them.
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch, patch]}
  # Work out what a conversion does to the workloads, and look for OpenYurt's controllers.
  - {apiGroups: [""], resources: [pods, services], verbs: [list]}
  - {apiGroups: [apps], resources: [daemonsets, deployments], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: holdfast-convert
  labels: {app.kubernetes.io/name: holdfast}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: holdfast-convert}
subjects: [{kind: ServiceAccount, name: holdfast-convert, namespace: holdfast-system}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: holdfast-convert
  namespace: holdfast-system
  labels: {app.kubernetes.io/name: holdfast}
rules:
  # Read the installation's settings.
  - {apiGroups: [""], resources: [configmaps, services], verbs: [get]}
  - {apiGroups: [apps], resources: [daemonsets, deployments], verbs: [get]}
  # Take the lock, and run the node setup Jobs.
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, create, patch]}
  - {apiGroups: [batch], resources: [jobs], verbs: [create, list, delete, deletecollection]}
  - {apiGroups: [""], resources: [pods], verbs: [delete]}
  # Pass an HTTP proxy's password to those Jobs.
  - {apiGroups: [""], resources: [secrets], resourceNames: [holdfast-node-setup], verbs: [create, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: holdfast-convert
  namespace: holdfast-system
  labels: {app.kubernetes.io/name: holdfast}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: holdfast-convert}
subjects: [{kind: ServiceAccount, name: holdfast-convert, namespace: holdfast-system}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: holdfast-convert
  namespace: kube-system
  labels: {app.kubernetes.io/name: holdfast}
rules:
  # Run CoreDNS on the nodes that get --offline-reboot.
  - {apiGroups: [apps], resources: [daemonsets], resourceNames: [holdfast-dns], verbs: [get, create, patch, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: holdfast-convert
  namespace: kube-system
  labels: {app.kubernetes.io/name: holdfast}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: holdfast-convert}
subjects: [{kind: ServiceAccount, name: holdfast-convert, namespace: holdfast-system}]
