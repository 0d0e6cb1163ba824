# Our services run on kind's real workers, from the images that were loaded there.
webhook: &service
  image:
    pullPolicy: Never
  nodeSelector:
    e2e.gpu.cozystack.io/real: "true"
  tolerations:
    - {key: CriticalAddonsOnly, operator: Exists}
controller: *service
agent: *service
scheduler:
  nodeSelector:
    e2e.gpu.cozystack.io/real: "true"
  tolerations:
    - {key: CriticalAddonsOnly, operator: Exists}
