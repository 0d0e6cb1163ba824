{{/* Helm prints nothing of ours at an uninstall, so the install says it. */}}
{{- define "gpuclaim.beforeUninstall" -}}
To uninstall, follow the steps in docs/install.md. After `helm uninstall` alone, VMs that name claims
cannot start with their GPUs, and waiting GPU pods stay Pending.
{{- end }}

{{/* How to see that a service has started. Takes (list $ "deployment"|"daemonset"). */}}
{{- define "gpuclaim.rollout" -}}
{{- $ := first . -}}
Wait for it with:
  kubectl -n {{ $.Release.Namespace }} rollout status {{ last . }}/{{ include "gpuclaim.name" $ }}
{{- if not (or $.Values.global.imageRegistry (contains "/" $.Values.image.repository)) }}

global.imageRegistry is not set, so pods start only on nodes that have the image already.
docs/install.md shows how to build and push it.
{{- end }}
{{- end }}
