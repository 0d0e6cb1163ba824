{{/* "true" if sticky placement is on. The string "false" is off, as it is for the services. */}}
{{- define "gpuclaim.sticky" -}}
{{- if has (.Values.global.persistentPodState.enabled | toString | lower) (list "true" "on" "yes" "1") }}true{{ end }}
{{- end }}

{{/*
The kinds that sticky placement serves, as a JSON list of {group, kind}. The setting is such a list or
OpenKruise's whitelist, {"workloads": [...]}, with field names in any case; either may be JSON in a string.
*/}}
{{- define "gpuclaim.stickyKinds" -}}
{{- $setting := .Values.global.persistentPodState.workloads | default list }}
{{- if kindIs "string" $setting }}
  {{- $setting = mustFromJson (trim $setting | default "[]") }}
{{- end }}
{{- if kindIs "map" $setting }}
  {{- $setting = values $setting | first | default list }}
{{- end }}
{{- $kinds := list (dict "group" "apps" "kind" "StatefulSet") (dict "group" "apps.kruise.io" "kind" "StatefulSet") (dict "group" "kubevirt.io" "kind" "VirtualMachine") }}
{{- range $entry := $setting }}
  {{- $fields := dict "group" "" "kind" "" }}
  {{- if kindIs "map" $entry }}
    {{- range $name, $value := $entry }}
      {{- $_ := set $fields (lower $name) (toString $value | trim) }}
    {{- end }}
  {{- end }}
  {{- if not (and (regexMatch "^[a-z0-9.-]*$" $fields.group) (regexMatch "^[A-Za-z0-9]+$" $fields.kind)) }}
    {{- fail (printf "global.persistentPodState.workloads has %s: write entries such as {group: example.com, kind: Database}" (toJson $entry)) }}
  {{- end }}
  {{- $kinds = append $kinds (pick $fields "group" "kind") }}
{{- end }}
{{- uniq $kinds | toJson }}
{{- end }}

{{/* A binding for the service's account, then the head of its role for sticky placement: the rules follow. */}}
{{- define "gpuclaim.stickyRole" -}}
{{- $name := printf "%s-sticky" (include "gpuclaim.name" .) }}
{{- $binding := include "gpuclaim.binding" (list . "ClusterRole") | fromYaml }}
{{- $_ := set $binding.metadata "name" $name }}
{{- $_ = set $binding.roleRef "name" $name }}
{{- toYaml $binding }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {{- toYaml $binding.metadata | nindent 2 }}
{{- end }}
