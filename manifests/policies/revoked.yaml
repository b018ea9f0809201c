# Locks revoked nodes out. kube-apiserver enforces it by itself, so it holds while the servers are down.
#
# Do not apply this file. `holdfast revoke` creates these objects and keeps the nodes' names in the variable `revoked`.
# They are not part of the installation, so that neither an upgrade nor an uninstall readmits a node.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: holdfast-revoked
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: ["*"], apiVersions: ["*"], operations: ["*"], resources: ["*/*"]}
  matchConditions:
    - name: from-or-for-a-node
      expression: >-
        request.userInfo.username.startsWith('system:node:') ||
        (request.operation == 'CREATE' && request.kind.group == '' && request.kind.kind in ['Node', 'Pod'])
  variables:
    - {name: revoked, expression: "[]"}
    # Nobody may create a revoked Node, since a tunnel needs one, or a pod on it, whose Secrets its kubelet could read.
    - name: node
      expression: >-
        request.userInfo.username.startsWith('system:node:') ? request.userInfo.username.substring(12) :
        request.kind.kind == 'Node' ? object.metadata.?name.orValue('') : object.spec.?nodeName.orValue('')
  validations:
    - expression: "!(variables.node in variables.revoked)"
      messageExpression: "'node ' + variables.node + ' is revoked; holdfast readmit lets it in again'"
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: holdfast-revoked
spec: {policyName: holdfast-revoked, validationActions: [Deny]}
