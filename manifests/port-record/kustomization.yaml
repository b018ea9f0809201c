# Turns on the kubelet port override, as `holdfast install --port-record` does. List this directory under `components`
# in your overlay.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - path: webhook.yaml
  - patch: |
      apiVersion: v1
      kind: ConfigMap
      metadata: {name: holdfast-settings, namespace: holdfast-system}
      data: {port-record: "true"}
  - target: {kind: DaemonSet, name: holdfast-gateway}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/env/-, value: {name: HOLDFAST_PORT_RECORD, value: "true"}}
