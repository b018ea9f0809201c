# Says where each install setting goes. `holdfast install` and the Helm chart both render from this file, so they
# produce the same objects. It is not a Kubernetes object, and kustomize does not read it.
#
# A setting that has a value is stored in the ConfigMap holdfast-settings, and changes the manifests as listed here.
# Settings are applied from top to bottom.
#
#   key         The setting's key in the ConfigMap. The flag of `holdfast install`, if any, has the same name.
#   helmValue   The setting's path in values.yaml.
#   transient   If true, the setting is not stored in the ConfigMap.
#   requires    The key of another setting, without which this one changes no manifest.
#   resources   Files whose objects are installed too.
#   webhooks    Files whose webhooks are appended to the webhook configuration of the same kind.
#   patches     JSON Patch "add" operations (RFC 6902), each applied to the object of the given kind. The string
#               $VALUE stands for the setting's value. A patch with `copyPerItem` works differently: its path names a
#               list, which is replaced by one copy of its first element for each comma-separated item of the
#               setting, with `value` merged into the copy.
#
# `holdfast install --external` is not listed, because the chart does not support it.

- key: image
  helmValue: image
  patches:
    - kind: Deployment
      path: /spec/template/spec/containers/0/image
      value: $VALUE
    - kind: DaemonSet
      path: /spec/template/spec/containers/0/image
      value: $VALUE

# The Deployment itself holds the replica count, so that `kubectl scale` survives the next `holdfast install`.
- key: replicas
  helmValue: replicas
  transient: true
  patches:
    - kind: Deployment
      path: /spec/replicas
      value: $VALUE

# The servers read this from the ConfigMap.
- key: tunnel-address
  helmValue: tunnelAddress

- key: allow-ports
  helmValue: allowPorts
  patches:
    - kind: DaemonSet
      path: /spec/template/spec/containers/0/env/-
      value: {name: HOLDFAST_ALLOW_PORTS, value: $VALUE}

# The kubelet port override. The servers read it from the ConfigMap.
- key: port-record
  helmValue: portRecord
  webhooks: [port-record/webhook.yaml]

# Confines the servers to the nodes that `holdfast convert` labelled as cloud nodes. `convert` sets it, and so does
# `install` in a cluster that has such nodes.
- key: pinned
  helmValue: pinned
  patches:
    - kind: Deployment
      path: /spec/template/spec/nodeSelector/node-restriction.kubernetes.io~1holdfast-cloud
      value: "true"

# A node selector term can match only one node by name, so each node gets its own term.
- key: server-nodes
  helmValue: serverNodes
  patches:
    - kind: Deployment
      path: /spec/template/spec/affinity/nodeAffinity/requiredDuringSchedulingIgnoredDuringExecution/nodeSelectorTerms
      copyPerItem: true
      value:
        matchFields: [{key: metadata.name, operator: In, values: [$VALUE]}]

- key: node-port-memory
  helmValue: nodePortMemory
  patches:
    - kind: Deployment
      path: /spec/template/spec/containers/0/env/-
      value: {name: HOLDFAST_NODE_PORT_MEMORY, value: $VALUE}

- key: server-memory-limit
  helmValue: serverMemoryLimit
  patches:
    - kind: Deployment
      path: /spec/template/spec/containers/0/resources/limits/memory
      value: $VALUE

- key: machine-provider
  helmValue: machines.provider
  resources: [machines/rbac.yaml]
  patches:
    - kind: Deployment
      path: /spec/template/spec/containers/0/env/-
      value: {name: HOLDFAST_MACHINE_PROVIDER, value: $VALUE}

- key: machine-id-prefix
  helmValue: machines.idPrefix
  requires: machine-provider
  patches:
    - kind: Deployment
      path: /spec/template/spec/containers/0/env/-
      value: {name: HOLDFAST_MACHINE_ID_PREFIX, value: $VALUE}

- key: machine-dry-run
  helmValue: machines.dryRun
  requires: machine-provider
  patches:
    - kind: Deployment
      path: /spec/template/spec/containers/0/env/-
      value: {name: HOLDFAST_MACHINE_DRY_RUN, value: $VALUE}

# certs/own-ca/server.yaml makes the same change for kustomize. A unit test checks that the two agree.
- key: tls-secret
  helmValue: tlsSecret
  patches:
    - kind: Deployment
      path: /spec/template/spec/containers/0/env/-
      value: {name: HOLDFAST_TLS_DIR, value: /etc/holdfast/tls}
    - kind: Deployment
      path: /spec/template/spec/containers/0/volumeMounts
      value: [{name: tls, mountPath: /etc/holdfast/tls, readOnly: true}]
    - kind: Deployment
      path: /spec/template/spec/volumes
      value: [{name: tls, secret: {secretName: $VALUE}}]
