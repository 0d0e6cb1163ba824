{{ include "gpuclaim.priorityQuota" . }}
