# RBAC cannot limit `patch` to some annotations.
{{ include "gpuclaim.policy" (list . "gpuclaim-node-annotations") }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {operations: [UPDATE], apiGroups: [""], apiVersions: [v1], resources: [nodes]}
  matchConditions:
    - name: by-the-controller
      expression: >-
        request.userInfo.username == {{ include "gpuclaim.user" . }}
  variables:
    - name: ours
      expression: >-
        ['cluster-autoscaler.kubernetes.io/scale-down-disabled', 'karpenter.sh/do-not-disrupt', 'gpu.cozystack.io/protected']
    - name: before
      expression: oldObject.metadata.?annotations.orValue({})
    - name: after
      expression: object.metadata.?annotations.orValue({})
  validations:
    - expression: >-
        object.?spec == oldObject.?spec &&
        object.metadata.?labels == oldObject.metadata.?labels &&
        object.metadata.?finalizers == oldObject.metadata.?finalizers &&
        object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences &&
        variables.before.all(key, key in variables.ours || key in variables.after) &&
        variables.after.all(key, key in variables.ours ||
        key in variables.before && variables.before[key] == variables.after[key])
      reason: Forbidden
      message: gpuclaim's controller changes nothing on a node but the annotations against scale-down
