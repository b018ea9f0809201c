# Rejects a new autonomy duration that has white space between two digits, such as "1 5m", which Holdfast would read as
# 15 minutes. A value that is already stored may stay, and `holdfast revert` may restore one from its record.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: holdfast-autonomy-duration
  labels: {app.kubernetes.io/name: holdfast}
spec:
  matchConstraints:
    matchPolicy: Equivalent
    namespaceSelector: {}
    objectSelector: {}
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [nodes], scope: "*"}
  variables:
    - name: duration
      expression: object.metadata.?annotations[?'node.openyurt.io/autonomy-duration'].orValue('')
  validations:
    - expression: >-
        !variables.duration.matches(r'[0-9][\s\v\x85\pZ]+[0-9]') || (oldObject != null && (
          oldObject.metadata.?annotations[?'node.openyurt.io/autonomy-duration'].orValue('') == variables.duration ||
          oldObject.metadata.?annotations[?'holdfast.dev/converted'].orValue('').contains('"' + variables.duration + '"')))
      message: node.openyurt.io/autonomy-duration has white space between two digits; write each number without spaces
      reason: Invalid
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: holdfast-autonomy-duration
  labels: {app.kubernetes.io/name: holdfast}
spec: {policyName: holdfast-autonomy-duration, validationActions: [Deny]}
