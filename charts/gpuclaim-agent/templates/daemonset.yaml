{{- define "gpuclaim-agent.pod" -}}
# Kubelet's pod-resources socket is open to root alone. The container has no capabilities.
user: 0
args:
  - --sysfs=/host/sys
  - --procfs=/host/proc
  - --pod-resources-socket=/host/pod-resources/kubelet.sock
  - --interval={{ .Values.interval }}
mounts:
  - {name: sys, mountPath: /host/sys, readOnly: true}
  - {name: proc-driver, mountPath: /host/proc/driver, readOnly: true}
  - {name: pod-resources, mountPath: /host/pod-resources, readOnly: true}
volumes:
  # All of it, since the entries under bus/pci/devices are links.
  - name: sys
    hostPath: {path: /sys, type: Directory}
  # The narrowest part of /proc that every node has; nvidia/ appears in it when the driver loads.
  - name: proc-driver
    hostPath: {path: /proc/driver, type: Directory}
  # The folder, since kubelet replaces the socket when it restarts.
  - name: pod-resources
    hostPath:
      path: {{ printf "%s/pod-resources" (trimSuffix "/" .Values.kubeletRoot) | quote }}
      type: Directory
{{- end }}

{{- $pod := include "gpuclaim-agent.pod" . | fromYaml -}}
apiVersion: apps/v1
kind: DaemonSet
metadata: {{- include "gpuclaim.metadata" . | nindent 2 }}
spec:
  updateStrategy:
    rollingUpdate: {maxUnavailable: 25%}
  selector:
    matchLabels: {{- include "gpuclaim.selector" . | nindent 6 }}
  template: {{- include "gpuclaim.pod" (set $pod "root" .) | nindent 4 }}
{{ include "gpuclaim.network" . }}
