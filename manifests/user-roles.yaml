# Roles for users of Holdfast's API. They aggregate into the built-in roles view, edit and admin.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: holdfast-view
  labels:
    app.kubernetes.io/name: holdfast
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - {apiGroups: [holdfast.dev], resources: [pods], verbs: [get, list, watch]}
  - {apiGroups: [holdfast.dev], resources: [pods/upgrade, rollouthistories], verbs: [get]}
  - {apiGroups: [holdfast.dev], resources: [sessions], verbs: [get, list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: holdfast-edit
  labels:
    app.kubernetes.io/name: holdfast
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
rules:
  - {apiGroups: [holdfast.dev], resources: [pods], verbs: [get, list, watch]}
  - {apiGroups: [holdfast.dev], resources: [pods/upgrade], verbs: [get, create, patch, update]}
  - {apiGroups: [holdfast.dev], resources: [rollouthistories], verbs: [get]}
  - {apiGroups: [holdfast.dev], resources: [pods/rollback, pods/suspend, pods/resume], verbs: [create]}
---
# Allows forced upgrades and rollbacks, which skip the node's approval.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: holdfast-force
  labels:
    app.kubernetes.io/name: holdfast
    rbac.authorization.k8s.io/aggregate-to-admin: "true"
rules:
  - {apiGroups: [holdfast.dev], resources: [pods/upgrade, pods/rollback], verbs: [force]}
