{{- /* Templates rather than crds/, which Helm never upgrades. Each is kept on uninstall. */}}
{{- range $path, $_ := .Files.Glob "definitions/*.gpu.cozystack.io.yaml" }}
---
{{ $.Files.Get $path }}
{{- end }}
