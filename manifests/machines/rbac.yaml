# Lets the servers taint Nodes whose machine is shut down, and delete Nodes whose machine no longer exists.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: holdfast-machines
  labels: {app.kubernetes.io/name: holdfast}
rules:
  # patch sets the shutdown taint. A policy denies any other change, and the deletion of a Node that is ready.
  - {apiGroups: [""], resources: [nodes], verbs: [patch, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: holdfast-machines
  labels: {app.kubernetes.io/name: holdfast}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: holdfast-machines}
subjects: [{kind: ServiceAccount, name: holdfast-server, namespace: holdfast-system}]
