# The API server takes the node's name from the pod that the token is bound to.
{{ include "gpuclaim.policy" (list . "gpuclaim-own-node") }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {operations: [CREATE, UPDATE], apiGroups: [gpu.cozystack.io], apiVersions: [v1alpha1], resources: [gpunodes, gpunodes/status]}
  matchConditions:
    - name: agent
      expression: request.userInfo.username == {{ include "gpuclaim.user" . }}
  variables:
    - name: nodes
      expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([])
  validations:
    - expression: size(variables.nodes) > 0
      reason: Forbidden
      message: >-
        this token of the agent is bound to no node: run the agent in its DaemonSet, with the token
        that kubelet mounts
    - expression: size(variables.nodes) == 0 || object.metadata.name in variables.nodes
      reason: Forbidden
      messageExpression: >-
        'the agent on node ' + variables.nodes[0] + ' may write only the GPUNode of that name, not ' +
        object.metadata.name + ': set --node-name to the node it runs on'
    - expression: oldObject == null || object.?status.?reserved == oldObject.?status.?reserved
      reason: Forbidden
      message: status.reserved keeps DRA devices for their claims, and only gpuclaim's controller changes it
