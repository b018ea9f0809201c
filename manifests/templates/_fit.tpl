{{- /* Each changes .object in place, and prints nothing. */}}

{{- define "holdfast.settings" }}
  {{- $values := .values }}
  {{- $data := dict }}
  {{- range $key, $value := dict
    "image" $values.image
    "tunnel-address" $values.tunnelAddress
    "tls-secret" $values.tlsSecret
    "allow-ports" (join "," $values.allowPorts)
    "port-record" $values.portRecord
    "node-port-memory" $values.nodePortMemory
    "server-nodes" (join "," $values.serverNodes)
    "pinned" $values.pinned
    "machine-provider" $values.machines.provider
    "machine-id-prefix" $values.machines.idPrefix
    "machine-dry-run" $values.machines.dryRun }}
    {{- if $value }}{{ $_ := set $data $key (toString $value) }}{{ end }}
  {{- end }}
  {{- $_ := set .object "data" $data }}
{{- end }}

{{- define "holdfast.variable" }}
  {{- $container := index . 0 }}
  {{- if index . 2 }}
    {{- $_ := set $container "env" (append $container.env (dict "name" (index . 1) "value" (toString (index . 2)))) }}
  {{- end }}
{{- end }}

{{- define "holdfast.agents" }}
  {{- $container := first .object.spec.template.spec.containers }}
  {{- $_ := set $container "image" .values.image }}
  {{- include "holdfast.variable" (list $container "HOLDFAST_ALLOW_PORTS" (join "," .values.allowPorts)) }}
{{- end }}

{{- define "holdfast.servers" }}
  {{- $values := .values }}
  {{- $pod := .object.spec.template.spec }}
  {{- $container := first $pod.containers }}
  {{- $_ := set .object.spec "replicas" $values.replicas }}
  {{- $_ := set $container "image" $values.image }}
  {{- if $values.pinned }}{{ $_ := set $pod.nodeSelector "node-restriction.kubernetes.io/holdfast-cloud" "true" }}{{ end }}
  {{- if $values.serverNodes }}
    {{- $required := $pod.affinity.nodeAffinity.requiredDuringSchedulingIgnoredDuringExecution }}
    {{- $terms := list }}
    {{- range $values.serverNodes }}
      {{- $fields := list (dict "key" "metadata.name" "operator" "In" "values" (list .)) }}
      {{- $terms = append $terms (merge (dict "matchFields" $fields) (first $required.nodeSelectorTerms)) }}
    {{- end }}
    {{- $_ := set $required "nodeSelectorTerms" $terms }}
  {{- end }}
  {{- include "holdfast.variable" (list $container "HOLDFAST_NODE_PORT_MEMORY" $values.nodePortMemory) }}
  {{- with $values.machines }}{{ if .provider }}
    {{- if and (ne .provider "aws") (not .idPrefix) }}{{ fail "an inventory needs machines.idPrefix, such as metal://" }}{{ end }}
    {{- include "holdfast.variable" (list $container "HOLDFAST_MACHINE_PROVIDER" .provider) }}
    {{- include "holdfast.variable" (list $container "HOLDFAST_MACHINE_ID_PREFIX" .idPrefix) }}
    {{- include "holdfast.variable" (list $container "HOLDFAST_MACHINE_DRY_RUN" .dryRun) }}
  {{- end }}{{ end }}
  {{- with $values.tlsSecret }}
    {{- include "holdfast.variable" (list $container "HOLDFAST_TLS_DIR" "/etc/holdfast/tls") }}
    {{- $_ := set $container "volumeMounts" (list (dict "name" "tls" "mountPath" "/etc/holdfast/tls" "readOnly" true)) }}
    {{- $_ := set $pod "volumes" (list (dict "name" "tls" "secret" (dict "secretName" .))) }}
  {{- end }}
{{- end }}
