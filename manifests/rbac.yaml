# The service accounts of the servers and the agents, and the servers' permissions, with the reason for each rule.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: holdfast-server
  namespace: holdfast-system
  labels: {app.kubernetes.io/name: holdfast}
---
# This account has no permissions. Its token only tells a server which node an agent runs on.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: holdfast-agent
  namespace: holdfast-system
  labels: {app.kubernetes.io/name: holdfast}
automountServiceAccountToken: false
---
# The files in policies/ restrict every write to pods, Nodes and DaemonSets further than RBAC can.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: holdfast-server
  labels: {app.kubernetes.io/name: holdfast}
rules:
  # Create the pods that pull images. Delete those pods, and pods that are being upgraded. Patch the tolerations of pods
  # on autonomous nodes.
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch, create, patch, delete]}
  # Record a pod's upgrade state.
  - {apiGroups: [""], resources: [pods/status], verbs: [patch]}
  # See which nodes are edge nodes, and which are ready.
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch]}
  # Record suspensions and the kubelet port override.
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
  # Read the addresses that no edge node may claim, the tunnel's NodePort, and the NodePorts that a Service releases.
  - {apiGroups: [""], resources: [services], verbs: [get, list, watch]}
  # Tell a node when the endpoints of a site-local Service have changed in its site.
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
  # Report what happened to a pod, a rollout or a node.
  - {apiGroups: [""], resources: [events], verbs: [create]}
  # Read the upgrade strategy and the pod template.
  - {apiGroups: [apps], resources: [daemonsets], verbs: [get, list, watch]}
  # Write the RolledOut condition.
  - {apiGroups: [apps], resources: [daemonsets/status], verbs: [patch]}
  # Read a DaemonSet's revisions.
  - {apiGroups: [apps], resources: [controllerrevisions], verbs: [list]}
  # Find out with a dry run whether a ConfigMap or a Secret that an old revision needs still exists, without being able to
  # read it. A policy denies any other create.
  - {apiGroups: [""], resources: [configmaps, secrets], verbs: [create]}
  # Authenticate agents' tokens, and authorize API callers.
  - {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
  - {apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create]}
  # Write the caBundle of the webhooks and the APIService. A policy denies any other change.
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
  # Store the CA. RBAC cannot restrict create to one name, so a policy does.
  - {apiGroups: [""], resources: [secrets], verbs: [create]}
  - {apiGroups: [""], resources: [secrets], resourceNames: [holdfast-ca], verbs: [get, list, watch, update]}
  # Check with a dry run whether a NodePort is free. A policy denies any other create.
  - {apiGroups: [""], resources: [services], verbs: [create]}
  # Read the settings, which a policy keeps the servers from changing. Store the agents' connection details, the tunnel
  # ports, released NodePorts, node records, rollout state and pod templates.
  - {apiGroups: [""], resources: [configmaps], verbs: [get, list, watch, create, update, patch, delete]}
  # Elect the leader, and let replicas discover each other.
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
# Read node heartbeats, to verify that an upgraded node is still online.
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
# Read the CAs of kube-apiserver's front proxy and of kubelet client certificates.
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: holdfast-server
  namespace: kube-system
  labels: {app.kubernetes.io/name: holdfast}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: extension-apiserver-authentication-reader}
subjects: [{kind: ServiceAccount, name: holdfast-server, namespace: holdfast-system}]
