# Creating a claim with our finalizer is allowed: that is how a backup is restored.
{{ include "gpuclaim.policy" (list . "gpuclaim-claims") }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {operations: [CREATE, UPDATE], apiGroups: [gpu.cozystack.io], apiVersions: [v1alpha1], resources: [gpuclaims]}
  matchConditions:
    {{- include "gpuclaim-controller.notTheController" . | nindent 4 }}
  variables:
    {{- include "gpuclaim-controller.actors" . | nindent 4 }}
    - name: mark
      expression: object.metadata.?labels[?'gpu.cozystack.io/template-claim']
    - name: wasTemplate
      expression: oldObject != null && oldObject.metadata.?labels[?'gpu.cozystack.io/template-claim'].hasValue()
    {{- range $name, $claim := dict "setBefore" "oldObject" "setAfter" "object" }}
    - name: {{ $name }}
      expression: >-
        {{ $claim }} == null ? [] :
        {{ $claim }}.metadata.?ownerReferences.orValue([]).filter(owner, owner.kind == 'GPUClaimSet')
        .map(owner, [owner.name, owner.uid, dyn(owner.?controller.orValue(false)),
        dyn({{ $claim }}.metadata.?labels[?'gpu.cozystack.io/claim-set'].orValue('')),
        dyn({{ $claim }}.metadata.?labels[?'gpu.cozystack.io/gang'].orValue('-'))])
    {{- end }}
  validations:
    - expression: >-
        oldObject == null ||
        {{ include "gpuclaim-controller.keepsFinalizer" "gpu.cozystack.io/claim-protection" }} ||
        variables.trusted
      reason: Forbidden
      message: >-
        only gpuclaim's controller removes the finalizer gpu.cozystack.io/claim-protection, once the
        claim is no longer in use: stop the VM or delete the pod that status.attachedTo names
    - expression: >-
        (variables.wasTemplate
        ? variables.mark == oldObject.metadata.?labels[?'gpu.cozystack.io/template-claim']
        : !variables.mark.hasValue()) || variables.trusted
      reason: Forbidden
      message: >-
        only gpuclaim's controller sets, changes or removes the label gpu.cozystack.io/template-claim:
        leave it out of your own claims; for a claim that lives as long as its workload, put a
        claimTemplate in the workload's annotation gpu.cozystack.io/claims
    - expression: >-
        !variables.wasTemplate || object.spec == oldObject.spec &&
        (object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences || variables.garbageCollector) ||
        variables.trusted
      reason: Forbidden
      message: >-
        the spec and owner of a template claim follow its workload: change the claimTemplate in the
        workload's annotation gpu.cozystack.io/claims, then restart the workload
    - expression: >-
        variables.setAfter == variables.setBefore ||
        variables.garbageCollector && size(variables.setAfter) == 0 || variables.trusted
      reason: Forbidden
      message: >-
        only gpuclaim's controller makes a claim a member of a GPUClaimSet: leave that ownerReference and
        the labels gpu.cozystack.io/claim-set and gpu.cozystack.io/gang as they are, and scale the set instead
    - expression: size(variables.setBefore) == 0 || object.spec == oldObject.spec || variables.trusted
      reason: Forbidden
      message: >-
        the spec of a member follows its GPUClaimSet: change spec.template there
