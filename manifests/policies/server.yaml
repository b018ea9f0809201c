# Admission policies that restrict the servers further than RBAC can. server-pods.yaml has those for creating and deleting
# pods.
#
# Limits what the servers change in an object's metadata and status. A write to the status subresource can change labels
# and annotations too, so RBAC alone is not enough.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: holdfast-server-status
  labels: {app.kubernetes.io/name: holdfast}
spec:
  matchConstraints:
    matchPolicy: Equivalent
    namespaceSelector: {}
    objectSelector: {}
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods, pods/status, nodes, nodes/status], scope: "*"}
      - {apiGroups: [apps], apiVersions: [v1], operations: [UPDATE], resources: [daemonsets/status], scope: "*"}
  matchConditions:
    - {name: server, expression: "request.userInfo.username == 'system:serviceaccount:holdfast-system:holdfast-server'"}
  variables:
    - {name: now, expression: "object.metadata.?annotations.orValue({})"}
    - {name: was, expression: "oldObject.metadata.?annotations.orValue({})"}
    - {name: ours, expression: "['PodNeedUpgrade', 'PodImageReady', 'RolledOut']"}
    # A node that is no longer an edge node may still need its kubelet port restored. The servers cannot put that
    # annotation on any other node.
    - name: overridable
      expression: >-
        object.metadata.?labels[?'openyurt.io/is-edge-worker'].orValue('') == 'true' || 'holdfast.dev/kubelet-port' in variables.was
    - name: annotations
      expression: >-
        request.resource.resource == 'pods' ?
          ['holdfast.dev/upgrade-request', 'holdfast.dev/upgrade-target', 'holdfast.dev/own-tolerations'] :
        request.resource.resource != 'nodes' ? [] :
        variables.overridable ? ['holdfast.dev/suspended', 'holdfast.dev/kubelet-port'] : ['holdfast.dev/suspended']
    - name: open
      expression: "request.resource.resource == 'nodes' && variables.overridable ? ['conditions', 'daemonEndpoints'] : ['conditions']"
  validations:
    - expression: >-
        object.metadata.?labels.orValue({}) == oldObject.metadata.?labels.orValue({}) &&
        object.metadata.?finalizers.orValue([]) == oldObject.metadata.?finalizers.orValue([]) &&
        object.metadata.?ownerReferences.orValue([]) == oldObject.metadata.?ownerReferences.orValue([]) &&
        variables.now.all(k, k in variables.annotations || (k in variables.was && variables.was[k] == variables.now[k])) &&
        variables.was.all(k, k in variables.annotations || k in variables.now)
      message: of an object's metadata, Holdfast may change only its own annotations for upgrades, autonomy and the kubelet port
      reason: Forbidden
    - expression: >-
        dyn(object.status).all(k, k in variables.open || (k in dyn(oldObject.status) && dyn(object.status)[k] == dyn(oldObject.status)[k])) &&
        dyn(oldObject.status).all(k, k in variables.open || k in dyn(object.status)) &&
        object.status.?conditions.orValue([]).filter(c, !(c.type in variables.ours)) ==
        oldObject.status.?conditions.orValue([]).filter(c, !(c.type in variables.ours))
      message: of an object's status, Holdfast may change only its own conditions and an edge kubelet's port
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: holdfast-server-status
  labels: {app.kubernetes.io/name: holdfast}
spec: {policyName: holdfast-server-status, validationActions: [Deny]}
---
# Limits what the servers change in the spec of a pod or a Node, and which Nodes they delete.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: holdfast-server-specs
  labels: {app.kubernetes.io/name: holdfast}
spec:
  matchConstraints:
    matchPolicy: Equivalent
    namespaceSelector: {}
    objectSelector: {}
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods], scope: "*"}
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE, DELETE], resources: [nodes], scope: "*"}
  matchConditions:
    - {name: server, expression: "request.userInfo.username == 'system:serviceaccount:holdfast-system:holdfast-server'"}
  variables:
    - {name: now, expression: "dyn(object.spec)"}
    - {name: was, expression: "dyn(oldObject.spec)"}
    - {name: lists, expression: "['tolerations', 'taints']"}
    - name: ours
      expression: >-
        request.resource.resource == 'pods' ? ['node.kubernetes.io/not-ready', 'node.kubernetes.io/unreachable']
          : ['node.cloudprovider.kubernetes.io/shutdown']
  validations:
    - expression: >-
        request.operation != 'UPDATE' || (
          variables.now.all(k, k in variables.lists || (k in variables.was && variables.now[k] == variables.was[k])) &&
          variables.was.all(k, k in variables.lists || k in variables.now) &&
          variables.lists.all(k,
            (k in variables.now ? variables.now[k].filter(t, !(t.?key.orValue('') in variables.ours)) : []) ==
            (k in variables.was ? variables.was[k].filter(t, !(t.?key.orValue('') in variables.ours)) : [])))
      message: of a spec, Holdfast may change only how long a pod tolerates an offline node, and the shutdown taint
      reason: Forbidden
    - expression: >-
        request.operation != 'DELETE' || !oldObject.status.?conditions.orValue([]).exists(c, c.type == 'Ready' && c.status == 'True')
      message: Holdfast may not delete a Node that is ready
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: holdfast-server-specs
  labels: {app.kubernetes.io/name: holdfast}
spec: {policyName: holdfast-server-specs, validationActions: [Deny]}
---
# The servers may create Services only as dry runs, because a real one could intercept traffic through externalIPs.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: holdfast-server-services
  labels: {app.kubernetes.io/name: holdfast}
spec:
  matchConstraints:
    matchPolicy: Equivalent
    namespaceSelector: {}
    objectSelector: {}
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [services], scope: "*"}
  matchConditions:
    - {name: server, expression: "request.userInfo.username == 'system:serviceaccount:holdfast-system:holdfast-server'"}
  validations:
    - {expression: request.dryRun, message: Holdfast may create a Service only as a dry run, reason: Forbidden}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: holdfast-server-services
  labels: {app.kubernetes.io/name: holdfast}
spec: {policyName: holdfast-server-services, validationActions: [Deny]}
---
# The servers may change only the caBundle of their webhooks and their APIService. Otherwise they could have Secrets sent
# to a webhook, or point the API at another Service.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: holdfast-server-ca-bundles
  labels: {app.kubernetes.io/name: holdfast}
spec:
  matchConstraints:
    matchPolicy: Equivalent
    namespaceSelector: {}
    objectSelector: {}
    resourceRules:
      - apiGroups: [admissionregistration.k8s.io]
        apiVersions: [v1]
        operations: [CREATE, UPDATE]
        resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
        scope: "*"
      - {apiGroups: [apiregistration.k8s.io], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [apiservices], scope: "*"}
  matchConditions:
    - {name: server, expression: "request.userInfo.username == 'system:serviceaccount:holdfast-system:holdfast-server'"}
  variables:
    - {name: now, expression: "dyn(object).?webhooks.orValue([])"}
    - {name: was, expression: "dyn(oldObject).?webhooks.orValue([])"}
    # Each part of the object, as it is and as it was.
    - name: pairs
      expression: >-
        [[dyn(object).metadata, dyn(oldObject).metadata], [dyn(object).?spec.orValue({}), dyn(oldObject).?spec.orValue({})]] +
        variables.now.map(w, [w, variables.was.filter(old, old.name == w.name)[0]]) +
        variables.now.map(w, [w.clientConfig, variables.was.filter(old, old.name == w.name)[0].clientConfig])
    # Each clientConfig is compared as a part of its own, and kube-apiserver maintains the last three.
    - {name: free, expression: "['caBundle', 'clientConfig', 'generation', 'managedFields', 'resourceVersion']"}
  validations:
    - expression: >-
        request.operation == 'UPDATE' && variables.now.map(w, w.name) == variables.was.map(w, w.name) &&
        variables.pairs.all(pair,
          pair[0].all(k, k in variables.free || (k in pair[1] && pair[0][k] == pair[1][k])) &&
          pair[1].all(k, k in variables.free || k in pair[0]))
      message: of its webhooks and its APIService, Holdfast may change only the caBundle
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: holdfast-server-ca-bundles
  labels: {app.kubernetes.io/name: holdfast}
spec: {policyName: holdfast-server-ca-bundles, validationActions: [Deny]}
---
# Limits what the servers store in their own namespace. A Secret of another type could be filled with a service account's
# token, and `holdfast install` trusts the settings. In other namespaces they may only make a dry run of creating an empty
# object, which tells them whether its name is taken.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: holdfast-server-state
  labels: {app.kubernetes.io/name: holdfast}
spec:
  matchConstraints:
    matchPolicy: Equivalent
    namespaceSelector: {}
    objectSelector: {}
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE, UPDATE, DELETE], resources: [secrets, configmaps], scope: "*"}
  matchConditions:
    - {name: server, expression: "request.userInfo.username == 'system:serviceaccount:holdfast-system:holdfast-server'"}
  variables:
    - {name: name, expression: "request.operation == 'DELETE' ? oldObject.metadata.name : object.metadata.name"}
    - name: isTrial
      expression: >-
        request.operation == 'CREATE' && request.dryRun && object.metadata.?annotations[?'holdfast.dev/trial'].hasValue() &&
        !has(object.data) && dyn(object).?type.orValue('Opaque') == 'Opaque'
  validations:
    - expression: variables.isTrial || request.resource.resource != 'secrets' || (request.namespace == 'holdfast-system' && variables.name == 'holdfast-ca' && object.type == 'Opaque')
      message: Holdfast may write no Secret but its CA
      reason: Forbidden
    - expression: variables.isTrial || request.namespace == 'holdfast-system'
      message: Holdfast may write ConfigMaps only in its own namespace
      reason: Forbidden
    - expression: "variables.isTrial || !(variables.name in ['holdfast-settings', 'kube-root-ca.crt'])"
      message: Holdfast may not change its settings or the cluster's CA
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: holdfast-server-state
  labels: {app.kubernetes.io/name: holdfast}
spec: {policyName: holdfast-server-state, validationActions: [Deny]}
