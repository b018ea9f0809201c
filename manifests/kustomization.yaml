# `holdfast install` and the Helm chart use these same files. Set the image here, or in your own overlay.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - namespace.yaml
  - rbac.yaml
  - gateway-rbac.yaml
  - user-roles.yaml
  - policies/autonomy.yaml
  - policies/kubelets.yaml
  - policies/pinned-pods.yaml
  - policies/server.yaml
  - policies/server-pods.yaml
  - server.yaml
  - agent.yaml
  - gateway.yaml
  - webhooks.yaml
  - pin-webhook.yaml
images:
  - name: holdfast
    newName: holdfast
