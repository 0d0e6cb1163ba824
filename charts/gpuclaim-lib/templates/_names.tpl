{{/*
A service's name. It is fixed, since a cluster has one of each and policies name their accounts.
Under the umbrella, .Chart.Name is the alias.
*/}}
{{- define "gpuclaim.name" -}}
gpuclaim-{{ trimPrefix "gpuclaim-" .Chart.Name }}
{{- end }}

{{- define "gpuclaim.selector" -}}
app.kubernetes.io/name: {{ include "gpuclaim.name" . }}
{{- end }}

{{- define "gpuclaim.labels" -}}
{{ include "gpuclaim.selector" . }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/part-of: gpuclaim
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* Metadata of a cluster-scoped object named after the service. */}}
{{- define "gpuclaim.clusterMetadata" -}}
name: {{ include "gpuclaim.name" . }}
labels: {{- include "gpuclaim.labels" . | nindent 2 }}
{{- end }}

{{/* Metadata of a namespaced object named after the service. */}}
{{- define "gpuclaim.metadata" -}}
{{ include "gpuclaim.clusterMetadata" . }}
namespace: {{ .Release.Namespace | quote }}
{{- end }}

{{/* The service's user name, as a CEL string. */}}
{{- define "gpuclaim.user" -}}
{{ printf "system:serviceaccount:%s:%s" .Release.Namespace (include "gpuclaim.name" .) | toJson }}
{{- end }}

{{/* The settings file: all of `global` but the keys that only the charts read. */}}
{{- define "gpuclaim.settings" -}}
{{ omit .Values.global "imageRegistry" "imagePullSecrets" | toYaml }}
{{- end }}
