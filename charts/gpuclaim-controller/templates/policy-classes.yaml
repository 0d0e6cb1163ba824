{{ include "gpuclaim.policy" (list . "gpuclaim-classes") }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {operations: [UPDATE], apiGroups: [gpu.cozystack.io], apiVersions: [v1alpha1], resources: [gpuclasses]}
  matchConditions:
    - name: in-use
      expression: "'gpu.cozystack.io/class-protection' in oldObject.metadata.?finalizers.orValue([])"
  variables:
    {{- include "gpuclaim-controller.actors" . | nindent 4 }}
    - name: editable
      expression: "['displayName', 'nodeSelector', 'tolerations', 'onCordon', 'defaultReleaseAfterIdle', 'maxReleaseAfterIdle', 'virtualGPUOptions', 'defaultWhenIdle', 'reclaimGrace', 'placeholder']"
    # Any other field, so that a new one is frozen until it is listed above.
    - name: changed
      expression: >-
        dyn(oldObject.spec).filter(field, !(field in variables.editable) &&
        dyn(object.spec)[?field] != dyn(oldObject.spec)[?field]) +
        dyn(object.spec).filter(field, !(field in variables.editable) && !(field in dyn(oldObject.spec)))
  validations:
    - expression: >-
        {{ include "gpuclaim-controller.keepsFinalizer" "gpu.cozystack.io/class-protection" }} ||
        variables.trusted
      reason: Forbidden
      message: >-
        only gpuclaim's controller removes the finalizer gpu.cozystack.io/class-protection, once no
        claim holds the class: delete its claims, which `kubectl get gpuclaims -A` lists
    # No override here: those who edit classes are cluster admins, who all have it.
    - expression: size(variables.changed) == 0
      reason: Forbidden
      messageExpression: >-
        'claims hold this class, so spec.' + variables.changed.map(field, string(field)).join(', spec.') +
        ' cannot change: create a new class, or delete the claims first; only ' +
        variables.editable.join(', ') + ' may change while it is in use'
