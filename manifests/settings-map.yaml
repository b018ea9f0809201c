# Says where each install setting goes. `holdfast install` and the Helm chart both render from this file, so they
# produce the same objects. It is not a Kubernetes object, and kustomize does not read it.
#
# A setting that has a value is stored in the ConfigMap holdfast-settings, and changes the manifests as listed here.
# Settings are applied from top to bottom.
#
#   key         The setting's key in the ConfigMap. The flag of `holdfast install`, if any, has the same name.
#   helmValue   The setting's path in values.yaml.
#   transient   If true, the setting is not stored in the ConfigMap.
#   onByDefault If true, the setting is a switch that has a value, "false", only when it is off.
#   requires    The key of another setting, without which this one changes no manifest.
#   resources   Files whose objects are installed too.
#   omits       The kinds and names of objects that are left out.
#   webhooks    Files whose webhooks are appended to the webhook configuration of the same kind.
#   patches     JSON Patch "add" operations (RFC 6902), each applied to the objects of the given kind or, with
#               `name`, to one of them. A patch with `when` applies only if the setting has that value. The string
#               $VALUE stands for the setting's value, and $JSON for its value read as JSON. A patch with
#               `copyPerItem` works differently: its path names a list, which is replaced by one copy of its first
#               element for each comma-separated item of the setting, with `value` merged into the copy.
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

- key: image-pull-secret
  helmValue: imagePullSecret
  patches:
    - kind: Deployment
      path: /spec/template/spec/imagePullSecrets
      value: [{name: $VALUE}]
    - kind: DaemonSet
      path: /spec/template/spec/imagePullSecrets
      value: [{name: $VALUE}]

- key: gateway
  helmValue: gateway
  onByDefault: true
  omits: [{kind: DaemonSet, name: holdfast-gateway}]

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

# kube-proxy on an edge node would send the agent's connections to a load balancer's IP address to pods that the node
# cannot reach. The agent needs NET_ADMIN to prevent that.
- key: tunnel-service-type
  helmValue: tunnelService.type
  patches:
    - kind: Service
      name: holdfast-tunnel
      path: /spec/type
      value: $VALUE
    - kind: DaemonSet
      name: holdfast-agent
      when: LoadBalancer
      path: /spec/template/spec/containers/0/env/-
      value: {name: HOLDFAST_BYPASS_KUBE_PROXY, value: "true"}
    - kind: DaemonSet
      name: holdfast-agent
      when: LoadBalancer
      path: /spec/template/spec/containers/0/securityContext/capabilities/add
      value: [NET_ADMIN]

- key: tunnel-service-annotations
  helmValue: tunnelService.annotations
  patches:
    - kind: Service
      name: holdfast-tunnel
      path: /metadata/annotations
      value: $JSON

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
  patches:
    - kind: DaemonSet
      name: holdfast-gateway
      path: /spec/template/spec/containers/0/env/-
      value: {name: HOLDFAST_PORT_RECORD, value: "true"}

# Confines the servers to the nodes that `holdfast convert` labelled as cloud nodes, and the gateways to those and the
# control plane. `convert` sets it, and so does `install` in a cluster that has such nodes.
- key: pinned
  helmValue: pinned
  patches:
    - kind: Deployment
      path: /spec/template/spec/nodeSelector/node-restriction.kubernetes.io~1holdfast-cloud
      value: "true"
    - kind: DaemonSet
      name: holdfast-gateway
      path: /spec/template/spec/affinity/nodeAffinity/requiredDuringSchedulingIgnoredDuringExecution/nodeSelectorTerms
      value:
        - &cloud-label
          matchExpressions:
            - {key: openyurt.io/is-edge-worker, operator: NotIn, values: ["true"]}
            - {key: node-restriction.kubernetes.io/holdfast-cloud, operator: In, values: ["true"]}
        - &control-plane
          matchExpressions:
            - {key: openyurt.io/is-edge-worker, operator: NotIn, values: ["true"]}
            - {key: node-role.kubernetes.io/control-plane, operator: Exists}

# A node selector term can match only one node by name, so each node gets its own term. The gateways run on these nodes,
# and on those that have a label of a cloud node.
- key: server-nodes
  helmValue: serverNodes
  patches:
    - kind: Deployment
      path: /spec/template/spec/affinity/nodeAffinity/requiredDuringSchedulingIgnoredDuringExecution/nodeSelectorTerms
      copyPerItem: true
      value:
        matchFields: [{key: metadata.name, operator: In, values: [$VALUE]}]
    - kind: DaemonSet
      name: holdfast-gateway
      path: /spec/template/spec/affinity/nodeAffinity/requiredDuringSchedulingIgnoredDuringExecution/nodeSelectorTerms
      copyPerItem: true
      value:
        matchExpressions: [{key: openyurt.io/is-edge-worker, operator: NotIn, values: ["true"]}]
        matchFields: [{key: metadata.name, operator: In, values: [$VALUE]}]
    - kind: DaemonSet
      name: holdfast-gateway
      path: /spec/template/spec/affinity/nodeAffinity/requiredDuringSchedulingIgnoredDuringExecution/nodeSelectorTerms/-
      value: *cloud-label
    - kind: DaemonSet
      name: holdfast-gateway
      path: /spec/template/spec/affinity/nodeAffinity/requiredDuringSchedulingIgnoredDuringExecution/nodeSelectorTerms/-
      value: *control-plane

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
