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
