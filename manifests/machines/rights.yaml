apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: holdfast-machines
  labels: {app.kubernetes.io/name: holdfast}
rules:
  # Patch: the shutdown taint. policies.yaml allows no other change, and no deletion of a Node that is ready.
  - {apiGroups: [""], resources: [nodes], verbs: [patch, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: holdfast-machines
  labels: {app.kubernetes.io/name: holdfast}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: holdfast-machines}
subjects: [{kind: ServiceAccount, name: holdfast-server, namespace: holdfast-system}]
