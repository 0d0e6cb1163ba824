# Settings. ../gpuclaim/values.yaml explains each; give every gpuclaim release the same ones.
global:
  enabled: true
  rawResourceNames: booked
  resourceNamePrefixes: [nvidia.com/, amd.com/, gpu.intel.com/]
  resourceNames: []
  ignoredResourceNames: []
  draDrivers: [gpu.nvidia.com, gpu.amd.com, gpu.intel.com]
  exemptNamespaces: [kube-system, gpu-operator, nvidia-gpu-operator]
  whenNotReady: gate
  routeTo: gpuclaim
  lostCapacityGrace: 5m
  starvationAfter: 15m
  replanEvery: 10m
  usageRetention: 400d
  repack:
    enabled: true
  protectNodes: true
  kubevirt:
    namespace: ""
  persistentPodState:
    enabled: false
    workloads: []
  imageRegistry: ""
  imagePullSecrets: []

# One leads, the others stand by.
replicas: 2
podDisruptionBudget:
  enabled: true
# Enough for 5,000 nodes, 20,000 VMs and 100,000 other pods. Memory grows with their number, so it has no limit.
# At that size, raise it if you use volumes, DRA or sticky placement, or keep past usage.
resources:
  requests: {cpu: 50m, memory: 192Mi}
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
  repository: gpuclaim-controller
  # Empty: the chart's appVersion.
  tag: ""
  # Takes the place of the tag.
  digest: ""
  pullPolicy: IfNotPresent

# json or text.
logFormat: json
# More variables, such as RUST_LOG or OTEL_EXPORTER_OTLP_ENDPOINT.
env: []
podLabels: {}
podAnnotations: {}
affinity: {}

serviceMonitor:
  enabled: false
  interval: 30s
  labels: {}

# A PrometheusRule. serviceMonitor must be on too.
alerts:
  enabled: false
  labels: {}

networkPolicy:
  enabled: false
  # Peers that may read metrics. Empty: the pods of this namespace.
  metricsFrom: []
