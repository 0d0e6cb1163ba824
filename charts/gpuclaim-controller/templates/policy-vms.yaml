# RBAC cannot limit `patch` to one annotation.
{{ include "gpuclaim.policy" (list . "gpuclaim-vms") }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {operations: [UPDATE], apiGroups: [kubevirt.io], apiVersions: ["*"], resources: [virtualmachines, virtualmachineinstances]}
  matchConditions:
    - name: by-the-controller
      expression: >-
        request.userInfo.username == {{ include "gpuclaim.user" . }}
  variables:
    - name: before
      expression: oldObject.metadata.?annotations.orValue({})
    - name: after
      expression: object.metadata.?annotations.orValue({})
  validations:
    - expression: >-
        object.?spec == oldObject.?spec &&
        object.?status == oldObject.?status &&
        object.metadata.?labels == oldObject.metadata.?labels &&
        object.metadata.?finalizers == oldObject.metadata.?finalizers &&
        object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences &&
        variables.before.all(key, key == 'gpu.cozystack.io/retry' || key in variables.after) &&
        variables.after.all(key, key == 'gpu.cozystack.io/retry' ||
        key in variables.before && variables.before[key] == variables.after[key])
      reason: Forbidden
      message: gpuclaim's controller changes nothing on a VM but the annotation gpu.cozystack.io/retry
