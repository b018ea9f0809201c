{{- /* Renders the manifests that kustomization.yaml lists, with the values applied as settings-map.yaml describes. */}}
{{- $_ := required "set image to Holdfast's container image" .Values.image }}
{{- with .Values.machines }}
  {{- if and .provider (ne .provider "aws") (not .idPrefix) }}
    {{- fail "an inventory needs machines.idPrefix, such as metal://" }}
  {{- end }}
{{- end }}

{{- /* Read the value of each setting. */}}
{{- $settings := .Files.Get "settings-map.yaml" | fromYamlArray }}
{{- $values := dict }}
{{- range $settings }}
  {{- include "holdfast.readSetting" (dict "setting" . "values" $.Values "result" $values) }}
{{- end }}

{{- /* Work out the ConfigMap's data, the settings that change a manifest, and the files to render. */}}
{{- $stored := dict }}
{{- $active := list }}
{{- $omitted := list }}
{{- $files := (.Files.Get "kustomization.yaml" | fromYaml).resources }}
{{- range $settings }}
  {{- if hasKey $values .key }}
    {{- if not .transient }}
      {{- $_ := set $stored .key (get $values .key) }}
    {{- end }}
    {{- if hasKey $values (.requires | default .key) }}
      {{- $active = append $active . }}
      {{- $files = concat $files (.resources | default list) }}
      {{- $omitted = concat $omitted (.omits | default list) }}
    {{- end }}
  {{- end }}
{{- end }}

{{- range $file := $files }}
{{- range $document := splitList "\n---\n" ($.Files.Get $file) }}
  {{- $object := fromYaml $document }}
  {{- if eq $object.kind "ConfigMap" }}
    {{- $_ := set $object "data" $stored }}
  {{- end }}
  {{- range $active }}
    {{- include "holdfast.applySetting" (dict "object" $object "setting" . "value" (get $values .key) "files" $.Files) }}
  {{- end }}

  {{- /* Helm cannot own the namespace in which it stores the release. */}}
  {{- $holdsRelease := and (eq $object.kind "Namespace") (eq $object.metadata.name $.Release.Namespace) }}
  {{- if not (or $holdsRelease (has (dict "kind" $object.kind "name" $object.metadata.name) $omitted)) }}
---
{{ toYaml $object }}
  {{- end }}
{{- end }}
{{- end }}
