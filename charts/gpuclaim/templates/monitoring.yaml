{{- $labels := dict "app.kubernetes.io/part-of" "gpuclaim" "app.kubernetes.io/instance" .Release.Name }}
{{- if .Values.monitoring.alerts.enabled }}
{{- $groups := list }}
{{- range .Subcharts }}
{{- /* A component that has a rule of its own would alert twice. */}}
{{- if and .Values.alerts (not .Values.alerts.enabled) }}
{{- $groups = concat $groups (.Files.Get "files/alerts.yaml" | fromYaml).groups }}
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
{{- $grafana := .Values.monitoring.grafanaDashboard }}
{{- $hasOperator := .Capabilities.APIVersions.Has "grafana.integreatly.org/v1beta1/GrafanaDashboard" }}
{{- if eq (toString $grafana.enabled) "auto" | ternary $hasOperator $grafana.enabled }}
---
apiVersion: grafana.integreatly.org/v1beta1
kind: GrafanaDashboard
metadata:
  name: gpuclaim
  namespace: {{ $grafana.namespace | default .Release.Namespace | quote }}
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  folder: gpuclaim
  instanceSelector:
    matchLabels: {{- toYaml $grafana.instanceLabels | nindent 6 }}
  json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
