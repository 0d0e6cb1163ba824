{{- if has (.Values.global.persistentPodState.enabled | toString | lower) (list "true" "on" "yes" "1") }}
{{- $name := "persistentpodstates.apps.kruise.io" }}
{{- $found := lookup "apiextensions.k8s.io/v1" "CustomResourceDefinition" "" $name }}
{{- $foreign := and $found (ne (dig "metadata" "labels" "app.kubernetes.io/part-of" "" $found) "gpuclaim") }}
{{- /* Tools that only render a chart cannot look anything up, but do pass on the kinds that are served. */}}
{{- $kruise := and (not $found) (.Capabilities.APIVersions.Has "apps.kruise.io/v1alpha1/PersistentPodState") (.Capabilities.APIVersions.Has "apps.kruise.io/v1alpha1/CloneSet") }}
{{- if or $foreign $kruise }}
{{- fail (printf "OpenKruise owns the CRD %s on this cluster, and serves it itself: set global.persistentPodState.enabled=false, or uninstall Kruise and delete that CRD first" $name) }}
{{- end }}
{{ .Files.Get (printf "definitions/%s.yaml" $name) }}
{{- if .Values.tenantRoles.enabled }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpuclaim-sticky-view
  labels:
    app.kubernetes.io/part-of: gpuclaim
    rbac.authorization.k8s.io/aggregate-to-view: "true"
    rbac.cozystack.io/aggregate-to-tenant-view: "true"
rules:
  - apiGroups: [apps.kruise.io]
    resources: [persistentpodstates]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpuclaim-sticky-edit
  labels:
    app.kubernetes.io/part-of: gpuclaim
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
    rbac.cozystack.io/aggregate-to-tenant: "true"
    rbac.cozystack.io/aggregate-to-tenant-admin: "true"
rules:
  - apiGroups: [apps.kruise.io]
    resources: [persistentpodstates]
    verbs: [get, list, watch, create, update, patch, delete, deletecollection]
{{- end }}
{{- end }}
