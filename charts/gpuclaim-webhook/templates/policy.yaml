# The webhook reads these annotations on create alone, so nobody may change them afterwards.
{{- $names := list "claims" "claim-set" "gang-size" "borrow" }}
{{ include "gpuclaim.policy" (list . "gpuclaim-frozen-annotation") }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      # A write to a pod's status can change its annotations too.
      - {operations: [UPDATE], apiGroups: [""], apiVersions: [v1], resources: [pods, pods/status]}
      - {operations: [UPDATE], apiGroups: [kubevirt.io], apiVersions: [v1], resources: [virtualmachineinstances]}
  # The API server copies a pod once for the conditions, and three more times if they hold.
  matchConditions:
    - name: changes-one
      expression: >-
        {{ toJson $names }}.exists(name,
        object.metadata.?annotations[?('gpu.cozystack.io/' + name)] !=
        oldObject.metadata.?annotations[?('gpu.cozystack.io/' + name)])
  validations:
    {{- range $names }}
    - expression: >-
        object.metadata.?annotations[?'gpu.cozystack.io/{{ . }}'] ==
        oldObject.metadata.?annotations[?'gpu.cozystack.io/{{ . }}']
      reason: Forbidden
      message: >-
        the annotation gpu.cozystack.io/{{ . }} cannot be added, changed or removed once a pod or VMI
        exists: change it in the template of the VirtualMachine or workload, then restart that, or
        create a new pod
    {{- end }}
