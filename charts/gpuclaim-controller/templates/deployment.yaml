{{- $port := dict "name" "extender" "containerPort" 9444 }}
{{- $args := list "--extender-address=0.0.0.0:9444" (print "--placeholder-image=" (include "gpuclaim.image" (dict "root" .))) }}
{{- range .Values.global.imagePullSecrets }}{{ $args = append $args (print "--placeholder-pull-secret=" .name) }}{{ end }}
{{- include "gpuclaim.deployment" (dict "root" . "args" $args "ports" (list $port)) }}
---
apiVersion: v1
kind: Service
metadata:
  name: gpuclaim-extender
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "gpuclaim.labels" . | nindent 4 }}
spec:
  selector: {{- include "gpuclaim.selector" . | nindent 4 }}
  ports:
    - {name: extender, port: 443, targetPort: extender}
{{ include "gpuclaim.network" . }}
