{{- /* The plain manifests beside this folder, fitted to the values as `holdfast install` fits them to its flags. */}}
{{- $_ := required "set image to Holdfast's container image" .Values.image }}
{{- $files := (.Files.Get "kustomization.yaml" | fromYaml).resources }}
{{- if .Values.machines.provider }}{{ $files = append $files "machines/rights.yaml" }}{{ end }}

{{- range $file := $files }}
{{- range $document := splitList "\n---\n" ($.Files.Get $file) }}
  {{- $object := fromYaml $document }}
  {{- $context := dict "object" $object "values" $.Values }}
  {{- if eq $object.kind "ConfigMap" }}{{ include "holdfast.settings" $context }}
  {{- else if eq $object.kind "Deployment" }}{{ include "holdfast.servers" $context }}
  {{- else if eq $object.kind "DaemonSet" }}{{ include "holdfast.agents" $context }}
  {{- else if and (eq $object.kind "MutatingWebhookConfiguration") $.Values.portRecord }}
    {{- $_ := set $object "webhooks" (concat $object.webhooks ($.Files.Get "port-record/webhook.yaml" | fromYaml).webhooks) }}
  {{- end }}
  {{- /* Helm cannot own the namespace that holds its record of the release. */}}
  {{- if not (and (eq $object.kind "Namespace") (eq $object.metadata.name $.Release.Namespace)) }}
---
{{ toYaml $object }}
  {{- end }}
{{- end }}
{{- end }}
