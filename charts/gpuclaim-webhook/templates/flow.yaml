{{- if .Values.flowSchema.enabled }}
# A request keeps its place in the API server while it waits for us. If our reads shared its priority
# level, a burst of GPU pods could fill that level, and none of them would get an answer.
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: PriorityLevelConfiguration
metadata: {{- include "gpuclaim.clusterMetadata" . | nindent 2 }}
spec:
  type: Limited
  limited:
    nominalConcurrencyShares: {{ .Values.flowSchema.shares }}
    # Lent seats come back only every ten seconds, so half of them stay.
    lendablePercent: 50
    limitResponse:
      type: Queue
      queuing: {queues: 64, handSize: 6, queueLengthLimit: 50}
---
{{ include "gpuclaim.flowSchema" (list . (include "gpuclaim.name" .)) }}
      resourceRules:
        - {apiGroups: ["*"], resources: ["*"], verbs: ["*"], namespaces: ["*"], clusterScope: true}
{{- end }}
