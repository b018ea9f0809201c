# Limits the pods that the servers create and delete. Without it, a compromised server could use its permission to create
# pods to run any code under any service account.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: holdfast-server-pods
  labels: {app.kubernetes.io/name: holdfast}
spec:
  matchConstraints:
    matchPolicy: Equivalent
    namespaceSelector: {}
    objectSelector: {}
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE, DELETE], resources: [pods], scope: "*"}
  matchConditions:
    - {name: server, expression: "request.userInfo.username == 'system:serviceaccount:holdfast-system:holdfast-server'"}
  validations:
    - expression: >-
        request.operation != 'CREATE' || (
          object.metadata.?labels[?'holdfast.dev/pull'].hasValue() &&
          !has(object.spec.initContainers) && !object.spec.?hostPID.orValue(false) && !object.spec.?hostIPC.orValue(false) &&
          !object.spec.?automountServiceAccountToken.orValue(true) &&
          object.spec.?volumes.orValue([]).all(v, has(v.projected) || has(v.emptyDir)) &&
          object.spec.containers.all(c,
            c.?command.orValue([]) == ['/dev/null/holdfast-pull'] && !has(c.lifecycle) && !has(c.ports) &&
            !has(c.livenessProbe) && !has(c.readinessProbe) && !has(c.startupProbe) &&
            !has(c.volumeDevices) && c.?volumeMounts.orValue([]).all(m, m.mountPath.startsWith('/var/run/') && !m.mountPath.contains('..')) &&
            c.terminationMessagePath == '/dev/termination-log' && !c.?securityContext.?privileged.orValue(false)))
      message: Holdfast may create only pods that pull images and run nothing
      reason: Forbidden
    - expression: >-
        request.operation != 'DELETE' || oldObject.metadata.?labels[?'holdfast.dev/pull'].hasValue() ||
        (oldObject.metadata.?ownerReferences.orValue([]).exists(o, o.kind == 'DaemonSet') &&
         oldObject.status.?conditions.orValue([]).exists(c, c.type == 'PodNeedUpgrade' && c.status == 'True'))
      message: Holdfast may delete only its pull pods and a DaemonSet's outdated pods
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: holdfast-server-pods
  labels: {app.kubernetes.io/name: holdfast}
spec: {policyName: holdfast-server-pods, validationActions: [Deny]}
