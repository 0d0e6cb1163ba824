{{/*
CEL that decides, inside the API server, which objects reach us. All others start while we are down,
so no expression may fail on them: every optional field is behind has(). Users' values enter only as
JSON lists of strings, which are CEL literals too.
*/}}

{{/* Whether the metadata at the given path has an annotation that asks for claims, a claim set or a gang. */}}
{{- define "gpuclaim-webhook.annotated" -}}
(has({{ . }}.annotations) && ( 'gpu.cozystack.io/claims' in {{ . }}.annotations || 'gpu.cozystack.io/claim-set' in {{ . }}.annotations || 'gpu.cozystack.io/gang-size' in {{ . }}.annotations))
{{- end }}

{{/* Whether a resource name is a GPU's. Takes (list $ EXPRESSION). */}}
{{- define "gpuclaim-webhook.isGpu" -}}
{{- $settings := (first .).Values.global }}
{{- $name := last . -}}
(!({{ $name }} in {{ toJson $settings.ignoredResourceNames }})
  && ({{ $name }} in {{ toJson $settings.resourceNames }}
    || {{ toJson $settings.resourceNamePrefixes }}.exists(prefix, {{ $name }}.startsWith(prefix))))
{{- end }}

{{/* Whether a resource list has GPUs: a quantity with a digit other than 0. Takes (list $ PATH). */}}
{{- define "gpuclaim-webhook.listsGpu" -}}
{{- $list := last . -}}
(has({{ $list }}) && {{ $list }}.exists(name,
  {{- include "gpuclaim-webhook.isGpu" (list (first .) "name") | nindent 2 }}
  && string({{ $list }}[name]).matches('^[^a-zA-Z]*[1-9]')))
{{- end }}

{{/* Whether requests or limits have GPUs. Takes (list $ PATH). */}}
{{- define "gpuclaim-webhook.asksForGpu" -}}
{{- $resources := last . -}}
(has({{ $resources }}) && (
  {{- include "gpuclaim-webhook.listsGpu" (list (first .) (print $resources ".requests")) | nindent 2 }} ||
  {{- include "gpuclaim-webhook.listsGpu" (list (first .) (print $resources ".limits")) | nindent 2 }}))
{{- end }}

{{- define "gpuclaim-webhook.gpuPod" -}}
{{ include "gpuclaim-webhook.annotated" "object.metadata" }} ||
{{ include "gpuclaim-webhook.listsGpu" (list . "object.spec.overhead") }} ||
((has(object.spec.containers) ? object.spec.containers : [])
  + (has(object.spec.initContainers) ? object.spec.initContainers : [])).exists(container,
  {{- include "gpuclaim-webhook.asksForGpu" (list . "container.resources") | nindent 2 }})
{{- end }}

{{/* A `gpus` entry is a GPU under any name; a host device may be a NIC or a dongle. */}}
{{- define "gpuclaim-webhook.gpuVmi" -}}
{{- $devices := "object.spec.domain.devices" -}}
{{ include "gpuclaim-webhook.annotated" "object.metadata" }} ||
has(object.spec) && has(object.spec.domain) && (
  {{- include "gpuclaim-webhook.asksForGpu" (list . "object.spec.domain.resources") | nindent 2 }} ||
  has({{ $devices }}) && (
    has({{ $devices }}.gpus) && {{ $devices }}.gpus.exists(device,
      has(device.deviceName) && !(device.deviceName in {{ toJson .Values.global.ignoredResourceNames }})) ||
    has({{ $devices }}.hostDevices) && {{ $devices }}.hostDevices.exists(device,
      has(device.deviceName) &&
      {{- include "gpuclaim-webhook.isGpu" (list . "device.deviceName") | nindent 6 }})))
{{- end }}

{{/* The rule and condition of both pod hooks. */}}
{{- define "gpuclaim-webhook.gpuPods" -}}
failurePolicy: Fail
rules:
  - {operations: [CREATE], apiGroups: [""], apiVersions: [v1], resources: [pods]}
matchConditions:
  - name: uses-gpus
    expression: |- {{- include "gpuclaim-webhook.gpuPod" . | nindent 6 }}
{{- end }}
