{{- define "gpuclaim-webhook.pod" -}}
ports:
  - {name: https, containerPort: 9443}
# The API server goes on calling a replica for a moment after its deletion begins.
lifecycle:
  preStop:
    sleep: {seconds: 5}
args:
  - --address=0.0.0.0:9443
{{- if include "gpuclaim-webhook.writesHooks" . }}
  - --webhook-configuration=cozystack-gpu
{{- end }}
{{- if eq .Values.tls.mode "selfManaged" }}
  - --tls-secret={{ include "gpuclaim-webhook.secret" . }}
  - --tls-dns-name=gpuclaim-webhook.{{ .Release.Namespace }}.svc
  - --tls-lifetime={{ .Values.tls.lifetime }}
  - --tls-overlap={{ .Values.tls.overlap }}
{{- else }}
  - --tls-dir=/etc/gpuclaim/tls
mounts:
  - {name: tls, mountPath: /etc/gpuclaim/tls, readOnly: true}
volumes:
  - name: tls
    secret:
      secretName: {{ include "gpuclaim-webhook.secret" . | quote }}
{{- end }}
{{- end }}

{{- include "gpuclaim.deployment" (set (include "gpuclaim-webhook.pod" . | fromYaml) "root" .) }}
---
apiVersion: v1
kind: Service
metadata: {{- include "gpuclaim.metadata" . | nindent 2 }}
spec:
  selector: {{- include "gpuclaim.selector" . | nindent 4 }}
  ports:
    - {name: https, port: 443, targetPort: https}
{{ include "gpuclaim.network" . }}
