{{ include "gpuclaim.leaseFlow" . }}
