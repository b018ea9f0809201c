# `holdfast install` embeds these same files. Set the image here, or in an overlay of your own.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - namespace.yaml
  - rbac.yaml
  - gateway-rbac.yaml
  - user-roles.yaml
  - policies.yaml
  - server.yaml
  - agent.yaml
  - hooks.yaml
images:
  - name: holdfast
    newName: holdfast
