{{/* Ahead of the pin, which must see the selectors that this hook leaves. */}}
{{- define "gpuclaim-webhook.stickyPodHook" -}}
{{- if include "gpuclaim.sticky" . }}
{{- $owners := list "kubevirt.io/VirtualMachineInstance" }}
{{- range include "gpuclaim.stickyKinds" . | fromJsonArray }}
  {{- $owners = append $owners (printf "%s/%s" .group .kind) }}
{{- end }}
{{- include "gpuclaim-webhook.hook" (list . "sticky" "/mutate/sticky") }}
  # A pod that starts elsewhere is better than one that does not start.
  failurePolicy: Ignore
  rules:
    - {operations: [CREATE], apiGroups: [""], apiVersions: [v1], resources: [pods]}
  matchConditions:
    - name: served-owner
      expression: |-
        has(object.metadata.ownerReferences) && object.metadata.ownerReferences.exists(owner,
          has(owner.controller) && owner.controller && has(owner.apiVersion) && has(owner.kind) &&
          (owner.apiVersion.contains('/') ? owner.apiVersion.split('/')[0] : '') + '/' + owner.kind in {{ toJson $owners }})
{{- end }}
{{- end }}

{{- define "gpuclaim-webhook.stickyStateHook" -}}
{{- if include "gpuclaim.sticky" . }}
{{- include "gpuclaim-webhook.hook" (list . "persistentpodstate" "/validate/persistentpodstate") }}
  failurePolicy: Fail
  rules:
    - {operations: [CREATE, UPDATE], apiGroups: [apps.kruise.io], apiVersions: [v1alpha1], resources: [persistentpodstates]}
  matchConditions:
    - name: new-spec
      expression: oldObject == null || object.?spec != oldObject.?spec
{{- end }}
{{- end }}
