# Limits the pods that the servers create and delete. Without it, a compromised server could use its permission to create
# pods to run any code under any service account, and to read any Secret.
#
# The rules list the fields that a pull pod may have, so a field that a later Kubernetes adds is denied too.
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
    # Before it deletes a pod, a server checks with a dry run that the replacement would be admitted. Nothing is stored.
    - name: not-a-trial
      expression: >-
        !(request.operation == 'CREATE' && request.dryRun && object.metadata.?annotations[?'holdfast.dev/trial'].hasValue())
  variables:
    - {name: deletes, expression: "request.operation == 'DELETE'"}
    - {name: pod, expression: "variables.deletes ? dyn(oldObject) : dyn(object)"}
    - {name: spec, expression: "variables.pod.spec"}
    - {name: labels, expression: "variables.pod.metadata.?labels.orValue({})"}
    - {name: owners, expression: "variables.pod.metadata.?ownerReferences.orValue([])"}
    - name: isPullPod
      expression: >-
        'holdfast.dev/pull' in variables.labels && variables.owners.size() == 1 &&
        variables.owners.all(o, o.apiVersion == 'v1' && o.kind == 'Pod' && variables.pod.metadata.name == 'holdfast-pull-' + o.uid)
    - name: specFields
      expression: >-
        ['containers', 'nodeName', 'nodeSelector', 'affinity', 'tolerations', 'topologySpreadConstraints', 'schedulerName',
         'priority', 'priorityClassName', 'preemptionPolicy', 'runtimeClassName', 'overhead', 'restartPolicy',
         'terminationGracePeriodSeconds', 'activeDeadlineSeconds', 'hostNetwork', 'dnsPolicy', 'dnsConfig', 'enableServiceLinks',
         'serviceAccount', 'serviceAccountName', 'automountServiceAccountToken', 'imagePullSecrets', 'securityContext', 'volumes']
    - name: containerFields
      expression: >-
        ['name', 'image', 'imagePullPolicy', 'command', 'resources', 'resizePolicy', 'securityContext', 'env', 'volumeMounts',
         'terminationMessagePath', 'terminationMessagePolicy']
  validations:
    - expression: >-
        variables.deletes || (
          variables.isPullPod && variables.spec.restartPolicy == 'Never' && !has(variables.pod.metadata.finalizers) &&
          variables.spec.all(field, field in variables.specFields) &&
          variables.spec.containers.all(c,
            c.all(field, field in variables.containerFields) && c.?command.orValue([]) == ['/dev/null/holdfast-pull'] &&
            c.terminationMessagePath == '/dev/termination-log'))
      message: >-
        Holdfast may create only pods that pull images and run nothing; a mutating webhook may have added a container to this one
      reason: Forbidden
    - expression: >-
        variables.deletes || (
          variables.spec.?securityContext.orValue({}).all(field,
            field in ['runAsNonRoot', 'runAsUser', 'runAsGroup', 'fsGroup', 'seccompProfile', 'seLinuxOptions']) &&
          variables.spec.containers.all(c,
            !c.?securityContext.?privileged.orValue(false) && !c.?securityContext.?allowPrivilegeEscalation.orValue(true) &&
            !c.?securityContext.?capabilities.?add.hasValue() && !c.?securityContext.?windowsOptions.hasValue()))
      message: a pull pod may have no privileges
      reason: Forbidden
    # Amazon EKS adds its token to every pod of a service account that has an IAM role. That token is no use against the
    # Kubernetes API, and a pod that runs nothing cannot read it.
    - expression: >-
        variables.deletes || (
          !variables.spec.?automountServiceAccountToken.orValue(true) &&
          variables.spec.?volumes.orValue([]).all(v, has(v.projected) && v.projected.sources.all(s,
            s.?serviceAccountToken.?audience.orValue('') in ['sts.amazonaws.com', 'pods.eks.amazonaws.com'])) &&
          variables.spec.containers.all(c,
            c.?env.orValue([]).all(e, e.?valueFrom.orValue({}).all(source, source in ['fieldRef', 'resourceFieldRef'])) &&
            c.?volumeMounts.orValue([]).all(m, m.mountPath.startsWith('/var/run/secrets/') && !m.mountPath.contains('..'))))
      message: >-
        a pull pod may use no volume, token, ConfigMap or Secret, except for image pull secrets; a mutating webhook may have
        added one
      reason: Forbidden
    # A pod that has a controller is adopted by no other. Other labels and annotations are allowed, because many clusters add
    # their own to every pod. What those make a webhook inject has to pass the rules above.
    - expression: >-
        variables.deletes || (
          variables.owners.all(o, o.?controller.orValue(false)) &&
          !variables.pod.metadata.?annotations.orValue({}).exists(key,
            key.matches(r'^kubernetes\.io/config\.|\bcni\b|\bcdi\b|apparmor|^io\.kubernetes\.cri|^io\.katacontainers')))
      message: a pull pod must have a controller, and no annotation that instructs the kubelet, the runtime or a CNI plugin
      reason: Forbidden
    # The servers cannot change a pod's owners or labels. They do write the condition, so that only guards against a mistake.
    # An agent's pod needs none, since it is also replaced when its Node has been created again.
    - expression: >-
        !variables.deletes || variables.isPullPod || (
          variables.owners.exists(o, o.apiVersion == 'apps/v1' && o.kind == 'DaemonSet' && o.?controller.orValue(false)) &&
          'controller-revision-hash' in variables.labels &&
          (request.namespace == 'holdfast-system' ||
            variables.pod.status.?conditions.orValue([]).exists(c, c.type == 'PodNeedUpgrade' && c.status == 'True')))
      message: Holdfast may delete only its pull pods and a DaemonSet's outdated pods
      reason: Forbidden
    # Kubernetes itself sets no grace period for a pod that is not running.
    - expression: >-
        !variables.deletes || variables.isPullPod || !has(variables.spec.nodeName) || variables.pod.status.phase in ['Succeeded', 'Failed'] ||
        !has(request.options.gracePeriodSeconds) || request.options.gracePeriodSeconds >= variables.spec.terminationGracePeriodSeconds
      message: Holdfast may not shorten a pod's grace period
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: holdfast-server-pods
  labels: {app.kubernetes.io/name: holdfast}
spec: {policyName: holdfast-server-pods, validationActions: [Deny]}
---
# A node may read every Secret that its pods name. This policy is evaluated for each Secret in the pull pod's namespace.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: holdfast-server-pull-secrets
  labels: {app.kubernetes.io/name: holdfast}
spec:
  paramKind: {apiVersion: v1, kind: Secret}
  matchConstraints:
    matchPolicy: Equivalent
    namespaceSelector: {}
    objectSelector:
      matchExpressions: [{key: holdfast.dev/pull, operator: Exists}]
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods], scope: "*"}
  matchConditions:
    - {name: server, expression: "request.userInfo.username == 'system:serviceaccount:holdfast-system:holdfast-server'"}
    - {name: named, expression: "params != null && object.spec.?imagePullSecrets.orValue([]).exists(s, s.?name.orValue('') == params.metadata.name)"}
  validations:
    - expression: params.type in ['kubernetes.io/dockerconfigjson', 'kubernetes.io/dockercfg']
      messageExpression: "'a pull pod may name only registry credentials as image pull secrets, and Secret ' + params.metadata.name + ' has another type'"
      message: a pull pod may name only registry credentials as image pull secrets
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: holdfast-server-pull-secrets
  labels: {app.kubernetes.io/name: holdfast}
spec:
  policyName: holdfast-server-pull-secrets
  paramRef: {selector: {}, parameterNotFoundAction: Allow}
  validationActions: [Deny]
---
# Keeps pull pods out of every Service. This policy is evaluated for each Service in the pull pod's namespace.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: holdfast-server-pull-labels
  labels: {app.kubernetes.io/name: holdfast}
spec:
  paramKind: {apiVersion: v1, kind: Service}
  matchConstraints:
    matchPolicy: Equivalent
    namespaceSelector: {}
    objectSelector:
      matchExpressions: [{key: holdfast.dev/pull, operator: Exists}]
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods], scope: "*"}
  matchConditions:
    - {name: server, expression: "request.userInfo.username == 'system:serviceaccount:holdfast-system:holdfast-server'"}
    - {name: selects, expression: "params != null && params.spec.?selector.orValue({}).size() > 0"}
  validations:
    - expression: "!params.spec.selector.all(key, key in object.metadata.labels && object.metadata.labels[key] == params.spec.selector[key])"
      messageExpression: "'a pull pod may be in no Service, and Service ' + params.metadata.name + ' selects its labels'"
      message: a pull pod may be in no Service
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: holdfast-server-pull-labels
  labels: {app.kubernetes.io/name: holdfast}
spec:
  policyName: holdfast-server-pull-labels
  paramRef: {selector: {}, parameterNotFoundAction: Allow}
  validationActions: [Deny]
---
# Keeps the servers from deleting the pods of a DaemonSet that has not opted in. It is evaluated for each DaemonSet in the
# pod's namespace, and reads only fields that the servers cannot write.
#
# It does not compare the pod's revision with the DaemonSet's. Once this binding has been deleted, as by an uninstall,
# kube-apiserver stops updating its copies of DaemonSets until it restarts (kubernetes/kubernetes#130887). After a
# reinstall, such a rule would then block every upgrade.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: holdfast-server-deletions
  labels: {app.kubernetes.io/name: holdfast}
spec:
  paramKind: {apiVersion: apps/v1, kind: DaemonSet}
  matchConstraints:
    matchPolicy: Equivalent
    namespaceSelector: {}
    objectSelector:
      matchExpressions: [{key: controller-revision-hash, operator: Exists}]
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [DELETE], resources: [pods], scope: "*"}
  matchConditions:
    - {name: server, expression: "request.userInfo.username == 'system:serviceaccount:holdfast-system:holdfast-server'"}
    - {name: owner, expression: "params != null && oldObject.metadata.?ownerReferences.orValue([]).exists(o, o.uid == params.metadata.uid)"}
  variables:
    - {name: annotations, expression: "params.metadata.?annotations.orValue({})"}
  validations:
    - expression: >-
        params.spec.updateStrategy.type == 'OnDelete' && (
          'apps.openyurt.io/upgrade-strategy' in variables.annotations || 'apps.openyurt.io/update-strategy' in variables.annotations ||
          variables.annotations[?'apps.openyurt.io/ota'].orValue('').matches('^\\s*[tT]'))
      message: >-
        Holdfast may delete only the pods of a DaemonSet that it manages. If it does manage this one, and was reinstalled,
        restart kube-apiserver
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: holdfast-server-deletions
  labels: {app.kubernetes.io/name: holdfast}
spec:
  policyName: holdfast-server-deletions
  paramRef: {selector: {}, parameterNotFoundAction: Allow}
  validationActions: [Deny]
