# The webhook reads the annotation on create alone, so nobody may change it afterwards.
{{ include "gpuclaim.policy" (list . "gpuclaim-frozen-annotation") }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      # A write to a pod's status can change its annotations too.
      - {operations: [UPDATE], apiGroups: [""], apiVersions: [v1], resources: [pods, pods/status]}
      - {operations: [UPDATE], apiGroups: [kubevirt.io], apiVersions: [v1], resources: [virtualmachineinstances]}
  validations:
    - expression: >-
        object.metadata.?annotations[?'gpu.cozystack.io/claims'] ==
        oldObject.metadata.?annotations[?'gpu.cozystack.io/claims']
      reason: Forbidden
      message: >-
        the annotation gpu.cozystack.io/claims cannot be added, changed or removed once a pod or VMI
        exists: change it in the template of the VirtualMachine or workload, then restart that, or
        create a new pod
