{{/* A service's PrometheusRule, from its chart's files/alerts.yaml. */}}
{{- define "gpuclaim.alerts" -}}
{{- if .Values.alerts.enabled -}}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "gpuclaim.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- merge (include "gpuclaim.labels" . | fromYaml) .Values.alerts.labels | toYaml | nindent 4 }}
spec: {{- .Files.Get "files/alerts.yaml" | fromYaml | toYaml | nindent 2 }}
{{- end }}
{{- end }}
