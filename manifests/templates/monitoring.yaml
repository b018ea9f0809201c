{{- if .Values.monitoring.enabled }}
{{- range list "monitoring/service-monitor.yaml" "monitoring/alerts.yaml" }}
  {{- $object := $.Files.Get . | fromYaml }}
  {{- $_ := mergeOverwrite $object.metadata.labels $.Values.monitoring.labels }}
---
{{ toYaml $object }}
{{- end }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: holdfast-dashboard
  namespace: holdfast-system
  labels: {app.kubernetes.io/name: holdfast, grafana_dashboard: "1"}
data:
  holdfast.json: {{ .Files.Get "monitoring/dashboard.json" | quote }}
{{- end }}
