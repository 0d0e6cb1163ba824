{{ include "gpuclaim.deployment" (dict "root" .) }}
{{ include "gpuclaim.network" . }}
