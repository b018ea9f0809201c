# Admission policies that restrict kubelets further than the NodeRestriction admission plugin does.
#
# Server-side apply treats matchConstraints as one atomic value. Its defaults are therefore written out in each policy,
# because a second field manager would otherwise get a conflict.
#
# A kubelet may not change its node's edge label. That label keeps the servers, which have cluster-wide permissions, off
# machines that can be stolen.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: holdfast-edge-label
  labels: {app.kubernetes.io/name: holdfast}
spec:
  matchConstraints:
    matchPolicy: Equivalent
    namespaceSelector: {}
    objectSelector: {}
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes, nodes/status], scope: "*"}
  matchConditions:
    - {name: kubelet, expression: "'system:nodes' in request.userInfo.groups"}
  validations:
    - expression: >-
        object.metadata.?labels[?'openyurt.io/is-edge-worker'].orValue('') ==
        oldObject.metadata.?labels[?'openyurt.io/is-edge-worker'].orValue('')
      message: a kubelet may not change its node's label openyurt.io/is-edge-worker
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: holdfast-edge-label
  labels: {app.kubernetes.io/name: holdfast}
spec: {policyName: holdfast-edge-label, validationActions: [Deny]}
---
# Holdfast acts on its own labels and annotations, such as a suspension or an upgrade request, so a kubelet may not write
# them. A write to the status subresource can change them too.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: holdfast-kubelets
  labels: {app.kubernetes.io/name: holdfast}
spec:
  matchConstraints:
    matchPolicy: Equivalent
    namespaceSelector: {}
    objectSelector: {}
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [nodes, nodes/status, pods, pods/status], scope: "*"}
  matchConditions:
    - {name: kubelet, expression: "'system:nodes' in request.userInfo.groups"}
  variables:
    - {name: now, expression: "dyn(object.metadata)"}
    - {name: was, expression: "oldObject == null ? dyn({}) : dyn(oldObject.metadata)"}
    # The keys of the labels that the write changes, and those of the annotations.
    - name: changed
      expression: >-
        [[variables.now.?labels.orValue({}), variables.was.?labels.orValue({})],
         [variables.now.?annotations.orValue({}), variables.was.?annotations.orValue({})]].map(pair,
          pair[0].filter(k, !(k in pair[1]) || pair[0][k] != pair[1][k]) + pair[1].filter(k, !(k in pair[0])))
  validations:
    - expression: variables.changed.all(keys, !keys.exists(k, k.matches(r'(?i)(^|\.)holdfast\.dev/')))
      message: a kubelet may not set, change or remove a label or annotation under holdfast.dev/
      reason: Forbidden
    # A finalizer would keep an object from being deleted, and an owner can make the garbage collector delete a Node.
    - expression: >-
        variables.now.?finalizers.orValue([]) == variables.was.?finalizers.orValue([]) &&
        (request.resource.resource != 'nodes' ||
          variables.now.?ownerReferences.orValue([]) == variables.was.?ownerReferences.orValue([]))
      message: a kubelet may not change finalizers, or the owners of its Node
      reason: Forbidden
    # A mirror pod can have any labels and any address, so it could become an endpoint of the servers' Services.
    - expression: request.operation != 'CREATE' || request.?namespace.orValue('') != 'holdfast-system'
      message: a kubelet may not create a mirror pod in holdfast-system
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: holdfast-kubelets
  labels: {app.kubernetes.io/name: holdfast}
spec: {policyName: holdfast-kubelets, validationActions: [Deny]}
