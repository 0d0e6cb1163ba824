{{- if .Values.tenantRoles.enabled }}
# No role here reaches a status or has the verb `override`.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpuclaim-view
  labels:
    app.kubernetes.io/part-of: gpuclaim
    rbac.authorization.k8s.io/aggregate-to-view: "true"
    rbac.cozystack.io/aggregate-to-tenant-view: "true"
rules:
  - apiGroups: [gpu.cozystack.io]
    resources: [gpuclaims, gpuclaimsets]
    verbs: [get, list, watch]
  - apiGroups: [gpu.cozystack.io]
    resources: [gpuclaimsets/scale]
    verbs: [get]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [gpuclaim-budget, gpuclaim-usage]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpuclaim-edit
  labels:
    app.kubernetes.io/part-of: gpuclaim
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
    rbac.cozystack.io/aggregate-to-tenant: "true"
    rbac.cozystack.io/aggregate-to-tenant-admin: "true"
rules:
  - apiGroups: [gpu.cozystack.io]
    resources: [gpuclaims, gpuclaimsets]
    verbs: [get, list, watch, create, update, patch, delete, deletecollection]
  - apiGroups: [gpu.cozystack.io]
    resources: [gpuclaimsets/scale]
    verbs: [get, update, patch]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [gpuclaim-budget, gpuclaim-usage]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpuclaim-class-reader
  labels:
    app.kubernetes.io/part-of: gpuclaim
rules:
  - apiGroups: [gpu.cozystack.io]
    resources: [gpuclasses]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpuclaim-class-reader
  labels:
    app.kubernetes.io/part-of: gpuclaim
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: gpuclaim-class-reader
subjects:
  - apiGroup: rbac.authorization.k8s.io
    kind: Group
    name: system:authenticated
{{- end }}
