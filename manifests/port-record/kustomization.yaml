# What `holdfast install --port-record` adds. List this folder under `components` in an overlay.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - path: webhook.yaml
  - patch: |
      apiVersion: v1
      kind: ConfigMap
      metadata: {name: holdfast-settings, namespace: holdfast-system}
      data: {port-record: "true"}
