{{- define "gpuclaim-scheduler.pod" -}}
{{- /* A vendor's suffix, as in v1.33.4-eks-1, is in no tag, and `--kube-version 1.35` has no patch number. */}}
{{- $version := semver .Capabilities.KubeVersion.Version }}
tag: {{ printf "v%d.%d.%d" $version.Major $version.Minor $version.Patch }}
repository: {{ .Values.image.repository | quote }}
settings: {{ include "gpuclaim-scheduler.config" . | quote }}
program:
  command: [kube-scheduler]
  args:
    - --config=/etc/gpuclaim/settings/scheduler.yaml
    - --logging-format={{ .Values.logFormat }}
    - --secure-port=10259
    # Only its probes are called, and those need no right to look up the cluster's client CA.
    - --authentication-skip-lookup
  ports:
    - {name: https, containerPort: 10259}
  livenessProbe:
    httpGet: {path: /livez, port: https, scheme: HTTPS}
    timeoutSeconds: 5
    failureThreshold: 6
  # /readyz would wait for caches that a standby does not fill.
  readinessProbe:
    httpGet: {path: /livez, port: https, scheme: HTTPS}
    periodSeconds: 5
mounts:
  - {name: tls, mountPath: /etc/gpuclaim/tls, readOnly: true}
volumes:
  - name: tls
    secret:
      secretName: gpuclaim-extender
      items:
        {{- range list "ca.crt" "client.crt" "client.key" }}
        - {key: {{ . }}, path: {{ . }}}
        {{- end }}
{{- end }}

{{- include "gpuclaim.deployment" (set (include "gpuclaim-scheduler.pod" . | fromYaml) "root" .) }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "gpuclaim.metadata" . | nindent 2 }}
data:
  scheduler.yaml: | {{- include "gpuclaim-scheduler.config" . | nindent 4 }}
