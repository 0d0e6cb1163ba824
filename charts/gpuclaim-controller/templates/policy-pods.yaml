# What the ledger believes about a GPU pod: that it waits, where it is pinned, and whose it is.
{{ include "gpuclaim.policy" (list . "gpuclaim-pods") }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      # A write to a pod's status can change its labels and annotations too.
      - {operations: [UPDATE], apiGroups: [""], apiVersions: [v1], resources: [pods, pods/status]}
  matchConditions:
    {{- include "gpuclaim-controller.notTheController" . | nindent 4 }}
    - name: gated-routed-or-pinned
      expression: >-
        oldObject.spec.?schedulerName.orValue('') == 'gpuclaim' ||
        oldObject.spec.?schedulingGates.orValue([]).exists(gate, gate.name == 'gpu.cozystack.io/claims') ||
        oldObject.metadata.?annotations[?'gpu.cozystack.io/node'].hasValue() ||
        object.metadata.?annotations[?'gpu.cozystack.io/node'].hasValue()
  variables:
    {{- include "gpuclaim-controller.actors" . | nindent 4 }}
    {{- range $name, $pod := dict "before" "oldObject" "after" "object" }}
    - name: {{ $name }}Gated
      expression: {{ $pod }}.spec.?schedulingGates.orValue([]).exists(gate, gate.name == 'gpu.cozystack.io/claims')
    - name: {{ $name }}Vmi
      expression: >-
        {{ $pod }}.metadata.?ownerReferences.orValue([])
        .filter(owner, owner.kind == 'VirtualMachineInstance' && owner.?controller.orValue(false))
        .map(owner, [owner.apiVersion, owner.name, owner.uid])
    {{- end }}
  validations:
    - expression: "!variables.beforeGated || variables.afterGated || variables.trusted"
      reason: Forbidden
      message: >-
        only gpuclaim's controller removes the scheduling gate gpu.cozystack.io/claims, once the pod's
        GPUs are booked: the pod's condition gpu.cozystack.io/ClaimsReady says what it waits for; to
        give up, delete the pod
    - expression: >-
        object.metadata.?annotations[?'gpu.cozystack.io/node'] ==
        oldObject.metadata.?annotations[?'gpu.cozystack.io/node'] || variables.trusted
      reason: Forbidden
      message: >-
        the annotation gpu.cozystack.io/node records where gpuclaim pinned the pod: leave it as it is;
        to choose a node, create a new pod with a nodeSelector
    - expression: >-
        object.metadata.?annotations[?'gpu.cozystack.io/migrated'] ==
        oldObject.metadata.?annotations[?'gpu.cozystack.io/migrated'] || variables.trusted
      reason: Forbidden
      message: >-
        the annotation gpu.cozystack.io/migrated records that a VM has arrived in the pod: leave it as it is
    - expression: >-
        ['kubevirt.io/created-by', 'kubevirt.io/migrationJobUID'].all(label,
        object.metadata.?labels[?label] == oldObject.metadata.?labels[?label]) || variables.trusted
      reason: Forbidden
      message: >-
        the labels kubevirt.io/created-by and kubevirt.io/migrationJobUID decide whose GPUs a pod uses:
        leave them as they are, or delete the pod
    - expression: >-
        variables.afterVmi == variables.beforeVmi ||
        variables.garbageCollector && size(variables.afterVmi) == 0 || variables.trusted
      reason: Forbidden
      message: >-
        the VirtualMachineInstance that controls a pod decides whose GPUs it uses: leave that
        ownerReference as it is, or delete the pod
