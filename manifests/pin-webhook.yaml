# The webhook that gives a pinned DaemonSet's new pod the revision of its node.
#
# It has a configuration of its own, because mutating webhooks run in the order of their configurations' names, and sidecar
# injectors should see the pod as it will be. It names the Service `kubernetes`, so kube-apiserver calls it through the
# aggregated API and under its own identity. That keeps the pod templates from all other callers, and needs no caBundle.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: 0-holdfast-pins
  labels: {app.kubernetes.io/name: holdfast}
webhooks:
  - name: pin-revision.holdfast.dev
    admissionReviewVersions: [v1]
    sideEffects: None
    # A pod is rather not created than created at the wrong revision.
    failurePolicy: Fail
    timeoutSeconds: 10
    clientConfig:
      service: {namespace: default, name: kubernetes, port: 443, path: /apis/holdfast.dev/v1/pinreviews}
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods], scope: Namespaced}
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: [kube-system, holdfast-system]}
    objectSelector:
      matchExpressions: [{key: holdfast.dev/pin-revision, operator: Exists}]
    matchConditions:
      - {name: pinned, expression: "object.metadata.labels['holdfast.dev/pin-revision'].lowerAscii() == 'true'"}
      - name: of-a-daemon-set
        expression: has(object.metadata.ownerReferences) && object.metadata.ownerReferences.exists(o, o.kind == 'DaemonSet')
      - {name: not-from-a-kubelet, expression: "!('system:nodes' in request.userInfo.groups)"}
