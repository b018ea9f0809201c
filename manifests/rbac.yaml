apiVersion: v1
kind: ServiceAccount
metadata:
  name: holdfast-server
  namespace: holdfast-system
  labels: {app.kubernetes.io/name: holdfast}
---
# It has no rights. Its token only tells a server which node an agent is on.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: holdfast-agent
  namespace: holdfast-system
  labels: {app.kubernetes.io/name: holdfast}
automountServiceAccountToken: false
---
# policies.yaml narrows every write to pods, nodes and DaemonSets further than RBAC can.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: holdfast-server
  labels: {app.kubernetes.io/name: holdfast}
rules:
  # Create: the pods that pull images. Delete: those, and the pod that is upgraded. Patch: autonomy's tolerations.
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch, create, patch, delete]}
  # The upgrade's state.
  - {apiGroups: [""], resources: [pods/status], verbs: [patch]}
  # Which nodes are edge nodes, and which are ready.
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch]}
  # Suspensions, and the port record.
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
  # Addresses that no edge node may claim, the tunnel's NodePort, and the ports that a Service gives up.
  - {apiGroups: [""], resources: [services], verbs: [get, list, watch]}
  # What happened to a pod, a rollout or a node.
  - {apiGroups: [""], resources: [events], verbs: [create]}
  # The strategy and the template.
  - {apiGroups: [apps], resources: [daemonsets], verbs: [get, list, watch]}
  # The RolledOut condition.
  - {apiGroups: [apps], resources: [daemonsets/status], verbs: [patch]}
  # The newest revision.
  - {apiGroups: [apps], resources: [controllerrevisions], verbs: [list]}
  # Agents' tokens, and callers' rights.
  - {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
  - {apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create]}
  # Each caBundle.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
    resourceNames: [holdfast]
    verbs: [list, watch, patch]
  - {apiGroups: [apiregistration.k8s.io], resources: [apiservices], resourceNames: [v1.holdfast.dev], verbs: [list, watch, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: holdfast-server
  labels: {app.kubernetes.io/name: holdfast}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: holdfast-server}
subjects: [{kind: ServiceAccount, name: holdfast-server, namespace: holdfast-system}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: holdfast-server
  namespace: holdfast-system
  labels: {app.kubernetes.io/name: holdfast}
rules:
  # The CA. RBAC cannot limit a create by name.
  - {apiGroups: [""], resources: [secrets], verbs: [create]}
  - {apiGroups: [""], resources: [secrets], resourceNames: [holdfast-ca], verbs: [get, list, watch, update]}
  # A dry run tells whether a NodePort is free. policies.yaml allows nothing else.
  - {apiGroups: [""], resources: [services], verbs: [create]}
  # The settings, what agents need to dial, the tunnel ports, remembered NodePorts, and each rollout's ledger.
  - {apiGroups: [""], resources: [configmaps], verbs: [get, list, watch, create, update, patch, delete]}
  # The leader, and how replicas find each other.
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list, watch, create, patch, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: holdfast-server
  namespace: holdfast-system
  labels: {app.kubernetes.io/name: holdfast}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: holdfast-server}
subjects: [{kind: ServiceAccount, name: holdfast-server, namespace: holdfast-system}]
---
# Heartbeats, which prove that an upgraded node is still there.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: holdfast-server
  namespace: kube-node-lease
  labels: {app.kubernetes.io/name: holdfast}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: holdfast-server
  namespace: kube-node-lease
  labels: {app.kubernetes.io/name: holdfast}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: holdfast-server}
subjects: [{kind: ServiceAccount, name: holdfast-server, namespace: holdfast-system}]
---
# The CAs of kube-apiserver's front proxy and of kubelets.
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: holdfast-server
  namespace: kube-system
  labels: {app.kubernetes.io/name: holdfast}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: extension-apiserver-authentication-reader}
subjects: [{kind: ServiceAccount, name: holdfast-server, namespace: holdfast-system}]
