{{/* What every service has beside its pods: an account, its cluster role's binding and settings. */}}
{{- define "gpuclaim.account" -}}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "gpuclaim.metadata" . | nindent 2 }}
---
{{ include "gpuclaim.binding" (list . "ClusterRole") }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "gpuclaim.metadata" . | nindent 2 }}
data:
  settings.yaml: | {{- include "gpuclaim.settings" . | nindent 4 }}
{{- end }}

{{/* The optional ServiceMonitor and NetworkPolicy. */}}
{{- define "gpuclaim.network" -}}
{{- if .Values.serviceMonitor.enabled }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "gpuclaim.name" . }}-metrics
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "gpuclaim.labels" . | nindent 4 }}
spec:
  clusterIP: None
  # A replica that is not ready is the one whose metrics matter most.
  publishNotReadyAddresses: true
  selector: {{- include "gpuclaim.selector" . | nindent 4 }}
  ports:
    - {name: metrics, port: 8080, targetPort: metrics}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "gpuclaim.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- merge (include "gpuclaim.labels" . | fromYaml) .Values.serviceMonitor.labels | toYaml | nindent 4 }}
spec:
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels: {{- include "gpuclaim.selector" . | nindent 6 }}
  endpoints:
    - port: metrics
      interval: {{ .Values.serviceMonitor.interval | quote }}
      # The `namespace` label of a metric is the tenant's, not ours.
      honorLabels: true
      relabelings:
        - {sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
{{- end }}
{{- if .Values.networkPolicy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "gpuclaim.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "gpuclaim.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: metrics}]
      from: {{- .Values.networkPolicy.metricsFrom | default (list (dict "podSelector" dict)) | toYaml | nindent 8 }}
    {{- if eq (include "gpuclaim.name" .) "gpuclaim-controller" }}
    # Mutual TLS guards this port, and the cluster's own scheduler may call it from a node's network.
    - ports: [{port: extender}]
    {{- end }}
    {{- if hasKey .Values.networkPolicy "admissionFrom" }}
    - ports: [{port: https}]
      {{- with .Values.networkPolicy.admissionFrom }}
      from: {{- toYaml . | nindent 8 }}
      {{- end }}
    {{- end }}
{{- end }}
{{- end }}
