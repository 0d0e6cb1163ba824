{{/*
The variables that the controller's policies share. CEL evaluates one only when it is needed.
`override` is checked cluster-wide, or a tenant's `verbs: ["*"]` in its own namespace would grant it.
*/}}
{{- define "gpuclaim-controller.actors" -}}
- name: trusted
  expression: >-
    request.userInfo.username == {{ include "gpuclaim.user" . }} ||
    authorizer.group('gpu.cozystack.io').resource('gpuclaims').check('override').allowed()
- name: garbageCollector
  expression: >-
    request.userInfo.username in
    ['system:serviceaccount:kube-system:generic-garbage-collector', 'system:kube-controller-manager']
{{- end }}

{{/* Whether an update leaves the given finalizer in place. */}}
{{- define "gpuclaim-controller.keepsFinalizer" -}}
!('{{ . }}' in oldObject.metadata.?finalizers.orValue([])) || '{{ . }}' in object.metadata.?finalizers.orValue([])
{{- end }}

{{/* A match condition. The controller would pass every rule, and this spares the API server their cost. */}}
{{- define "gpuclaim-controller.notTheController" -}}
- name: not-the-controller
  expression: >-
    request.userInfo.username != {{ include "gpuclaim.user" . }}
{{- end }}
