{{/* A FlowSchema for the service's account, whose resourceRules follow. Takes (list $ PRIORITY_LEVEL). */}}
{{- define "gpuclaim.flowSchema" -}}
{{- $ := first . -}}
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: FlowSchema
metadata: {{- include "gpuclaim.clusterMetadata" $ | nindent 2 }}
spec:
  # Ahead of Kubernetes' own schemas for service accounts, at 900 and 9000.
  matchingPrecedence: 500
  priorityLevelConfiguration: {name: {{ last . }}}
  distinguisherMethod: {type: ByNamespace}
  rules:
    - subjects:
        - kind: ServiceAccount
          serviceAccount: {name: {{ include "gpuclaim.name" $ }}, namespace: {{ $.Release.Namespace | quote }}}
{{- end }}

{{/* A leader whose renewal waits behind a burst of other requests would lose its Lease. */}}
{{- define "gpuclaim.leaseFlow" -}}
{{- if .Values.flowSchema.enabled -}}
{{ include "gpuclaim.flowSchema" (list . "leader-election") }}
      resourceRules:
        - apiGroups: [coordination.k8s.io]
          resources: [leases]
          verbs: [get, create, update]
          namespaces: [{{ .Release.Namespace | quote }}]
{{- end }}
{{- end }}
