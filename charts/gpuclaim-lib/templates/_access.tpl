{{/* Binds the role named after the service to its account. Takes (list $ "Role"|"ClusterRole"). */}}
{{- define "gpuclaim.binding" -}}
{{- $ := first . }}
{{- $kind := last . -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata: {{- include (eq $kind "Role" | ternary "gpuclaim.metadata" "gpuclaim.clusterMetadata") $ | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $kind }}
  name: {{ include "gpuclaim.name" $ }}
subjects:
  - kind: ServiceAccount
    name: {{ include "gpuclaim.name" $ }}
    namespace: {{ $.Release.Namespace | quote }}
{{- end }}

{{/* What the ledger is built from. The webhook and the controller each keep one; their live reads are lists. */}}
{{- define "gpuclaim.ledgerRules" -}}
- apiGroups: [gpu.cozystack.io]
  resources: [gpuclasses, gpuclaims, gpuclaimsets, gpunodes, gpubudgets]
  verbs: [list, watch]
- apiGroups: [""]
  resources: [nodes, pods, namespaces, persistentvolumeclaims, persistentvolumes]
  verbs: [list, watch]
- apiGroups: [scheduling.k8s.io]
  resources: [priorityclasses]
  verbs: [list, watch]
- apiGroups: [resource.k8s.io]
  resources: [resourceslices, resourceclaims, deviceclasses]
  verbs: [list, watch]
- apiGroups: [kubevirt.io]
  resources: [virtualmachineinstances, kubevirts]
  verbs: [list, watch]
- apiGroups: [helm.toolkit.fluxcd.io]
  resources: [helmreleases]
  verbs: [list, watch]
- apiGroups: [cozystack.io]
  resources: [schedulingclasses]
  verbs: [list, watch]
{{- end }}

{{/* For a Role: the Lease that shows whether our scheduler runs. */}}
{{- define "gpuclaim.schedulerLeaseRule" -}}
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  resourceNames: [gpuclaim-scheduler]
  verbs: [list, watch]
{{- end }}

{{/* A policy's binding, then the policy's head: its spec follows. Takes (list $ NAME), or (list $ NAME "Warn"). */}}
{{- define "gpuclaim.policy" -}}
{{- $ := first . }}
{{- $name := index . 1 -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  labels: {{- include "gpuclaim.labels" $ | nindent 4 }}
spec:
  policyName: {{ $name }}
  validationActions: [{{ eq (len .) 3 | ternary (last .) "Deny" }}]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels: {{- include "gpuclaim.labels" $ | nindent 4 }}
{{- end }}
