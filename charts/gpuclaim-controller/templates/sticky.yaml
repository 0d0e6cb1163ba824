{{- if include "gpuclaim.sticky" . }}
{{ include "gpuclaim.stickyRole" . }}
rules:
  - apiGroups: [apps.kruise.io]
    resources: [persistentpodstates]
    verbs: [list, watch, create, update, delete]
  - apiGroups: [apps.kruise.io]
    resources: [persistentpodstates/status]
    verbs: [update]
  # A record is dropped for a node only once a read confirms that the node is gone.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get]
  # A chart cannot ask for a kind's plural, so each regular one is named.
  {{- range include "gpuclaim.stickyKinds" . | fromJsonArray }}
  {{- $name := lower .kind }}
  {{- $plurals := list (print $name "s") }}
  {{- if regexMatch "(s|x|z|ch|sh|o)$" $name }}{{ $plurals = append $plurals (print $name "es") }}{{ end }}
  {{- if hasSuffix "y" $name }}{{ $plurals = append $plurals (print (trimSuffix "y" $name) "ies") }}{{ end }}
  - apiGroups: [{{ toJson .group }}]
    resources: {{ toJson $plurals }}
    verbs: [get, list, watch]
  {{- end }}
{{- end }}
