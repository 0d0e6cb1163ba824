# Without the webhook, a workload that names claims would start with no GPUs and no error. So this outlives
# `helm uninstall`, as the claims do.
{{- $metadata := dict "name" "gpuclaim-no-start-without-gpus" "labels" (dict "app.kubernetes.io/part-of" "gpuclaim") "annotations" (dict "helm.sh/resource-policy" "keep") }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {{- toYaml $metadata | nindent 2 }}
spec:
  policyName: {{ $metadata.name }}
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {{- toYaml $metadata | nindent 2 }}
spec:
  failurePolicy: Ignore
  matchConstraints:
    resourceRules:
      - {operations: [CREATE], apiGroups: [""], apiVersions: [v1], resources: [pods]}
      - {operations: [CREATE], apiGroups: [kubevirt.io], apiVersions: [v1], resources: [virtualmachineinstances]}
  matchConditions:
    - name: names-claims
      expression: >-
        object.metadata.?annotations[?'gpu.cozystack.io/claims'].hasValue() ||
        object.metadata.?annotations[?'gpu.cozystack.io/claim-set'].hasValue()
  variables:
    - name: spec
      expression: dyn(object).spec
  validations:
    # A device is a resource with a domain in its name.
    - expression: >-
        size(variables.spec.?domain.?devices.?gpus.orValue([])) > 0 ||
        variables.spec.?resourceClaims.orValue([]).exists(it, it.?resourceClaimName.orValue('').startsWith('gpuclaim-')) ||
        (variables.spec.?containers.orValue([]) + variables.spec.?initContainers.orValue([]))
        .exists(container, container.?resources.?limits.orValue({}).exists(name, name.contains('/')))
      reason: Forbidden
      message: >-
        it names claims in gpu.cozystack.io/claims or gpu.cozystack.io/claim-set, but would start with no GPUs:
        gpuclaim's webhook is not installed,
        or this namespace is exempt from it. Install gpuclaim again, or replace the annotation
        with a request for GPUs by resource name; `kubectl gpu eject` prints that change for each VM
