{{- define "gpuclaim-webhook.mutateVmi" -}}
{{ include "gpuclaim-webhook.hook" (list . "vmi" "/mutate/vmi") }}
  failurePolicy: Fail
  rules:
    - {operations: [CREATE], apiGroups: [kubevirt.io], apiVersions: [v1], resources: [virtualmachineinstances]}
  matchConditions:
    - name: uses-gpus
      expression: |- {{- include "gpuclaim-webhook.gpuVmi" . | nindent 8 }}
{{- end }}

{{- define "gpuclaim-webhook.mutatePod" -}}
{{ include "gpuclaim-webhook.hook" (list . "pod" "/mutate/pod") }}
  # A later mutator may add GPUs or affinity terms.
  reinvocationPolicy: IfNeeded
  {{- include "gpuclaim-webhook.gpuPods" . | nindent 2 }}
{{- end }}

{{- /* An allocation shows its driver, so pods with a DRA network card never wait for us. No namespace is exempt. */}}
{{- define "gpuclaim-webhook.validateAllocation" -}}
{{ list (omit (include "gpuclaim-webhook.hook" (list . "allocation" "/validate/allocation") | fromYamlArray | first) "namespaceSelector") | toYaml }}
  failurePolicy: Fail
  rules:
    - {operations: [UPDATE], apiGroups: [resource.k8s.io], apiVersions: [v1], resources: [resourceclaims/status]}
  matchConditions:
    - name: not-our-controller
      expression: request.userInfo.username != {{ printf "system:serviceaccount:%s:gpuclaim-controller" .Release.Namespace | toJson }}
    - name: allocates-gpus
      expression: >-
        !oldObject.?status.?allocation.hasValue() &&
        object.?status.?allocation.?devices.?results.orValue([]).exists(result,
        result.driver in {{ toJson .Values.global.draDrivers }} && !result.?adminAccess.orValue(false))
{{- end }}

{{- define "gpuclaim-webhook.validatePod" -}}
{{ include "gpuclaim-webhook.hook" (list . "pod" "/validate/pod") }}
  {{- include "gpuclaim-webhook.gpuPods" . | nindent 2 }}
{{- end -}}

apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata: {{- include "gpuclaim-webhook.configurationMetadata" . | nindent 2 }}
webhooks:
  {{- include "gpuclaim-webhook.openAtFirstInstall" (list . "gpuclaim-webhook.mutateVmi") | nindent 2 }}
  {{- include "gpuclaim-webhook.stickyPodHook" . | nindent 2 }}
  {{- include "gpuclaim-webhook.openAtFirstInstall" (list . "gpuclaim-webhook.mutatePod") | nindent 2 }}
  {{- include "gpuclaim-webhook.hook" (list . "scheduler-name" "/mutate/pod") | nindent 2 }}
    # For a manifest that spells out the default scheduler, and is applied again. Without us, that only fails.
    failurePolicy: Ignore
    rules:
      - {operations: [UPDATE], apiGroups: [""], apiVersions: [v1], resources: [pods]}
    matchConditions:
      - name: undoes-the-route
        expression: >-
          oldObject.spec.?schedulerName.orValue('') == 'gpuclaim' &&
          object.spec.?schedulerName.orValue('') == 'default-scheduler'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata: {{- include "gpuclaim-webhook.configurationMetadata" . | nindent 2 }}
webhooks:
  {{- include "gpuclaim-webhook.openAtFirstInstall" (list . "gpuclaim-webhook.validatePod") | nindent 2 }}
  {{- include "gpuclaim-webhook.openAtFirstInstall" (list . "gpuclaim-webhook.validateAllocation") | nindent 2 }}
  {{- include "gpuclaim-webhook.hook" (list . "binding" "/validate/binding") | nindent 2 }}
    # A binding does not show whether its pod has GPUs, and the other pods must not depend on us.
    failurePolicy: Ignore
    rules:
      - {operations: [CREATE], apiGroups: [""], apiVersions: [v1], resources: [pods/binding, bindings]}
    matchConditions:
      - name: not-a-scheduler
        expression: >-
          request.userInfo.username != 'system:kube-scheduler' &&
          !authorizer.group('').resource('pods').subresource('binding').check('create').allowed()
  {{- include "gpuclaim-webhook.hook" (list . "claim" "/validate/claim") | nindent 2 }}
    failurePolicy: Fail
    rules:
      - {operations: [CREATE, UPDATE], apiGroups: [gpu.cozystack.io], apiVersions: [v1alpha1], resources: [gpuclaims]}
    # The controller's own writes, finalizers, template claims and members, go on while the webhook is down.
    matchConditions:
      - name: new-order
        expression: oldObject == null || object.?spec != oldObject.?spec
      - name: no-template-claim
        expression: "!(has(object.metadata.labels) && 'gpu.cozystack.io/template-claim' in object.metadata.labels)"
      - name: no-member
        expression: "!object.metadata.?ownerReferences.orValue([]).exists(owner, owner.kind == 'GPUClaimSet')"
  {{- include "gpuclaim-webhook.hook" (list . "claim-set" "/validate/claim-set") | nindent 2 }}
    failurePolicy: Fail
    rules:
      - {operations: [CREATE, UPDATE], apiGroups: [gpu.cozystack.io], apiVersions: [v1alpha1], resources: [gpuclaimsets]}
    matchConditions:
      - name: new-order
        expression: oldObject == null || object.?spec != oldObject.?spec
      - name: no-gang
        expression: "!object.metadata.?labels[?'gpu.cozystack.io/gang'].hasValue()"
  {{- include "gpuclaim-webhook.hook" (list . "class" "/validate/class") | nindent 2 }}
    # A class that slips by gets the condition ResourceNameConflict.
    failurePolicy: Ignore
    rules:
      - {operations: [CREATE, UPDATE], apiGroups: [gpu.cozystack.io], apiVersions: [v1alpha1], resources: [gpuclasses]}
    matchConditions:
      - name: new-spec
        expression: oldObject == null || object.?spec != oldObject.?spec
  {{- include "gpuclaim-webhook.stickyStateHook" . | nindent 2 }}
  {{- include "gpuclaim-webhook.hook" (list . "vm" "/validate/vm") | nindent 2 }}
    # It only warns.
    failurePolicy: Ignore
    rules:
      - {operations: [CREATE, UPDATE], apiGroups: [kubevirt.io], apiVersions: [v1], resources: [virtualmachines]}
    matchConditions:
      - name: names-claims
        expression: |-
          {{ include "gpuclaim-webhook.annotated" "object.metadata" }} ||
          has(object.spec) && has(object.spec.template) && has(object.spec.template.metadata) &&
          {{ include "gpuclaim-webhook.annotated" "object.spec.template.metadata" }}
