# RBAC cannot limit `create` to one name.
{{ include "gpuclaim.policy" (list . "gpuclaim-budget-notices") }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {operations: [CREATE], apiGroups: [""], apiVersions: [v1], resources: [configmaps]}
  matchConditions:
    - name: by-the-controller
      expression: >-
        request.userInfo.username == {{ include "gpuclaim.user" . }}
  validations:
    - expression: object.metadata.name in ['gpuclaim-budget', 'gpuclaim-usage']
      reason: Forbidden
      message: gpuclaim's controller creates no ConfigMap but gpuclaim-budget and gpuclaim-usage
