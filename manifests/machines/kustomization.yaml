# The rights that `holdfast install --machine-provider` adds. List this folder under `components` in an overlay, and
# set HOLDFAST_MACHINE_PROVIDER on the servers.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [rights.yaml]
