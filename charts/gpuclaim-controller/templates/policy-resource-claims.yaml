# A ResourceClaim of ours holds a GPUClaim's devices. If it went while a pod runs on them, a rival would get them too.
{{ include "gpuclaim.policy" (list . "gpuclaim-resource-claims") }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {operations: [CREATE, UPDATE, DELETE], apiGroups: [resource.k8s.io], apiVersions: [v1], resources: [resourceclaims, resourceclaims/status]}
  matchConditions:
    - name: our-prefix
      expression: "(object == null ? oldObject : object).metadata.name.startsWith('gpuclaim-')"
    # It is trusted, and going through a long reservedFor would slow down each start.
    - name: not-the-controller
      expression: >-
        request.userInfo.username != {{ include "gpuclaim.user" . }}
  variables:
    {{- include "gpuclaim-controller.actors" . | nindent 4 }}
    {{- range $name, $claim := dict "Before" "oldObject" "After" "object" }}
    - name: marks{{ $name }}
      expression: >-
        ['gpu.cozystack.io/held-for', 'gpu.cozystack.io/fence']
        .map(key, {{ $claim }} == null ? '' : {{ $claim }}.metadata.?annotations[?key].orValue(''))
    - name: entries{{ $name }}
      expression: >-
        {{ $claim }}.?status.?reservedFor.orValue([]).filter(entry, entry.resource == 'gpuclaims').map(entry, entry.uid)
    {{- end }}
    - name: wasOurs
      expression: variables.marksBefore[0] != ''
    # They name a generated claim after its pod, which may have our prefix.
    - name: generator
      expression: >-
        request.userInfo.username in ['system:serviceaccount:kube-system:resource-claim-controller',
        'system:kube-controller-manager', 'system:kube-scheduler']
  validations:
    - expression: request.operation != 'CREATE' || variables.generator || variables.trusted
      reason: Forbidden
      message: >-
        ResourceClaims whose names begin with gpuclaim- belong to GPUClaims: choose another name
    - expression: request.operation == 'DELETE' || variables.marksAfter == variables.marksBefore || variables.trusted
      reason: Forbidden
      message: >-
        only gpuclaim's controller sets the annotations gpu.cozystack.io/held-for and gpu.cozystack.io/fence:
        leave them as they are
    - expression: >-
        request.operation != 'DELETE' || !variables.wasOurs || variables.garbageCollector ||
        request.userInfo.username == 'system:serviceaccount:kube-system:namespace-controller' || variables.trusted
      reason: Forbidden
      message: >-
        this ResourceClaim holds the devices of a GPUClaim: delete that GPUClaim instead
    - expression: >-
        request.operation != 'UPDATE' || !variables.wasOurs ||
        ({{ include "gpuclaim-controller.keepsFinalizer" "gpu.cozystack.io/claim-protection" }}) &&
        (object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences || variables.garbageCollector) ||
        variables.trusted
      reason: Forbidden
      message: >-
        only gpuclaim's controller changes the finalizer gpu.cozystack.io/claim-protection and the owner of this
        ResourceClaim: stop the VM or delete the pod that uses it, and delete its GPUClaim
    # One without our entry has been handed back by `kubectl gpu eject`, for Kubernetes to empty.
    - expression: >-
        request.operation != 'UPDATE' || !variables.wasOurs ||
        variables.entriesAfter == variables.entriesBefore &&
        (object.?status.?allocation == oldObject.?status.?allocation ||
        size(variables.entriesBefore) == 0 && !object.?status.?allocation.hasValue()) || variables.trusted
      reason: Forbidden
      message: >-
        only gpuclaim's controller changes the allocation of this ResourceClaim, and the GPUClaim's entry in its
        reservedFor: resize or delete the GPUClaim instead
---
# RBAC cannot limit the controller to its own ResourceClaims.
{{ include "gpuclaim.policy" (list . "gpuclaim-others-resource-claims") }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {operations: [UPDATE, DELETE], apiGroups: [resource.k8s.io], apiVersions: [v1], resources: [resourceclaims, resourceclaims/status]}
  matchConditions:
    - name: by-the-controller
      expression: >-
        request.userInfo.username == {{ include "gpuclaim.user" . }}
    - name: not-ours
      expression: "!oldObject.metadata.?annotations[?'gpu.cozystack.io/held-for'].hasValue()"
  validations:
    - expression: >-
        request.operation == 'UPDATE' && object.?status == oldObject.?status && !object.?status.?allocation.hasValue() &&
        object.metadata.?labels == oldObject.metadata.?labels &&
        object.metadata.?annotations == oldObject.metadata.?annotations &&
        object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences &&
        object.metadata.?finalizers.orValue([]) ==
        oldObject.metadata.?finalizers.orValue([]).filter(name, name != 'resource.kubernetes.io/delete-protection')
      reason: Forbidden
      message: >-
        gpuclaim's controller changes nothing on another's ResourceClaim but Kubernetes' finalizer, while it has no
        allocation
---
# Such a pod passes the webhook and waits at the gate. Any other could run on the devices of a GPUClaim unasked.
{{ include "gpuclaim.policy" (list . "gpuclaim-pods-name-claims") }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {operations: [CREATE], apiGroups: [""], apiVersions: [v1], resources: [pods]}
  matchConditions:
    - name: names-ours
      expression: object.spec.?resourceClaims.orValue([]).exists(it, it.?resourceClaimName.orValue('').startsWith('gpuclaim-'))
  validations:
    - expression: >-
        object.spec.?schedulingGates.orValue([]).exists(gate, gate.name == 'gpu.cozystack.io/claims') &&
        ['gpu.cozystack.io/claims', 'gpu.cozystack.io/claim-set'].exists(key, key in object.metadata.?annotations.orValue({}))
      reason: Forbidden
      message: >-
        ResourceClaims whose names begin with gpuclaim- belong to GPUClaims, and only gpuclaim's webhook gives them to
        a pod: take it out of resourceClaims, and name the GPUClaim in the annotation gpu.cozystack.io/claims
