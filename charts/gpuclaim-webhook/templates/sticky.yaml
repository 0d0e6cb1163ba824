{{- if include "gpuclaim.sticky" . }}
{{ include "gpuclaim.stickyRole" . }}
rules:
  - apiGroups: [apps.kruise.io]
    resources: [persistentpodstates]
    verbs: [list]
{{- end }}
