{{/* GKE admits pods of a critical priority class only in a namespace that has a quota for that class. */}}
{{- define "gpuclaim.priorityQuota" -}}
{{- if and .Values.resourceQuota.enabled .Values.priorityClassName -}}
apiVersion: v1
kind: ResourceQuota
metadata: {{- include "gpuclaim.metadata" . | nindent 2 }}
spec:
  # It counts every pod of the class in this namespace, and is not meant to limit them.
  hard: {pods: 1M}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [{{ .Values.priorityClassName | quote }}]}
{{- end }}
{{- end }}
