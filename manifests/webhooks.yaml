# The admission webhooks and the aggregated API, through which kube-apiserver calls the servers. The servers fill in
# each caBundle, so applying this file again does not reset them.
#
# The webhooks for Service updates and for DaemonSets are each registered twice. The first registration fails closed.
# It receives only writes that would do harm if unchecked, and none from kube-system or holdfast-system. The second,
# named "lenient", fails open. On a cluster without matchConditions, `holdfast install` registers only the lenient one,
# for every namespace.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: holdfast
  labels: {app.kubernetes.io/name: holdfast}
webhooks:
  - name: node-ports.holdfast.dev
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Fail
    timeoutSeconds: 5
    clientConfig:
      service: {namespace: holdfast-system, name: holdfast, port: 8443, path: /mutate/services}
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [services], scope: Namespaced}
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: [kube-system, holdfast-system]}
    reinvocationPolicy: IfNeeded
    matchConditions:
      - name: has-node-ports
        expression: >-
          has(object.spec.ports) && has(oldObject.spec.ports) && (object.spec.type == 'NodePort' ||
            (object.spec.type == 'LoadBalancer' &&
              (!has(object.spec.allocateLoadBalancerNodePorts) || object.spec.allocateLoadBalancerNodePorts)))
      - name: not-opted-out
        expression: >-
          !has(object.metadata.annotations) || !('holdfast.dev/keep-node-ports' in object.metadata.annotations) ||
          !object.metadata.annotations['holdfast.dev/keep-node-ports'].matches(r'(?i)^\s*f\s*a\s*l\s*s\s*e\s*$')
      # True if an old port corresponds to a new one, and would lose its NodePort: the update does not specify the
      # number, and Kubernetes, which matches ports by name, would not keep it. With many ports this search would exceed
      # the CEL cost limit, so the webhook is called whenever a port has no NodePort.
      - name: could-lose-a-port
        expression: >-
          !has(object.spec.ports) || !has(oldObject.spec.ports) || (
            size(object.spec.ports) * size(oldObject.spec.ports) > 2500 ? object.spec.ports.exists(n, !has(n.nodePort)) :
            oldObject.spec.ports.exists(o, has(o.nodePort) &&
              !object.spec.ports.exists(n, has(n.nodePort) && n.nodePort == o.nodePort && n.protocol == o.protocol) &&
              object.spec.ports.exists(n, !has(n.nodePort) && n.protocol == o.protocol &&
                (n.port == o.port || n.targetPort == o.targetPort || (has(n.name) ? n.name : '') == (has(o.name) ? o.name : ''))) &&
              (object.spec.ports.exists(n, has(n.nodePort) && n.nodePort == o.nodePort) ||
                !object.spec.ports.exists(n, !has(n.nodePort) && n.protocol == o.protocol && n.port == o.port &&
                  (has(n.name) ? n.name : '') == (has(o.name) ? o.name : '')))))
  - name: lenient.node-ports.holdfast.dev
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Ignore
    timeoutSeconds: 2
    clientConfig:
      service: {namespace: holdfast-system, name: holdfast, port: 8443, path: /mutate/services}
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [services], scope: Namespaced}
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: In, values: [kube-system, holdfast-system]}
    reinvocationPolicy: IfNeeded
    matchConditions:
      - name: lacks-a-node-port
        expression: >-
          object.spec.type in ['NodePort', 'LoadBalancer'] && has(object.spec.ports) && object.spec.ports.exists(n, !has(n.nodePort))
  # Records the NodePorts that a Service releases, and assigns them again when the Service is recreated or needs them
  # again. This is best effort, so it fails open. A call that times out loses the ports with no warning, and a busy
  # kube-apiserver can need many seconds for hundreds of calls at once, so the timeout is long.
  - name: returning.node-ports.holdfast.dev
    admissionReviewVersions: [v1]
    sideEffects: NoneOnDryRun
    failurePolicy: Ignore
    timeoutSeconds: 15
    clientConfig:
      service: {namespace: holdfast-system, name: holdfast, port: 8443, path: /mutate/returning-services}
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [services], scope: Namespaced}
    matchConditions:
      - name: gives-up-or-takes-up-ports
        expression: >-
          request.operation == 'CREATE' ? object.spec.type == 'LoadBalancer' ||
            (object.spec.type == 'NodePort' && has(object.spec.ports) && object.spec.ports.exists(n, !has(n.nodePort))) :
          object.spec.type != oldObject.spec.type || (object.spec.type == 'LoadBalancer' && (
            object.spec.externalTrafficPolicy != oldObject.spec.externalTrafficPolicy ||
            object.spec.allocateLoadBalancerNodePorts != oldObject.spec.allocateLoadBalancerNodePorts))
  # The same for deletions, which must never wait long. If the call times out, the servers learn of the deletion from
  # their watch.
  - name: deleted.node-ports.holdfast.dev
    admissionReviewVersions: [v1]
    sideEffects: NoneOnDryRun
    failurePolicy: Ignore
    timeoutSeconds: 1
    clientConfig:
      service: {namespace: holdfast-system, name: holdfast, port: 8443, path: /mutate/returning-services}
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [DELETE], resources: [services], scope: Namespaced}
    matchConditions:
      - {name: gives-up-ports, expression: "oldObject.spec.type in ['NodePort', 'LoadBalancer']"}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  name: holdfast
  labels: {app.kubernetes.io/name: holdfast}
webhooks:
  - name: upgrade-strategy.holdfast.dev
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Fail
    timeoutSeconds: 5
    clientConfig:
      service: {namespace: holdfast-system, name: holdfast, port: 8443, path: /validate/daemonsets}
    rules:
      - {apiGroups: [apps], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [daemonsets], scope: Namespaced}
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: [kube-system, holdfast-system]}
    matchConditions:
      - name: changes-what-holdfast-reads
        expression: >-
          ['apps.openyurt.io/upgrade-strategy', 'apps.openyurt.io/update-strategy', 'apps.openyurt.io/ota',
           'apps.openyurt.io/max-unavailable', 'holdfast.dev/paused', 'holdfast.dev/wave-label', 'holdfast.dev/waves',
           'holdfast.dev/wave-soak', 'holdfast.dev/maintenance-window', 'holdfast.dev/pre-pull', 'holdfast.dev/on-failure',
           'holdfast.dev/progress-deadline', 'holdfast.dev/restore-privileges'].exists(k,
            has(object.metadata.annotations) && k in object.metadata.annotations
              ? oldObject == null || !has(oldObject.metadata.annotations) || !(k in oldObject.metadata.annotations) ||
                oldObject.metadata.annotations[k] != object.metadata.annotations[k] ||
                oldObject.spec.updateStrategy.type != object.spec.updateStrategy.type
              : oldObject != null && has(oldObject.metadata.annotations) && k in oldObject.metadata.annotations) ||
          [object, oldObject].map(o,
            o != null && has(o.spec.template.metadata.labels) && 'holdfast.dev/pin-revision' in o.spec.template.metadata.labels
              ? o.spec.template.metadata.labels['holdfast.dev/pin-revision'] : 'false').exists(value,
            value != (has(object.spec.template.metadata.labels) && 'holdfast.dev/pin-revision' in object.spec.template.metadata.labels
              ? object.spec.template.metadata.labels['holdfast.dev/pin-revision'] : 'false'))
  - name: lenient.upgrade-strategy.holdfast.dev
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Ignore
    timeoutSeconds: 2
    clientConfig:
      service: {namespace: holdfast-system, name: holdfast, port: 8443, path: /validate/daemonsets}
    rules:
      - {apiGroups: [apps], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [daemonsets], scope: Namespaced}
    matchConditions:
      # Matches keys that resemble Holdfast's but are misspelt or misplaced. In the two namespaces that the webhook above
      # skips, it matches the correct keys too.
      - name: has-a-likely-key
        expression: >-
          [has(object.metadata.annotations) ? object.metadata.annotations.filter(k,
             request.namespace in ['kube-system', 'holdfast-system'] || !k.matches(
               r'^(apps\.openyurt\.io/(up(grade|date)-strategy|ota|max-unavailable)|holdfast\.dev/(paused|waves|wave-(label|soak)|maintenance-window|pre-pull|on-failure|progress-deadline|restore-privileges))$')) : [],
           has(object.metadata.labels) ? object.metadata.labels.map(k, k) : [],
           has(object.spec.template.metadata.annotations) ? object.spec.template.metadata.annotations.map(k, k) : [],
           has(object.spec.template.metadata.labels) ? object.spec.template.metadata.labels.filter(k,
             request.namespace in ['kube-system', 'holdfast-system'] || k != 'holdfast.dev/pin-revision') : []
          ].exists(keys, keys.exists(k, k.matches('(?i)yurt|holdf|fast|upgr|stra|tegy|unav|lable|maint|ndow|wave|paus|pre.?pul|pin.?rev|ess.?dead|re.?privil|/ota$')))
---
apiVersion: apiregistration.k8s.io/v1
kind: APIService
metadata:
  name: v1.holdfast.dev
  labels: {app.kubernetes.io/name: holdfast}
spec:
  group: holdfast.dev
  version: v1
  # A low priority, so that `kubectl get pods` still means core pods and not pods.holdfast.dev.
  groupPriorityMinimum: 100
  versionPriority: 100
  service: {namespace: holdfast-system, name: holdfast, port: 8443}
