{{ include "gpuclaim.account" . }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {{- include "gpuclaim.clusterMetadata" . | nindent 2 }}
rules:
  # The policy gpuclaim-own-node narrows the writes to the agent's own node.
  - apiGroups: [gpu.cozystack.io]
    resources: [gpunodes]
    verbs: [get, create]
  - apiGroups: [gpu.cozystack.io]
    resources: [gpunodes/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list]
