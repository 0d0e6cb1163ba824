# The webhook reads these annotations on create alone, so nobody may change them afterwards.
{{ include "gpuclaim.policy" (list . "gpuclaim-frozen-annotation") }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      # A write to a pod's status can change its annotations too.
      - {operations: [UPDATE], apiGroups: [""], apiVersions: [v1], resources: [pods, pods/status]}
      - {operations: [UPDATE], apiGroups: [kubevirt.io], apiVersions: [v1], resources: [virtualmachineinstances]}
  validations:
    {{- range list "claims" "claim-set" "gang-size" "borrow" }}
    - expression: >-
        object.metadata.?annotations[?'gpu.cozystack.io/{{ . }}'] ==
        oldObject.metadata.?annotations[?'gpu.cozystack.io/{{ . }}']
      reason: Forbidden
      message: >-
        the annotation gpu.cozystack.io/{{ . }} cannot be added, changed or removed once a pod or VMI
        exists: change it in the template of the VirtualMachine or workload, then restart that, or
        create a new pod
    {{- end }}
