{{ include "gpuclaim.account" . }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {{- include "gpuclaim.clusterMetadata" . | nindent 2 }}
rules:
  {{- include "gpuclaim.ledgerRules" . | nindent 2 }}
  - apiGroups: [kubevirt.io]
    resources: [virtualmachines]
    verbs: [list, watch]
  # Wakes a refused VM. A policy holds this to one annotation.
  - apiGroups: [kubevirt.io]
    resources: [virtualmachines, virtualmachineinstances]
    verbs: [patch]
  # Shuts down a VM that borrows, or whose claim has expired with onExpiry Stop.
  - apiGroups: [kubevirt.io]
    resources: [virtualmachineinstances]
    verbs: [delete]
  {{- /* Also with protectNodes off, to take away what was set before. */}}
  # Annotations against scale-down. A policy holds this to those.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [patch]
  # Template claims, members and finalizers.
  - apiGroups: [gpu.cozystack.io]
    resources: [gpuclaims]
    verbs: [create, patch, delete]
  # The claim sets of gangs.
  - apiGroups: [gpu.cozystack.io]
    resources: [gpuclaimsets]
    verbs: [create, delete]
  - apiGroups: [gpu.cozystack.io]
    resources: [gpuclasses, gpuclasses/status, gpuclaims/status, gpuclaimsets/status, gpunodes/status, gpubudgets/status]
    verbs: [patch]
  # The fence of a DRA node whose agent has made no GPUNode.
  - apiGroups: [gpu.cozystack.io]
    resources: [gpunodes]
    verbs: [create]
  # DRA claims. A policy holds `delete` to ours, and `patch` of any other to the drain.
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims]
    verbs: [create, patch, delete]
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims/status]
    verbs: [patch]
  # A change to it has the scheduler try waiting pods again.
  - apiGroups: [resource.k8s.io]
    resources: [deviceclasses]
    resourceNames: [gpuclaim-wake-up]
    verbs: [create, patch]
  # From Kubernetes 1.36 on, a change to an allocation or to reservedFor takes this too.
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims/binding]
    verbs: [update, patch]
  # Pins and gates, the reason for a wait, pods stuck on their pin, borrowers and placeholders.
  - apiGroups: [""]
    resources: [pods]
    verbs: [patch, delete]
  - apiGroups: [""]
    resources: [pods/status]
    verbs: [patch]
  # The scheduler leaves binding to its extender.
  - apiGroups: [""]
    resources: [pods/binding]
    verbs: [create]
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create]
  - apiGroups: [gpu.cozystack.io]
    resources: [gpuusages]
    verbs: [get, list, create, update, delete]
  # Budget notices, and tenants' copies of their usage. A policy holds `create` to the same names.
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [gpuclaim-budget, gpuclaim-usage]
    verbs: [get, list, watch, update, delete]
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [create]
  # Cozystack's usage records.
  - apiGroups: [cozystack.io]
    resources: [workloads]
    verbs: [list, watch, create, update, delete]
  - apiGroups: [cozystack.io]
    resources: [workloadmonitors]
    verbs: [get, create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "gpuclaim.metadata" . | nindent 2 }}
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [gpuclaim-controller]
    verbs: [get, update]
  {{- include "gpuclaim.schedulerLeaseRule" . | nindent 2 }}
  # Placeholders. A policy holds this to pods that can do nothing.
  - apiGroups: [""]
    resources: [pods]
    verbs: [create]
  # The extender's certificates.
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [gpuclaim-extender]
    verbs: [get]
  # RBAC cannot limit `create` to one name.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create]
---
{{ include "gpuclaim.binding" (list . "Role") }}
