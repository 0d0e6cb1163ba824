apiVersion: v1
kind: ServiceAccount
metadata: {{- include "gpuclaim.metadata" . | nindent 2 }}
{{- range $suffix, $role := dict "" "system:kube-scheduler" "-volumes" "system:volume-scheduler" }}
{{- $binding := include "gpuclaim.binding" (list $ "ClusterRole") | fromYaml }}
{{- $_ := set $binding.metadata "name" (print $binding.metadata.name $suffix) }}
{{- $_ = set $binding.roleRef "name" $role }}
---
{{ toYaml $binding }}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "gpuclaim.metadata" . | nindent 2 }}
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [gpuclaim-scheduler]
    verbs: [get, update]
---
{{ include "gpuclaim.binding" (list . "Role") }}
