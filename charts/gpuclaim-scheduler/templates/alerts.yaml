{{ include "gpuclaim.alerts" . }}
