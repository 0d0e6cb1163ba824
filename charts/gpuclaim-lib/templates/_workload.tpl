{{/*
A service's pod template. Takes a dict of `root` and, each optional, `args`, `ports`,
`mounts`, `volumes`, `lifecycle`, `user` (default 65532) and `spread`. A program that is not ours also has
`repository`, `tag`, `settings`, and `program` with its container's arguments, ports and probes.
*/}}
{{- define "gpuclaim.pod" -}}
{{- $ := .root }}
{{- $values := $.Values }}
{{- $user := hasKey . "user" | ternary .user 65532 | int -}}
metadata:
  labels: {{- merge (include "gpuclaim.labels" $ | fromYaml) $values.podLabels | toYaml | nindent 4 }}
  annotations:
    # Settings are read at the start, so a change must replace the pods.
    checksum/settings: {{ .settings | default (include "gpuclaim.settings" $) | sha256sum | quote }}
    {{- with $values.podAnnotations }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  serviceAccountName: {{ include "gpuclaim.name" $ }}
  # Service links would be named GPUCLAIM_*, and every such variable is read as a setting.
  enableServiceLinks: false
  securityContext:
    runAsNonRoot: {{ ne $user 0 }}
    runAsUser: {{ $user }}
    runAsGroup: {{ $user }}
    seccompProfile:
      type: RuntimeDefault
    {{- with $values.seLinuxOptions }}
    seLinuxOptions: {{- toYaml . | nindent 6 }}
    {{- end }}
  {{- range $key, $value := pick $values "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
  {{- if $value }}{{ dict $key $value | toYaml | nindent 2 }}{{ end }}
  {{- end }}
  {{- with $values.global.imagePullSecrets }}
  imagePullSecrets: {{- toYaml . | nindent 4 }}
  {{- end }}
  {{- if .spread }}
  topologySpreadConstraints:
    {{- range list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
    - topologyKey: {{ . }}
      maxSkew: 1
      whenUnsatisfiable: ScheduleAnyway
      matchLabelKeys: [pod-template-hash]
      labelSelector:
        matchLabels: {{- include "gpuclaim.selector" $ | nindent 10 }}
    {{- end }}
  {{- end }}
  containers:
    - name: {{ trimPrefix "gpuclaim-" $.Chart.Name }}
      image: {{ include "gpuclaim.image" . | quote }}
      imagePullPolicy: {{ $values.image.pullPolicy }}
      env:
        {{- range $name, $field := dict "POD_NAME" "metadata.name" "POD_NAMESPACE" "metadata.namespace" "NODE_NAME" "spec.nodeName" "POD_IP" "status.podIP" }}
        - name: {{ $name }}
          valueFrom:
            fieldRef:
              fieldPath: {{ $field }}
        {{- end }}
        {{- with $values.env }}{{ toYaml . | nindent 8 }}{{ end }}
      {{- if .program }}{{ toYaml .program | nindent 6 }}{{ else }}
      args:
        - --config=/etc/gpuclaim/settings/settings.yaml
        - --probe-address=0.0.0.0:8080
        - --log-format={{ $values.logFormat }}
        {{- with .args }}{{ toYaml . | nindent 8 }}{{ end }}
      ports:
        - name: metrics
          containerPort: 8080
        {{- with .ports }}{{ toYaml . | nindent 8 }}{{ end }}
      livenessProbe:
        httpGet: {path: /healthz, port: metrics}
        periodSeconds: 10
        timeoutSeconds: 5
        failureThreshold: 6
      readinessProbe:
        httpGet: {path: /readyz, port: metrics}
        periodSeconds: 5
        timeoutSeconds: 3
      {{- end }}
      {{- with .lifecycle }}
      lifecycle: {{- toYaml . | nindent 8 }}
      {{- end }}
      resources: {{- toYaml $values.resources | nindent 8 }}
      terminationMessagePolicy: FallbackToLogsOnError
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities:
          drop: [ALL]
      volumeMounts:
        - name: settings
          mountPath: /etc/gpuclaim/settings
          readOnly: true
        {{- with .mounts }}{{ toYaml . | nindent 8 }}{{ end }}
  volumes:
    - name: settings
      configMap:
        name: {{ include "gpuclaim.name" $ }}
    {{- with .volumes }}{{ toYaml . | nindent 4 }}{{ end }}
{{- end }}

{{/* A service's image. Takes what "gpuclaim.pod" takes. */}}
{{- define "gpuclaim.image" -}}
{{- $values := .root.Values }}
{{- .repository | default (list $values.global.imageRegistry $values.image.repository | compact | join "/") }}
{{- with $values.image.digest }}@{{ . }}{{ else }}:{{ $values.image.tag | default .tag | default .root.Chart.AppVersion }}{{ end }}
{{- end }}

{{/* A Deployment with its disruption budget. Takes what "gpuclaim.pod" takes. */}}
{{- define "gpuclaim.deployment" -}}
{{- $ := .root -}}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "gpuclaim.metadata" $ | nindent 2 }}
spec:
  replicas: {{ $.Values.replicas }}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {{- include "gpuclaim.selector" $ | nindent 6 }}
  template: {{- include "gpuclaim.pod" (set . "spread" true) | nindent 4 }}
{{- if $.Values.podDisruptionBudget.enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "gpuclaim.metadata" $ | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "gpuclaim.selector" $ | nindent 6 }}
{{- end }}
{{- end }}
