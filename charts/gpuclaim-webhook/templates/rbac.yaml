{{ include "gpuclaim.account" . }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {{- include "gpuclaim.clusterMetadata" . | nindent 2 }}
rules:
  {{- include "gpuclaim.ledgerRules" . | nindent 2 }}
  # Keeps a namespace's quota for the owners of its idle claims.
  - apiGroups: [""]
    resources: [resourcequotas]
    verbs: [list]
  # Warns of a claim that is `for` a VM which cannot use it.
  - apiGroups: [kubevirt.io]
    resources: [virtualmachines]
    verbs: [list]
{{- if eq .Values.tls.mode "selfManaged" }}
  # Keeps caBundle current.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
    resourceNames: [cozystack-gpu]
    verbs: [get, patch]
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "gpuclaim.metadata" . | nindent 2 }}
rules:
  {{- include "gpuclaim.schedulerLeaseRule" . | nindent 2 }}
{{- if eq .Values.tls.mode "selfManaged" }}
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [{{ include "gpuclaim-webhook.secret" . }}]
    verbs: [get, update]
  # RBAC cannot limit `create` to one name.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create]
{{- end }}
---
{{ include "gpuclaim.binding" (list . "Role") }}
