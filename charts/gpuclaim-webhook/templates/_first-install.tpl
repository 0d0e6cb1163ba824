{{/*
GPU pods must not be refused because a first install cannot start its pods. So a hook that fails closed
is rendered without `rules`, which means that it is never called. Beside it is a copy, first-install.NAME,
which has the rules and fails open.

The first replica to become ready copies the rules over, and gives the copy an objectSelector that
matches nothing (webhook/src/fail_closed.rs). The chart sets neither field, so no later upgrade or sync
undoes that, and the manifests are the same before and after.

Takes (list $ TEMPLATE), where the template yields one hook as a list item.
*/}}
{{- define "gpuclaim-webhook.openAtFirstInstall" -}}
{{- $ := first . }}
{{- $hook := include (last .) $ | fromYamlArray | first }}
{{- /* The API server's default. Without it, Helm would see a conflict with the rules that the webhook wrote. */}}
{{- range $hook.rules }}{{ $_ := set . "scope" "*" }}{{ end }}
{{- if and $.Values.failOpenAtFirstInstall (not (include "gpuclaim-webhook.installedClosed" $)) }}
{{- $copy := merge (dict "name" (print "first-install." $hook.name) "failurePolicy" "Ignore") $hook }}
{{- list (omit $hook "rules") $copy | toYaml }}
{{- else }}
{{- list $hook | toYaml }}
{{- end }}
{{- end }}

{{/* "true" if Helm finds the hooks installed without such copies. They then stay closed through the upgrade. */}}
{{- define "gpuclaim-webhook.installedClosed" -}}
{{- $found := lookup "admissionregistration.k8s.io/v1" "MutatingWebhookConfiguration" "" "cozystack-gpu" }}
{{- $names := list }}
{{- range $found.webhooks }}{{ $names = append $names .name }}{{ end }}
{{- if and $found (not (has "first-install.pod.gpu.cozystack.io" $names)) }}true{{ end }}
{{- end }}
