# A gang's set has its pods' priority and tolerations, and the webhook is not asked about it.
{{ include "gpuclaim.policy" (list . "gpuclaim-claim-sets") }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {operations: [CREATE, UPDATE], apiGroups: [gpu.cozystack.io], apiVersions: [v1alpha1], resources: [gpuclaimsets]}
  variables:
    {{- include "gpuclaim-controller.actors" . | nindent 4 }}
    - name: isGang
      expression: object.metadata.?labels[?'gpu.cozystack.io/gang'].hasValue()
    - name: wasGang
      expression: oldObject != null && oldObject.metadata.?labels[?'gpu.cozystack.io/gang'].hasValue()
  validations:
    - expression: variables.isGang == variables.wasGang || variables.trusted
      reason: Forbidden
      message: >-
        only gpuclaim's controller sets or removes the label gpu.cozystack.io/gang: leave it out of your
        own claim sets; for a gang, put the annotation gpu.cozystack.io/gang-size on the pod template
    - expression: "!variables.wasGang || object.spec == oldObject.spec || variables.trusted"
      reason: Forbidden
      message: >-
        the spec of a gang's claim set follows its pods: change their template, and create them anew
