apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: gpuclaim-placeholder
  labels: {{- include "gpuclaim.labels" . | nindent 4 }}
# The highest that is not a system class, so that no tenant's pod takes what an idle claim holds.
value: 1000000000
preemptionPolicy: Never
description: For the pods that hold the resources of idle GPUClaims.
---
{{ include "gpuclaim.policy" (list . "gpuclaim-placeholders") }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {operations: [CREATE], apiGroups: [""], apiVersions: [v1], resources: [pods]}
  matchConditions:
    - name: of-that-priority-or-by-the-controller
      expression: >-
        object.spec.?priorityClassName.orValue('') == 'gpuclaim-placeholder' ||
        request.userInfo.username == {{ include "gpuclaim.user" . }}
  validations:
    - expression: >-
        request.userInfo.username == {{ include "gpuclaim.user" . }}
      reason: Forbidden
      message: the PriorityClass gpuclaim-placeholder is for gpuclaim's placeholders alone, so name another
    # Other webhooks may have added containers or rewritten the image, so this looks at the pod's rights.
    - expression: >-
        request.userInfo.username != {{ include "gpuclaim.user" . }} ||
        object.spec.?serviceAccountName.orValue('default') == 'default' &&
        !object.spec.?automountServiceAccountToken.orValue(true) &&
        !object.spec.?hostNetwork.orValue(false) && !object.spec.?hostPID.orValue(false) && !object.spec.?hostIPC.orValue(false) &&
        object.spec.?volumes.orValue([]).all(volume, !has(volume.hostPath) && !has(volume.secret)) &&
        object.spec.containers.all(container, !container.?securityContext.?privileged.orValue(false)) &&
        object.spec.?initContainers.orValue([]).all(container, !container.?securityContext.?privileged.orValue(false))
      reason: Forbidden
      message: gpuclaim's controller creates no pod that has an account, a Secret's volume, or a way onto its node
