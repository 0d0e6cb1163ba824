# Install it in the controller's namespace.
global:
  imagePullSecrets: []

# One leads, the other stands by.
replicas: 2
podDisruptionBudget:
  enabled: true
# The leader holds all pods and nodes, as the cluster's own scheduler does, so it has no limit.
resources:
  requests: {cpu: 100m, memory: 128Mi}
priorityClassName: system-cluster-critical
# A ResourceQuota for that class. GKE admits no pod of a critical class without one.
resourceQuota:
  enabled: true
nodeSelector:
  kubernetes.io/os: linux
tolerations: []

# Has the API server serve the leader's Lease ahead of other requests.
flowSchema:
  enabled: true

image:
  # global.imageRegistry does not apply: this image is Kubernetes' own.
  repository: registry.k8s.io/kube-scheduler
  # Empty: the cluster's version, as Helm sees it at each install or upgrade.
  tag: ""
  # Takes the place of the tag.
  digest: ""
  pullPolicy: IfNotPresent

# json or text.
logFormat: json
env: []
podLabels: {}
podAnnotations: {}
affinity: {}

# Added to the profile's pluginConfig, for what the cluster's own scheduler has there.
pluginConfig: []

# A PrometheusRule. It reads the controller's metrics, so that chart's serviceMonitor must be on.
alerts:
  enabled: false
  labels: {}
