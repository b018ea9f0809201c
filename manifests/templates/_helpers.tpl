{{- /*
Helpers that interpret settings-map.yaml. src/admin/install/settings_map.rs does the same for `holdfast install`.
A template cannot return a value, so each helper changes a dict that it is given, and prints nothing.
*/}}

{{- /*
Reads the setting .setting from the chart's .values into the dict .result, under the setting's key.
A stored setting becomes a string, as in the ConfigMap, and is left out if it is empty or has its default.
*/}}
{{- define "holdfast.readSetting" }}
  {{- $value := .values }}
  {{- range splitList "." .setting.helmValue }}
    {{- $value = index $value . }}
  {{- end }}

  {{- if .setting.transient }}
    {{- $_ := set .result .setting.key $value }}
  {{- else if .setting.onByDefault }}
    {{- if not $value }}
      {{- $_ := set .result .setting.key "false" }}
    {{- end }}
  {{- else if and $value (kindIs "map" $value) }}
    {{- $_ := set .result .setting.key (toRawJson $value) }}
  {{- else if and $value (kindIs "slice" $value) }}
    {{- $_ := set .result .setting.key (join "," $value) }}
  {{- else if $value }}
    {{- $_ := set .result .setting.key (toString $value) }}
  {{- end }}
{{- end }}

{{- /* Sets .result.value to a copy of .template in which .value replaces each "$VALUE" or "$JSON". */}}
{{- define "holdfast.substitute" }}
  {{- $json := dict "value" .template | toJson | replace (quote "$VALUE") (toJson .value) }}
  {{- $json = replace (quote "$JSON") (toString .value) $json }}
  {{- $_ := set .result "value" (fromJson $json).value }}
{{- end }}

{{- /* Applies .patch to .object, for a setting whose value is .value. */}}
{{- define "holdfast.applyPatch" }}
  {{- /* A path that ends in "/-" appends to a list. */}}
  {{- $appends := hasSuffix "/-" .patch.path }}
  {{- $steps := .patch.path | trimSuffix "/-" | trimPrefix "/" | splitList "/" }}

  {{- /* Find the dict that holds the field. In a path, "~1" stands for a slash. */}}
  {{- $field := last $steps | replace "~1" "/" }}
  {{- $parent := .object }}
  {{- range initial $steps }}
    {{- $parent = index $parent (kindIs "slice" $parent | ternary (atoi .) (replace "~1" "/" .)) }}
  {{- end }}

  {{- $result := dict }}
  {{- if .patch.copyPerItem }}
    {{- $copies := list }}
    {{- range splitList "," .value }}
      {{- include "holdfast.substitute" (dict "template" $.patch.value "value" . "result" $result) }}
      {{- $copies = append $copies (merge $result.value (first (get $parent $field))) }}
    {{- end }}
    {{- $_ := set $parent $field $copies }}
  {{- else }}
    {{- include "holdfast.substitute" (dict "template" .patch.value "value" .value "result" $result) }}
    {{- if $appends }}
      {{- $_ := set $parent $field (append (get $parent $field) $result.value) }}
    {{- else }}
      {{- $_ := set $parent $field $result.value }}
    {{- end }}
  {{- end }}
{{- end }}

{{- /* Applies the patches and webhooks of .setting, whose value is .value, to .object. .files is the chart's files. */}}
{{- define "holdfast.applySetting" }}
  {{- range .setting.patches }}
    {{- $isTarget := and (eq .kind $.object.kind) (or (not .name) (eq .name $.object.metadata.name)) }}
    {{- if and $isTarget (or (not .when) (eq .when $.value)) }}
      {{- include "holdfast.applyPatch" (dict "object" $.object "patch" . "value" $.value) }}
    {{- end }}
  {{- end }}

  {{- range .setting.webhooks }}
    {{- $addition := $.files.Get . | fromYaml }}
    {{- if eq $addition.kind $.object.kind }}
      {{- $_ := set $.object "webhooks" (concat $.object.webhooks $addition.webhooks) }}
    {{- end }}
  {{- end }}
{{- end }}
