# A workload whose annotation is misspelt or misplaced never reaches the webhook, and nobody sees the webhook's
# warnings about a pod that a controller creates. As a policy, this needs none of our services. It only warns.
{{ include "gpuclaim.policy" (list . "gpuclaim-typos" "Warn") }}
spec:
  failurePolicy: Ignore
  matchConstraints:
    resourceRules:
      - {operations: [CREATE], apiGroups: [""], apiVersions: [v1], resources: [pods]}
      - {operations: [CREATE], apiGroups: [kubevirt.io], apiVersions: [v1], resources: [virtualmachineinstances]}
      - {operations: [CREATE, UPDATE], apiGroups: [apps], apiVersions: [v1], resources: [deployments, statefulsets, daemonsets, replicasets]}
      - {operations: [CREATE, UPDATE], apiGroups: [batch], apiVersions: [v1], resources: [jobs, cronjobs]}
      - {operations: [CREATE, UPDATE], apiGroups: [kubevirt.io], apiVersions: [v1], resources: [virtualmachines]}
      - {operations: [CREATE, UPDATE], apiGroups: [pool.kubevirt.io], apiVersions: ["*"], resources: [virtualmachinepools]}
  # Spares most pods the rules below. Only an odd key, a borrower or an init container can get a pod a warning.
  matchConditions:
    - name: may-warn
      expression: >-
        request.kind.kind != 'Pod' ||
        object.metadata.?labels.orValue({}).exists(key,
        key != 'gpu.cozystack.io/claim-reference' && key.matches('(?i)cozy|gpu')) ||
        object.metadata.?annotations.orValue({}).exists(key, key.matches('(?i)cozy|gpu') &&
        (key != 'gpu.cozystack.io/claims' || has(dyn(object).spec.initContainers)))
  variables:
    # A CronJob's template of a Job, or a pool's of a VM.
    - name: between
      expression: dyn(object).?spec.?jobTemplate.or(dyn(object).?spec.?virtualMachineTemplate)
    - name: template
      expression: variables.between.orValue(dyn(object)).?spec.?template
    - name: metadata
      expression: >-
        [dyn(object), dyn(variables.between.orValue({})), dyn(variables.template.orValue({}))].map(it, it.?metadata.orValue({}))
    {{- range $field, $known := dict "annotations" "['claims', 'claim-set', 'gang-size', 'borrow', 'held-for', 'node', 'migrated', 'retry']" "labels" "['claim-reference', 'placeholder']" }}
    - name: {{ $field }}
      expression: >-
        variables.metadata.map(it, it.?{{ $field }}.orValue({}).filter(key,
        key.matches('(?i)^(gpu[.]cozystack[.]io[/.].*|(.*cozy.*|gpu|gpu-?claim.*)/(claims?|claim-?sets?|gang-?size|borrow))$') &&
        !{{ $known }}.exists(name, key == 'gpu.cozystack.io/' + name))).filter(keys, size(keys) > 0)
    {{- end }}
    - name: pod
      expression: variables.template.orValue(dyn(object))
    - name: claims
      expression: string(variables.pod.?metadata.?annotations[?'gpu.cozystack.io/claims'].orValue(''))
    - name: claimSet
      expression: variables.template.orValue({}).?metadata.?annotations[?'gpu.cozystack.io/claim-set']
    - name: gangSize
      expression: variables.template.orValue({}).?metadata.?annotations[?'gpu.cozystack.io/gang-size']
    - name: isGangSize
      expression: >-
        string(variables.gangSize.orValue('')).matches('^ *[0-9]{1,4} *$') &&
        int(string(variables.gangSize.value()).trim()) >= 1 && int(string(variables.gangSize.value()).trim()) <= 1024
    - name: job
      expression: variables.between.orValue(dyn(object)).?spec.orValue({})
    - name: isJob
      expression: request.kind.group == 'batch'
    - name: namesAny
      expression: variables.claims != '' || variables.pod.?metadata.?annotations[?'gpu.cozystack.io/claim-set'].hasValue()
    {{- range list "containers" "initContainers" }}
    # A device is a resource with a domain in its name.
    - name: {{ . }}Ask
      expression: >-
        variables.pod.?spec.?{{ . }}.orValue([]).exists(it, it.?resources.?limits.orValue({}).exists(name, name.contains('/')))
    {{- end }}
  validations:
    - expression: size(variables.annotations) == 0
      messageExpression: >-
        'gpuclaim does not know the annotation ' + string(variables.annotations[0][0]) +
        ', so it has no effect. GPUs are asked for with gpu.cozystack.io/claims, ' +
        'gpu.cozystack.io/claim-set, gpu.cozystack.io/gang-size or gpu.cozystack.io/borrow'
    - expression: size(variables.labels) == 0
      messageExpression: >-
        'gpuclaim does not read the label ' + string(variables.labels[0][0]) +
        '. GPUs are asked for with gpu.cozystack.io/claims, gpu.cozystack.io/claim-set, ' +
        'gpu.cozystack.io/gang-size or gpu.cozystack.io/borrow, under annotations'
    {{- range list "claims" "claim-set" "gang-size" "borrow" }}
    - expression: >-
        !variables.template.hasValue() ||
        {{- if hasPrefix "claim" . }}{{/* The webhook says this of a VirtualMachine. */}} request.kind.kind == 'VirtualMachine' ||{{ end }}
        variables.metadata[2].?annotations[?'gpu.cozystack.io/{{ . }}'].hasValue() ||
        !variables.metadata.exists(it, it.?annotations[?'gpu.cozystack.io/{{ . }}'].hasValue())
      messageExpression: >-
        'the annotation gpu.cozystack.io/{{ . }} has no effect where it is. Put it in ' +
        (request.kind.kind == 'CronJob' ? 'spec.jobTemplate.' :
        request.kind.kind == 'VirtualMachinePool' ? 'spec.virtualMachineTemplate.' : '') +
        'spec.template.metadata.annotations'
    {{- end }}
    - expression: variables.pod.?metadata.?annotations[?'gpu.cozystack.io/borrow'].orValue('true') in ['true', 'false']
      message: gpu.cozystack.io/borrow has an effect only with the value "true"
    # The webhook says this of a pod.
    - expression: >-
        !variables.namesAny || !variables.template.hasValue() || variables.containersAsk ||
        size(variables.pod.?spec.?containers.orValue([])) < 2 ||
        variables.pod.spec.containers.exists(it, it.name ==
        variables.pod.metadata.annotations[?'kubectl.kubernetes.io/default-container'].orValue(''))
      messageExpression: >-
        'the GPUs go to the first container, ' + string(variables.pod.spec.containers[0].name) +
        '. For another, name it in the annotation kubectl.kubernetes.io/default-container'
    - expression: "!variables.namesAny || !variables.initContainersAsk || variables.containersAsk"
      message: only an init container asks for GPUs, so the other containers get none. Ask for them there too
    # With one replica, any percentage of unavailable pods below 100 rounds down to none.
    - expression: >-
        request.kind.kind != 'Deployment' || variables.claims == '' ||
        (variables.claims.contains('claimTemplate') && !variables.claims.contains('"claim"')) ||
        (dyn(object).spec.replicas <= 1 &&
        !string(dyn(object).spec.strategy.?rollingUpdate.?maxUnavailable.orValue(1)).matches('^(0|[0-9]{1,2}%)$'))
      message: >-
        a claim serves one pod at a time, so a second replica or the new pod of a rolling update waits for ever.
        Use a GPUClaimSet, or one replica and the strategy Recreate, or a claimTemplate
    # The webhook refuses the pods of these, which their owner's author does not see.
    - expression: "!variables.gangSize.hasValue() || variables.isGangSize"
      message: gpu.cozystack.io/gang-size must be a number from 1 to 1024, such as "4", or no pod is created
    - expression: >-
        request.kind.kind == 'VirtualMachine' ||
        string(variables.claimSet.orValue('set')).matches('^ *[a-z0-9]([-a-z0-9.]*[a-z0-9])? *$')
      message: gpu.cozystack.io/claim-set must be the name of one GPUClaimSet, or no pod is created
    - expression: "!variables.gangSize.hasValue() || !variables.claimSet.hasValue()"
      message: >-
        gpu.cozystack.io/gang-size makes a claim set and gpu.cozystack.io/claim-set names one, so no pod is created.
        Remove one
    - expression: >-
        !variables.isJob || !variables.claims.contains('{index}') || variables.job.?completionMode.orValue('') == 'Indexed'
      message: "only the pods of an Indexed Job have an {index}, so no pod is created. Set completionMode: Indexed"
    - expression: >-
        !variables.isJob || !variables.isGangSize ||
        int(string(variables.gangSize.value()).trim()) <= variables.job.?parallelism.orValue(1)
      message: >-
        gpu.cozystack.io/gang-size is above the Job's parallelism, so GPUs are booked that no pod uses. Make them equal
    - expression: >-
        request.kind.kind != 'Deployment' || !variables.gangSize.hasValue() || dyn(object).spec.strategy.type == 'Recreate'
      message: >-
        the new pods of a rolling update are a gang of their own, and wait until all their GPUs are free beside the old
        ones. Use a GPUClaimSet, or the strategy Recreate
