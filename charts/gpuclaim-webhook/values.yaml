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

tls:
  # selfManaged: the webhook keeps its own CA. certManager: cert-manager issues. secret: you do.
  mode: selfManaged
  # selfManaged: how long a certificate lasts, and how long the old and the new CA are both trusted.
  lifetime: 365d
  overlap: 10m
  # certManager: an issuer that fills ca.crt. Empty: a CA made for this release.
  issuerRef: {}
  # secret: a kubernetes.io/tls Secret for gpuclaim-webhook.<namespace>.svc, and its CA as PEM.
  secretName: ""
  caBundle: ""

# How long the API server waits for an answer.
timeoutSeconds: 10
# Admit GPU pods and VMs unchecked until a replica has been ready once. false: refuse them from the start.
failOpenAtFirstInstall: true

replicas: 2
podDisruptionBudget:
  enabled: true
# Enough for 5,000 nodes, 20,000 VMs and 100,000 other pods. Memory grows with their number, so it has no limit.
resources:
  requests: {cpu: 50m, memory: 128Mi}
priorityClassName: system-cluster-critical
# A ResourceQuota for that class. GKE admits no pod of a critical class without one.
resourceQuota:
  enabled: true
nodeSelector:
  kubernetes.io/os: linux
tolerations: []

# Gives the webhook's reads a priority level of their own in the API server.
flowSchema:
  enabled: true
  # Of the API server's concurrency. Kubernetes' own levels have 245 together.
  shares: 30

image:
  repository: gpuclaim-webhook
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
  # Peers that may call the hooks. Empty: all, since API servers' addresses differ by cluster.
  admissionFrom: []
