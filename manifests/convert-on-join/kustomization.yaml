# Converts nodes as they join. Use this directory as the base of an overlay that sets the image, after a first
# `holdfast convert`. docs/convert.md explains it.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [rbac.yaml, deployment.yaml]
