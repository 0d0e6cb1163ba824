{{/* What all hooks share. Takes (list $ NAME PATH) and yields one list item, to be continued. */}}
{{- define "gpuclaim-webhook.hook" -}}
{{- $ := first . -}}
- name: {{ index . 1 }}.gpu.cozystack.io
  admissionReviewVersions: [v1]
  sideEffects: None
  timeoutSeconds: {{ $.Values.timeoutSeconds }}
  clientConfig:
    service:
      name: gpuclaim-webhook
      namespace: {{ $.Release.Namespace | quote }}
      path: {{ index . 2 }}
      port: 443
    {{- if eq $.Values.tls.mode "secret" }}
    caBundle: {{ required "tls.mode is \"secret\": set tls.caBundle to the PEM of the CA that signed its certificate" $.Values.tls.caBundle | b64enc }}
    {{- end }}
  namespaceSelector:
    matchExpressions:
      - key: kubernetes.io/metadata.name
        operator: NotIn
        values: {{ append $.Values.global.exemptNamespaces $.Release.Namespace | uniq | toJson }}
{{- end }}

{{/* Metadata of both configurations. The name sorts before KubeVirt's, so we see a VMI first. */}}
{{- define "gpuclaim-webhook.configurationMetadata" -}}
name: cozystack-gpu
labels: {{- include "gpuclaim.labels" . | nindent 2 }}
{{- if eq .Values.tls.mode "certManager" }}
annotations:
  cert-manager.io/inject-ca-from: {{ .Release.Namespace }}/gpuclaim-webhook
{{- end }}
{{- end }}

{{/* "true" if the webhook writes to its own configurations. */}}
{{- define "gpuclaim-webhook.writesHooks" -}}
{{- if or (eq .Values.tls.mode "selfManaged") .Values.failOpenAtFirstInstall }}true{{ end }}
{{- end }}

{{- define "gpuclaim-webhook.secret" -}}
{{- if eq .Values.tls.mode "secret" -}}
{{ required "tls.mode is \"secret\": set tls.secretName to a kubernetes.io/tls Secret in the release's namespace" .Values.tls.secretName }}
{{- else if eq .Values.tls.mode "certManager" -}}
gpuclaim-webhook-cert-manager
{{- else -}}
gpuclaim-webhook-tls
{{- end }}
{{- end }}
