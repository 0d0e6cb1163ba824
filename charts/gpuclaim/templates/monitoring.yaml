{{- $labels := dict "app.kubernetes.io/part-of" "gpuclaim" "app.kubernetes.io/instance" .Release.Name }}
{{- if .Values.monitoring.alerts.enabled }}
{{- $groups := list }}
{{- range (.Files.Get "files/alerts.yaml" | fromYaml).groups }}
{{- if or (eq .name "gpuclaim") (get $.Values (trimPrefix "gpuclaim-" .name)).enabled }}
{{- $groups = append $groups . }}
{{- end }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: gpuclaim
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- merge (dict) $labels .Values.monitoring.alerts.labels | toYaml | nindent 4 }}
spec:
  groups: {{- toYaml $groups | nindent 4 }}
{{- end }}
{{- if .Values.monitoring.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: gpuclaim-dashboard
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- merge (dict) $labels .Values.monitoring.dashboard.labels | toYaml | nindent 4 }}
data:
  gpuclaim.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
