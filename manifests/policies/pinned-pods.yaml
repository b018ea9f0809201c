# Limits what the pod webhook can make of a pinned DaemonSet's pod. A compromised server could answer with any spec, so the
# pod may have no privilege that the DaemonSet's current template lacks. The policy is evaluated for each DaemonSet in the
# pod's namespace, and reads only fields that the servers cannot write.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: holdfast-pinned-pods
  labels: {app.kubernetes.io/name: holdfast}
spec:
  paramKind: {apiVersion: apps/v1, kind: DaemonSet}
  matchConstraints:
    matchPolicy: Equivalent
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: [kube-system, holdfast-system]}
    objectSelector:
      matchExpressions: [{key: controller-revision-hash, operator: Exists}]
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods], scope: "*"}
  matchConditions:
    - name: of-a-pinned-daemon-set
      expression: >-
        params != null && object.metadata.?ownerReferences.orValue([]).exists(o, o.uid == params.metadata.uid) &&
        params.spec.template.metadata.?labels[?'holdfast.dev/pin-revision'].orValue('').lowerAscii() == 'true' &&
        !params.metadata.?annotations[?'holdfast.dev/restore-privileges'].orValue('').matches(r'^\s*[tT]')
  variables:
    - {name: pod, expression: "dyn(object.spec)"}
    - {name: template, expression: "dyn(params.spec.template.spec)"}
    - {name: containers, expression: "variables.pod.containers + variables.pod.?initContainers.orValue([])"}
    - {name: known, expression: "variables.template.containers + variables.template.?initContainers.orValue([])"}
    - {name: hostPaths, expression: "variables.template.?volumes.orValue([]).filter(v, has(v.hostPath)).map(v, v.hostPath.path)"}
    - {name: isPrivileged, expression: "variables.known.exists(c, c.?securityContext.?privileged.orValue(false))"}
    # A service mesh injects an init container with these two, which reach no further than the pod's own network.
    - {name: meshCapabilities, expression: "variables.pod.?hostNetwork.orValue(false) ? [] : ['NET_ADMIN', 'NET_RAW']"}
    - name: gains
      expression: >-
        (variables.pod.?serviceAccountName.orValue('default') == variables.template.?serviceAccountName.orValue('default')
          ? [] : ['another service account']) +
        ['hostNetwork', 'hostPID', 'hostIPC'].filter(field,
          field in variables.pod && variables.pod[field] && !(field in variables.template && variables.template[field])) +
        (variables.isPrivileged ? [] :
          (variables.containers.exists(c, c.?securityContext.?privileged.orValue(false)) ? ['a privileged container'] : []) +
          (variables.pod.?volumes.orValue([]).exists(v, has(v.hostPath) && !(v.hostPath.path in variables.hostPaths))
            ? ['a host path'] : []) +
          (variables.containers.exists(c, c.?securityContext.?capabilities.?add.orValue([]).exists(added,
            !(added in variables.meshCapabilities) &&
            !variables.known.exists(k, added in k.?securityContext.?capabilities.?add.orValue([])))) ? ['a capability'] : []))
  validations:
    - expression: size(variables.gains) == 0
      messageExpression: >-
        'the pinned pod has ' + variables.gains[0] + ', which the current template of its DaemonSet lacks. ' +
        'To allow that, annotate the DaemonSet with holdfast.dev/restore-privileges=true'
      message: a pinned pod may have no privilege that the current template of its DaemonSet lacks
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: holdfast-pinned-pods
  labels: {app.kubernetes.io/name: holdfast}
spec:
  policyName: holdfast-pinned-pods
  paramRef: {selector: {}, parameterNotFoundAction: Allow}
  validationActions: [Deny]
---
# The policy above finds a pod by its revision label and its owner, so a webhook may remove neither.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: holdfast-pinned-pod-owners
  labels: {app.kubernetes.io/name: holdfast}
spec:
  matchConstraints:
    matchPolicy: Equivalent
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: [kube-system, holdfast-system]}
    objectSelector: {}
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods], scope: "*"}
  matchConditions:
    - {name: controller, expression: "request.userInfo.username == 'system:serviceaccount:kube-system:daemon-set-controller'"}
  validations:
    - expression: >-
        object.metadata.?labels[?'controller-revision-hash'].hasValue() &&
        object.metadata.?ownerReferences.orValue([]).exists(o, o.apiVersion == 'apps/v1' && o.kind == 'DaemonSet')
      message: a mutating webhook has removed the owner or the revision label of a DaemonSet's pod
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: holdfast-pinned-pod-owners
  labels: {app.kubernetes.io/name: holdfast}
spec: {policyName: holdfast-pinned-pod-owners, validationActions: [Deny]}
